"""The chart of each variant's fitted gap to the baseline against the model's size."""

from dashboard.charts.axes import Axis, Row
from dashboard.charts.figure import Figure
from dashboard.charts.measure import Measure
from dashboard.charts.palette import Palette
from dashboard.charts.series import Series
from orchestrator.analysis.display import format_count, lost_notes
from orchestrator.analysis.scaling import Scaling, Trend
from orchestrator.analysis.statistics import Estimate, estimate_columns

BAND_POINTS = 12  # in each stretch of a line
STRETCHES: dict[str, Row] = {
    "fitted": {"line": -2, "bare": True, "band": True},
    "extrapolated": {"line": -1, "bare": True, "band": True, "dashed": True},
}


def _row(trend: Trend, kind: str, size: float, change: Estimate) -> Row:
    return {"variant": trend.variant, "kind": kind, "parameters": size} | estimate_columns(change)


def _stretch(trend: Trend, kind: str, start: float, end: float) -> list[Row]:
    inside = (start * (end / start) ** (n / BAND_POINTS) for n in range(1, BAND_POINTS))
    changes = ((size, trend.at(size)) for size in (start, *inside, end))
    return [_row(trend, kind, size, change) for size, change in changes if change]


def _rows(trend: Trend, size: float | None) -> list[Row]:
    rows = [_row(trend, "measured", gap.size, gap.change) for gap in trend.gaps]
    if trend.refusal:
        return rows
    smallest, largest = trend.gaps[0].size, trend.gaps[-1].size
    rows += _stretch(trend, "fitted", smallest, largest)
    if size and (change := trend.at(size)):
        if trend.is_extrapolated(size):
            rows += _stretch(trend, "extrapolated", min(max(size, smallest), largest), size)
        rows.append(_row(trend, "estimated", size, change))
    return rows


def fitted_gaps(scaling: Scaling, size: float | None, palette: Palette, data: str) -> Figure | None:
    """Return the figure, or None if no variant's gaps support a fit."""
    if all(trend.refusal for trend in scaling.trends):
        return None
    first = scaling.comparisons[0]
    measure = Measure(first.metric, first.setting.baseline, paired=True)
    rows = [row for trend in scaling.trends for row in _rows(trend, size)]
    drawn: list[Row] = []
    for number, row in enumerate(rows):
        name, at, mean, kind = row["variant"], row["parameters"], row["mean"], row["kind"]
        tip = f"{name}, {kind} at {format_count(at)}: {measure.amount(mean)}"
        # Each measured or estimated gap is a line of its own, so that nothing joins them.
        style = STRETCHES.get(kind, {"line": number, "low": None, "hollow": kind == "estimated"})
        drawn.append(row | style | {"x": at, "y": mean, "tip": tip})
    x = Axis("The baseline's parameters", "log")
    series = Series(drawn, palette, x, measure.axis, {"": 0})
    caption = (
        "Filled marks are measured, a hollow one is an estimate, and a dashed line is an "
        f"extrapolation. {scaling.method} {data}"
    )
    caption = " ".join([caption, *lost_notes(scaling.comparisons)])
    return Figure("The gap at other sizes", series.draw, rows, caption, scaling.sentences(size))

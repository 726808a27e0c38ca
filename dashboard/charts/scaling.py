"""The chart of each variant's fitted gap to the baseline against the model's size."""

import altair as alt

from dashboard.charts import marks
from dashboard.charts.figure import Figure, Row
from dashboard.charts.measure import Measure
from dashboard.charts.palette import Palette
from orchestrator.analysis.display import format_count, lost_notes
from orchestrator.analysis.scaling import Scaling, Trend
from orchestrator.analysis.statistics import Estimate, estimate_columns

BAND_POINTS = 12  # in each stretch of a line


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
    for row in rows:
        name, at, mean = row["variant"], row["parameters"], row["mean"]
        tip = f"{name}, {row['kind']} at {format_count(at)}: {measure.amount(mean)}"
        drawn.append(row | palette.of(name) | {"x": at, "y": mean, "tip": tip})
    ticks = marks.log_ticks([row["x"] for row in drawn], 4)
    x, y = marks.log_across("The baseline's parameters", ticks, "~s"), marks.y_axis(measure.title)
    by_variant = alt.Detail("variant:N")

    def of_kind(kind: str) -> alt.Chart | None:
        own = [row for row in drawn if row["kind"] == kind]
        return marks.source(own).encode(x=x, y=y) if own else None

    layers = marks.reference("y", 0)
    for kind, dashes, opacity in (("fitted", [1, 0], 0.16), ("extrapolated", [4, 4], 0.07)):
        if chart := of_kind(kind):
            band = chart.mark_area(opacity=opacity, aria=False)
            line = chart.mark_line(strokeWidth=1.6, strokeDash=dashes, aria=False)
            low = alt.Y("low:Q", scale=y["scale"], axis=y["axis"])
            layers.append(
                band.encode(y=low, y2=alt.Y2("high:Q"), color=marks.COLOUR, detail=by_variant)
            )
            layers.append(line.encode(color=marks.COLOUR, detail=by_variant))
    for kind in ("measured", "estimated"):
        if chart := of_kind(kind):
            layers.append(marks.points(chart, filled=kind == "measured"))
    caption = (
        "Filled marks are measured, a hollow one is an estimate, and a dashed line is an "
        f"extrapolation. {scaling.method} {data}"
    )
    caption = " ".join([caption, *lost_notes(scaling.comparisons)])
    plot = marks.with_legend(layers, rows, palette)
    return Figure("The gap at other sizes", plot, rows, caption, scaling.sentences(size))

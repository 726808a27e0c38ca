"""The chart of each variant's KL from the released model, along the window."""

from collections.abc import Mapping, Sequence

from dashboard.charts.axes import LEAST_LOG, Axis, Row
from dashboard.charts.figure import Figure
from dashboard.charts.palette import Palette
from dashboard.charts.series import Series
from orchestrator.analysis.comparison import Comparison
from orchestrator.analysis.statistics import Estimate, estimate_columns
from workers.spec.events import Breakdown


def kl_by_position(
    comparison: Comparison, by_run: Mapping[str, Sequence[Breakdown]], palette: Palette, data: str
) -> Figure | None:
    """Return the chart, or None if no variant differs from the released model."""
    rows: list[Row] = [
        {"variant": run.variant, "first": each.low + 1, "last": each.high + 1}
        | estimate_columns(Estimate.around(each.value, each.standard_error, each.windows))
        | {"tokens": each.count, "windows": each.windows}
        for result in comparison.results
        for run in result.finished
        for each in by_run.get(run.run_id, ())
        if each.name == "kl_by_position"
    ]
    differing = {row["variant"] for row in rows if row["mean"]}
    rows = [row for row in rows if row["variant"] in differing]
    drawn: list[Row] = [
        row
        | {"x": (row["first"] + row["last"]) / 2, "y": row["mean"]}
        | {"tip": f"{row['variant']}, {row['first']} to {row['last']}: {row['mean']:.3g} nats"}
        for row in rows
        if row["mean"] >= LEAST_LOG
    ]
    if not drawn:
        return None
    octaves = (2**n for n in range(max(row["last"] for row in drawn).bit_length()))
    x, y = Axis.at("Position in the window (tokens)", octaves), Axis("KL (nats)", "log")
    caption = (
        "KL from the released model, drawn at the middle of each bin where it is at least "
        f"{LEAST_LOG:f}. Bars are 95% intervals over the windows that reach the bin. "
        f"Data: {data}. {comparison.conditions}"
    )
    return Figure("KL by position", Series(drawn, palette, x, y).draw, rows, caption)

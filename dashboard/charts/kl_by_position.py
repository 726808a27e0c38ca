"""The chart of each variant's KL from the released model, along the window."""

from collections.abc import Mapping, Sequence

from dashboard.charts import marks
from dashboard.charts.figure import Figure, Row
from dashboard.charts.palette import Palette
from orchestrator.analysis.comparison import Comparison
from orchestrator.analysis.statistics import Estimate, estimate_columns
from workers.spec.events import Breakdown

LEAST_KL = 1e-6  # below it lies the rounding of float32, which would stretch the axis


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
    drawn: list[Row] = [
        row
        | palette.of(row["variant"])
        | {"x": (row["first"] + row["last"]) / 2, "y": row["mean"]}
        | {"tip": f"{row['variant']}, {row['first']} to {row['last']}: {row['mean']:.3g} nats"}
        for row in rows
        if row["mean"] >= LEAST_KL
    ]
    if not drawn:
        return None
    means = [row["mean"] for row in drawn]
    octaves = (2**n for n in range(max(row["last"] for row in drawn).bit_length()))
    x = marks.log_across("Position in the window (tokens)", octaves)
    y = marks.auto_log_y_axis("KL (nats)", means, zero=True)
    bars = marks.intervals(drawn, x, y, "y", (min(means) / 2, 2 * max(means)), opacity=0.6)
    caption = (
        "KL from the released model, drawn at the middle of each bin where it is at least "
        f"{LEAST_KL:f}. Bars are 95% intervals over the windows that reach the bin, and an "
        f"arrowhead marks one that goes on. Data: {data}. {comparison.conditions}"
    )
    return Figure("KL by position", marks.line_chart(drawn, palette, x, y, bars), rows, caption)

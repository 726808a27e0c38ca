"""The chart of a converted model's quality against the tokens that its recovery has spent."""

import math
from collections.abc import Mapping, Sequence

from dashboard.charts.axes import Axis, Row
from dashboard.charts.figure import Figure
from dashboard.charts.palette import Palette
from dashboard.charts.run import run_conditions
from dashboard.charts.series import Series
from orchestrator.analysis.metrics import PERPLEXITY
from orchestrator.store.reader import Run
from workers.spec.events import CurvePoint


def recovery(
    runs: Sequence[Run], by_run: Mapping[str, Sequence[CurvePoint]], palette: Palette, data: str
) -> Figure | None:
    """Return the figure, or None if no run is a recovery. Every point has a validation loss."""
    recovered = [run for run in runs if run.model and by_run.get(run.run_id)]
    rows, levels = list[Row](), []
    for run in recovered:
        for point in (curve := by_run[run.run_id]):
            perplexity = PERPLEXITY.shown(point.validation_loss or 0)
            if point.step < 0:
                levels.append(perplexity)
                continue
            tokens = run.train_tokens * point.step // max(1, curve[-1].step)
            rows.append(
                {"variant": run.variant, "tokens": tokens, "validation_perplexity": perplexity}
            )
    if not rows:
        return None
    drawn = [
        {"variant": name, "x": x, "y": y, "tip": f"{name}, after {x:,} tokens: {y:.4g}"}
        for name, x, y in (row.values() for row in rows)
    ]
    level, about = {}, "The released model's level is not known for the sample of every line."
    # A longer recovery has a larger sample, on which the released model has another level.
    if len(levels) == len(recovered) and math.isclose(min(levels), max(levels), rel_tol=1e-3):
        level = {f"released: {levels[0]:.4g}": levels[0]}
        about = "The dashed line is the released model on the same sample."
        rows = [row | {"released_perplexity": levels[0]} for row in rows]
    x, y = Axis("Tokens of recovery", unit="whole"), Axis("Validation perplexity", "auto")
    caption = (
        "Each converted model while it is distilled from the released one. The first mark is the "
        "conversion alone. Perplexity is measured on a small sample of the validation split, so "
        f"it differs from the test's. {about} {run_conditions(recovered, data)}"
    )
    return Figure("Recovery", Series(drawn, palette, x, y, level).draw, rows, caption)

"""The chart of validation loss against the learning rate."""

from statistics import fmean

from dashboard.charts.axes import Axis, Row
from dashboard.charts.figure import Figure
from dashboard.charts.palette import Palette
from dashboard.charts.series import Series
from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.learning_rate import compared_losses, outcomes_of
from orchestrator.analysis.metrics import LOSS
from orchestrator.analysis.samples import count_in_words

SIGNS = {"provisional": "?", "diverged": "*"}


def _rows(result: VariantResult) -> list[Row]:
    """Return a row for each of a variant's learning rates, with the loss that it was judged by."""
    compared, rows = compared_losses(outcomes_of(result.runs)), []
    for lr in sorted({run.lr for run in result.runs}):
        runs = [run for run in result.runs if run.lr == lr]
        finished = {run.seed: run.validation_loss for run in runs if run.status == "done"}
        losses = [loss for loss in compared.get(lr, finished).values() if loss is not None]
        selected = bool(runs[0].selected and finished)
        rows.append(
            {"variant": result.run.variant, "lr": lr, "selected": selected}
            | {"validation_loss": fmean(losses) if losses else None}
            | {"finished": len(finished), "planned": len(runs)}
            | {"diverged": sum(run.status == "diverged" for run in runs)}
            | {"seeds_in_mean": len(losses), "provisional": selected and bool(runs[0].provisional)}
        )
    return rows


def _point(row: Row) -> Row:
    """Return the row as it is drawn. Without a loss, it leaves a gap in its variant's line."""
    facts = [f"{row['diverged']} of {row['planned']} seeds diverged"] if row["diverged"] else []
    if (loss := row["validation_loss"]) is not None:
        facts.insert(0, f"{loss:.4f} nats on {count_in_words([row['seeds_in_mean']])}")
    facts += [flag for flag in ("selected", "provisional") if row[flag]]
    signs = "".join(sign for flag, sign in SIGNS.items() if row[flag])
    return (
        row
        | {"x": row["lr"], "y": loss, "bare": loss is None and not row["diverged"]}
        | {"hollow": not row["selected"], "ring": row["selected"]}
        | {"sign": "diverged" if loss is None else signs}
        | {"tip": f"{row['variant']} at {row['lr']:g}: {', '.join(facts)}"}
    )


def sweep(comparison: Comparison, palette: Palette, data: str) -> Figure | None:
    """Return the figure, or None unless a variant tried several learning rates and a run ended."""
    trained = [result for result in comparison.results if result.run.lr]
    rows = [row for result in trained for row in _rows(result)]
    has_ended = any(row["finished"] or row["diverged"] for row in rows)
    if len(rows) == len(trained) or not has_ended:
        return None
    x = Axis.at("Peak learning rate", {row["lr"] for row in rows}, ".3g")
    y = Axis("Validation loss (nats)", negligible=LOSS.margin)
    series = Series(list(map(_point, rows)), palette, x, y)
    counts = [row["seeds_in_mean"] for row in rows if row["seeds_in_mean"]]
    caption = (
        "The filled mark in a ring is the selected learning rate. A variant's learning rates are "
        "compared on the seeds that they share. "
    )
    if any(row["provisional"] for row in rows):
        caption += "? marks a provisional choice, which missing runs could change. "
    if diverged := sum(row["diverged"] for row in rows):
        caption += (
            f"{diverged} of {sum(row['planned'] for row in rows)} runs diverged: * marks "
            "a learning rate where some did, and one with no finished run is at the upper edge. "
        )
    caption += (
        f"Data: {data}. Validation split, after {comparison.training}; {count_in_words(counts)}."
    )
    return Figure("Learning-rate sweep", series.draw, rows, caption)

"""The chart of validation loss against the learning rate."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import altair as alt

from dashboard.charts import marks
from dashboard.charts.figure import Figure, Row
from dashboard.charts.palette import Palette
from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.learning_rate import compared_losses, outcomes_of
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
    signs = [sign for flag, sign in SIGNS.items() if row[flag]]
    return (
        row
        | {"x": row["lr"], "y": loss, "bare": loss is None, "hollow": not row["selected"]}
        | {"sign": "".join(signs)}
        | {"tip": f"{row['variant']} at {row['lr']:g}: {', '.join(facts)}"}
    )


def _diverged_layers(points: Sequence[Row], x: alt.X) -> list[alt.Chart]:
    """Return marks above the plot for the learning rates that gave nothing but divergences."""
    stacked, rows = Counter[float](), []
    for row in points:
        if row["diverged"] and row["y"] is None:
            stacked[row["lr"]] += 1
            rows.append(row | {"top": -4 - 12 * stacked[row["lr"]]})
    if not rows:
        return []
    diverged = marks.points(marks.source(rows), filled=False).encode(x, alt.Y("top:Q", scale=None))
    label = marks.source([{}]).mark_text(x=-6, y=-16, align="right", fontSize=12, aria=False)
    return [diverged, label.encode(alt.TextValue("diverged"))]


def sweep(comparison: Comparison, palette: Palette, data: str) -> Figure | None:
    """Return the figure, or None unless a variant tried several learning rates and a run ended."""
    trained = [result for result in comparison.results if result.run.lr]
    rows = [row for result in trained for row in _rows(result)]
    has_ended = any(row["finished"] or row["diverged"] for row in rows)
    if len(rows) == len(trained) or not has_ended:
        return None
    learning_rates = sorted({row["lr"] for row in rows})
    x = marks.log_across("Peak learning rate", learning_rates, ".3~g")
    x["scale"]["domain"] = [learning_rates[0], learning_rates[-1]]
    y = marks.y_axis("Validation loss (nats)")
    points = [_point(row) | palette.of(row["variant"]) for row in rows]
    extras = _diverged_layers(points, x)
    if selected := [row for row in points if row["selected"]]:
        rings = marks.source(selected).mark_point(size=320, strokeWidth=1.2, opacity=1, aria=False)
        extras.append(rings.encode(x, y, marks.COLOUR))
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
            "a learning rate where some did, and one with no finished run is above the plot. "
        )
    caption += (
        f"Data: {data}. Validation split, after {comparison.training}; {count_in_words(counts)}."
    )
    return Figure(
        "Learning-rate sweep", marks.line_chart(points, palette, x, y, extras), rows, caption
    )

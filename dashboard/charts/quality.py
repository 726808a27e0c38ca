"""Charts of one comparison: every seed, and loss or accuracy by position, distance and so on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from dashboard.charts import guessing, tables
from dashboard.charts.axes import Axis, Row
from dashboard.charts.figure import Figure
from dashboard.charts.measure import Measure
from dashboard.charts.palette import Palette
from dashboard.charts.series import Series
from dashboard.charts.text import shortened
from orchestrator.analysis.comparison import Comparison
from orchestrator.analysis.metrics import LOSS
from orchestrator.analysis.statistics import estimate_columns, paired_difference
from workers.spec.events import Breakdown


def samples(comparison: Comparison, paired: bool, palette: Palette, data: str) -> Figure | None:
    """Return each variant's mean and interval, with its seeds if it has any, or None."""
    measure, metric = Measure.of_comparison(comparison, paired), comparison.metric
    has_seeds = measure.unit == "seed"
    rows, means = list[Row](), list[Row]()
    for result in comparison.results:
        name, base, dots = result.run.variant, result.baseline_values, []
        for seed, value in result.values.items() if has_seeds else ():
            if measure.paired and seed not in base:
                continue
            x = metric.shown_change(value - base[seed]) if measure.paired else metric.shown(value)
            rows.append({"variant": name, "seed": seed, "value": x})
            tip = f"{name}, seed {seed}: {measure.amount(x)}"
            dots.append(palette.of(name) | {"x": x, "tip": tip})
        if estimate := measure.of(result):
            mean = estimate_columns(estimate)
            rows += [] if has_seeds else [{"variant": name} | mean]
            texts = {
                "text": measure.figures(mean)[0],
                "tip": f"{name}: {measure.in_words(mean)}",
            }
            means.append(palette.of(name) | mean | texts | {"y": mean["mean"], "dots": dots})
    if not means:
        return None
    levels = {"": 0.0} if measure.paired else guessing.nearby_levels(comparison, paired=False)
    marked = "Each mark is one seed, and the tick is their mean. " if has_seeds else ""
    caption = (
        f"{marked}{measure.conditions} "
        f"Data: {data}. {comparison.conditions}{guessing.in_words(comparison)}"
    )
    return Figure(
        "Every seed" if has_seeds else "Means and intervals",
        lambda width: tables.in_rows(means, measure.axis, width, levels),
        [row | {"value_is": measure.axis.name} for row in rows],
        caption,
    )


@dataclass(frozen=True)
class _BreakdownKind:
    title: str
    x_title: str
    is_loss: bool
    first: int = 0
    """The number shown for the first bin. Positions are stored from 0 and shown from 1."""


BREAKDOWN_KINDS = {
    "accuracy_by_distance": _BreakdownKind(
        "Recall by distance", "Distance to the value (tokens)", False
    ),
    "accuracy_by_pairs": _BreakdownKind("Recall by pairs", "Pairs to remember (count)", False),
    "accuracy_by_depth": _BreakdownKind(
        "Pass key by depth", "Depth of the key in the text (%)", False
    ),
    "accuracy_by_context": _BreakdownKind("Pass key by context", "Context (tokens)", False),
    "retrieval_by_depth": _BreakdownKind(
        "Retrieval by depth", "Depth of the key in the text (%)", False
    ),
    "loss_by_position": _BreakdownKind(
        "Loss by position", "Position in the window (tokens)", True, 1
    ),
    "loss_by_context": _BreakdownKind("Loss by context", "Context at test time (tokens)", True),
}


def _breakdown(
    kind: _BreakdownKind, rows: list[Row], comparison: Comparison, palette: Palette, data: str
) -> Figure:
    baseline, paired = comparison.setting.baseline, "loss_change" in rows[0]
    unit, column = ("nats", "loss") if kind.is_loss else ("%", "accuracy_percent")
    column = "loss_change" if paired else column
    drawn: list[Row] = [
        {"variant": row["variant"], "x": (row["low"] + row["high"]) / 2, "y": row[column]}
        | {"tip": f"{row['variant']}, {row['low']} to {row['high']}: {row[column]:z.4g} {unit}"}
        | {"text": format(row[column], "z.3f" if kind.is_loss else ".3g")}
        for row in rows
    ]
    run, longest = comparison.setting, max(row["high"] for row in rows)
    trained, label = run.train_context or run.context, "context" if run.model else "trained"
    if kind.is_loss:
        octaves = [2**n for n in range(longest.bit_length())]
        x = Axis.at(kind.x_title, octaves if kind.first else {row["low"] for row in rows})
        against = f"Loss against {shortened(baseline, 130)} (nats)"
        y = Axis(against if paired else "Test loss (nats)", negligible=LOSS.margin)
        limits = {label: trained} if longest > trained else {}
        series = Series(drawn, palette, x, y, {"": 0} if paired else {}, limits)
    else:
        x, y = Axis(kind.x_title, unit="whole"), Axis("Test accuracy (%)", from_zero=True)
        if kind is BREAKDOWN_KINDS["accuracy_by_context"]:
            x = Axis.at(kind.x_title, {row["x"] for row in drawn}, ",.0f")
        levels, guides = guessing.levels(comparison), {}
        if run.recall and kind is BREAKDOWN_KINDS["accuracy_by_pairs"] and run.recall.pairs[1:]:
            del levels[guessing.FROM_CONTEXT]
            guides = {guessing.FROM_CONTEXT: guessing.by_pairs(run.recall)}
        series = Series(drawn, palette, x, y, levels, guides=guides)
    what = f"Means over the {run.unit}s" if run.model else "Means over seeds"
    if paired:
        what += f" of differences from {baseline}{'' if run.model else ' at the same seed'}"
    caption = f"{what}, at the middle of each bin. Data: {data}. {comparison.conditions}"
    if not kind.is_loss:
        caption += guessing.in_words(comparison)
    return Figure(kind.title, series.draw, rows, caption)


def breakdowns(
    comparison: Comparison,
    by_run: Mapping[str, Sequence[Breakdown]],
    paired: bool,
    palette: Palette,
    data: str,
) -> list[Figure]:
    """Return a figure for each breakdown that the task recorded. Only losses are paired."""
    measure = Measure.of_comparison(comparison, paired)
    values: dict[tuple[str, str, int, int], dict[int, float]] = defaultdict(dict)
    for result in comparison.results:
        for run in result.finished:
            for each in by_run.get(run.run_id, ()):
                values[each.name, run.variant, each.low, each.high][run.seed] = each.value
    rows: dict[str, list[Row]] = defaultdict(list)
    for (name, variant, low, high), own in values.items():
        if not (kind := BREAKDOWN_KINDS.get(name)):
            continue
        row: Row = {"variant": variant, "low": low + kind.first, "high": high + kind.first}
        base, mean = values.get((name, measure.baseline, low, high), {}), fmean(own.values())
        if not kind.is_loss:
            rows[name].append(row | {"accuracy_percent": 100 * mean, "seeds": len(own)})
        elif not measure.paired:
            rows[name].append(row | {"loss": mean, "seeds": len(own)})
        elif change := paired_difference(own, base):
            rows[name].append(row | {"loss_change": change.mean, "seeds": len(own.keys() & base)})
    return [
        _breakdown(kind, rows[name], comparison, palette, data)
        for name, kind in BREAKDOWN_KINDS.items()
        if rows[name]
    ]

"""Charts of one comparison: every seed, and loss or accuracy by position, distance and so on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import altair as alt

from dashboard.charts import guessing, marks
from dashboard.charts.figure import Figure, Row
from dashboard.charts.measure import Measure, axis_ends
from dashboard.charts.palette import Palette
from dashboard.charts.text import short_names, shortened
from orchestrator.analysis.comparison import Comparison
from orchestrator.analysis.statistics import estimate_columns, paired_difference
from workers.spec.events import Breakdown


def samples(comparison: Comparison, paired: bool, palette: Palette, data: str) -> Figure | None:
    """Return each variant's mean and interval, with its seeds if it has any, or None."""
    labels = short_names(comparison.variants, 150)
    measure, metric = Measure.of_comparison(comparison, paired), comparison.metric
    has_seeds = measure.unit == "seed"
    rows, means = list[Row](), list[Row]()
    for result in comparison.results:
        name, base = result.run.variant, result.baseline_values
        for seed, value in result.values.items() if has_seeds else ():
            if not measure.paired:
                rows.append({"variant": name, "seed": seed, "value": metric.shown(value)})
            elif seed in base:
                change = metric.shown_change(value - base[seed])
                rows.append({"variant": name, "seed": seed, "value": change})
        if estimate := measure.of(result):
            means.append(palette.of(name) | {"label": labels[name]} | estimate_columns(estimate))
    if not means:
        return None
    levels = guessing.nearby_levels(comparison, measure.paired)
    low, high = axis_ends(means, [*(row["value"] for row in rows), *levels.values()])
    x = alt.X("x:Q", scale=marks.exact_scale(low, high), axis=marks.plain_axis(measure.title))
    y = marks.names_y(labels.values())
    dots = [
        palette.of(row["variant"])
        | {"x": row["value"], "label": labels[row["variant"]]}
        | {"tip": f"{row['variant']}, seed {row['seed']}: {measure.amount(row['value'])}"}
        for row in rows
    ]
    ticks = marks.source([row | {"x": row["mean"]} for row in means]).encode(x=x, y=y)
    layers = [ticks.mark_tick(thickness=2, size=20, aria=False).encode(color=marks.COLOUR)]
    layers += marks.intervals(means, x, y, "x", (low, high), strokeWidth=9, opacity=0.22)
    layers += marks.reference("x", 0) if measure.paired else guessing.lines("x", levels)
    if dots:
        layers.append(marks.points(marks.source(dots).encode(x=x, y=y), size=55, opacity=0.8))
    height = max(marks.HEIGHT, 22 * len(comparison.variants))
    marked = (
        "Each mark is one seed, and the tick is their mean." if dots else "The tick is the mean."
    )
    caption = (
        f"{marked} {measure.conditions} "
        f"Data: {data}. {comparison.conditions}{guessing.in_words(comparison)}"
    )
    chart = marks.layered(layers, marks.HALF_WIDTH + 40, height)
    rows = rows or [{key: row[key] for key in ("variant", "mean", "low", "high")} for row in means]
    return Figure(
        "Every seed" if has_seeds else "Means and intervals",
        chart,
        [row | {"value_is": measure.title} for row in rows],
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
    drawn = [
        {"variant": row["variant"], "x": (row["low"] + row["high"]) / 2, "y": row[column]}
        | {"tip": f"{row['variant']}, {row['low']} to {row['high']}: {row[column]:z.4g} {unit}"}
        for row in rows
    ]
    run, longest = comparison.setting, max(row["high"] for row in rows)
    trained, label = run.train_context or run.context, "context" if run.model else "trained"
    if kind.is_loss:
        bins = {row["low"] for row in rows}
        octaves = [2**n for n in range(longest.bit_length())]
        x = marks.log_across(kind.x_title, octaves if kind.first else bins)
        y = marks.y_axis(
            f"Loss against {shortened(baseline, 130)} (nats)" if paired else "Test loss (nats)"
        )
        extras = marks.reference("x", trained, label) if longest > trained else []
    else:
        x, y = marks.x_axis(kind.x_title), marks.y_axis("Test accuracy (%)", zero=True)
        levels, recall, extras = guessing.levels(comparison), comparison.setting.recall, []
        if recall and kind is BREAKDOWN_KINDS["accuracy_by_pairs"]:
            del levels[guessing.FROM_CONTEXT]
            extras = guessing.line_by_pairs(recall, recall.pairs, x, y)
        extras += guessing.lines("y", levels)
    what = f"Means over the {run.unit}s" if run.model else "Means over seeds"
    if paired:
        what += f" of differences from {baseline}{'' if run.model else ' at the same seed'}"
    caption = f"{what}, drawn at the middle of each bin. Data: {data}. {comparison.conditions}"
    if not kind.is_loss:
        caption += guessing.in_words(comparison)
    return Figure(kind.title, marks.line_chart(drawn, palette, x, y, extras), rows, caption)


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

"""Charts of several comparisons: a heat map over tasks, and one task's trend over scales."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from dashboard.charts import tables
from dashboard.charts.axes import Axis, Row
from dashboard.charts.figure import FULL_WIDTH, Figure
from dashboard.charts.measure import Measure
from dashboard.charts.palette import BLUE, GREY, VERMILION, Palette
from dashboard.charts.series import Series
from dashboard.charts.text import short_names, shortened
from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.display import format_count, format_estimate, listed, lost_notes
from orchestrator.analysis.samples import count_in_words, what_varies
from orchestrator.analysis.statistics import estimate_columns

SHADES = {"better": BLUE, "worse": VERMILION}
MOST_COLUMNS = 10  # with more, a heat map shows one scale at a time


def _span(values: Iterable[int]) -> str:
    low, *_, high = sorted([*values] * 2)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _conditions(comparisons: Sequence[Comparison], data: Iterable[str]) -> str:
    comparisons = [each for each in comparisons if each.has_result] or comparisons
    trained = [each for each in comparisons if not each.setting.model]
    released = [each.setting for each in comparisons if each.setting.model]
    parts = [f"Data: {'; '.join(dict.fromkeys(data))}."]
    parts += [_training(trained)] if trained else []
    if released:
        models = listed(list(dict.fromkeys(str(run.model) for run in released)))
        parts.append(
            f"Released, and scored at context {_span(run.context for run in released)}: {models}."
        )
        parts += [
            f"Intervals there are over {what_varies(unit)}."
            for unit in dict.fromkeys(run.unit for run in released)
        ]
    return " ".join([*parts, *lost_notes(comparisons)])


def _training(comparisons: Sequence[Comparison]) -> str:
    runs = [each.setting for each in comparisons]
    dtypes, recipes = sorted({run.dtype for run in runs}), sorted({run.recipe for run in runs})
    devices = sorted({name for each in comparisons for name in each.devices})
    seeds = [one.samples for each in comparisons for one in each.results if one.samples]
    return (
        "Test split, after "
        f"{_span(run.train_tokens for run in runs)} tokens at context "
        f"{_span(run.train_context or run.context for run in runs)} with the {listed(recipes)} "
        f"{'recipes' if recipes[1:] else 'recipe'}, in {listed(dtypes)} on {listed(devices)}; "
        f"{count_in_words(seeds)}."
    )


def _distinct_names(comparisons: Sequence[Comparison], names: Sequence[str]) -> list[str]:
    """Add the device to a name that occurs twice, which happens when runs used two devices."""
    return [
        f"{name} ({each.setting.device})" if names.count(name) > 1 else name
        for each, name in zip(comparisons, names, strict=True)
    ]


def _record(result: VariantResult, measure: Measure) -> Row:
    run = result.run
    labels = {"variant": run.variant, "task": run.task, "scale": run.scale, "device": run.device}
    seeds = len(result.finished) if run.model else measure.samples(result)
    facts = {"mean_is": measure.axis.name, "seeds": seeds, "verdict": result.verdict}
    return labels | estimate_columns(measure.of(result)) | facts


def heat_map(comparisons: Sequence[Comparison], data: Iterable[str]) -> Figure:
    """Return the change against the baseline for each variant and task, shaded column by column."""
    rows, cells = [], []
    settings = [f"{each.setting.task}\t{each.setting.scale}" for each in comparisons]
    tasks = _distinct_names(comparisons, settings)
    for task, comparison in zip(tasks, comparisons, strict=True):
        metric = comparison.metric
        measure = Measure(metric, comparison.setting.baseline, paired=True)
        own = [_record(each, measure) for each in comparison.results]
        largest = max((abs(row["mean"]) for row in own if row["verdict"] in SHADES), default=0)
        for row, result in zip(own, comparison.results, strict=True):
            verdict, tip = row["verdict"], f"{row['variant']} on {row['task']} at {row['scale']}"
            tip += f": {verdict}"
            text = verdict
            if row["mean"] is not None and verdict != "baseline":
                change, *_ = format_estimate(result.change, metric.change_form)
                text = change if verdict in SHADES else f"({change})"
                tip += f", {measure.in_words(row)}"
            if result.lost and result.samples:
                text, tip = f"{text} *", f"{tip}; {result.lost}"
            cells.append(
                {"row": row["variant"], "column": f"{task}\t{metric.noun} ({metric.change_unit})"}
                | {"text": text, "tip": tip, "colour": SHADES.get(verdict, GREY)}
                | {"strength": 0.2 + 0.8 * abs(row["mean"]) / largest if verdict in SHADES else 0}
            )
        rows += own
    baseline = comparisons[0].setting.baseline
    pairing = f"at the same {' or '.join(dict.fromkeys(c.setting.unit for c in comparisons))}"
    caption = (
        f"Mean difference from {baseline} {pairing}. Blue is better and orange is worse, "
        "shaded within each column. A number in brackets is not significantly different from zero "
        "at the 95% level. A gap is a variant that was not run there. A task that does not have "
        f"the chosen metric shows its main one. {_conditions(comparisons, data)}"
    )
    heading = f"Change against {shortened(baseline)}, by task, scale and metric"
    draw = partial(tables.grid, cells, heading)
    return Figure("Variants by tasks", draw, rows, caption, width=FULL_WIDTH)


def trend(
    comparisons: Sequence[Comparison], paired: bool, palette: Palette, data: str
) -> Figure | None:
    """Return one task's quality at each scale, or None with results at fewer than two scales."""
    ordered = sorted(comparisons, key=lambda each: each.parameters)
    paired = any(Measure.of_comparison(each, paired).paired for each in ordered)
    measure = replace(Measure.of_comparison(ordered[0], paired), paired=paired)
    names = _distinct_names(ordered, [each.setting.scale for each in ordered])
    rows, drawn = list[Row](), list[Row]()
    for place, (name, comparison) in enumerate(zip(names, ordered, strict=True)):
        for result in filter(measure.of, comparison.results):
            rows.append(row := _record(result, measure))
            tip = f"{row['variant']} at {name}: {measure.in_words(row)}"
            drawn.append(row | {"x": place, "y": row["mean"], "tip": tip})
    if len({row["scale"] for row in rows}) < 2:
        return None
    short = short_names(names, 170)
    scales: dict[float, str] = {
        place: f"{short[name]} ({format_count(each.parameters)})"
        for place, (name, each) in enumerate(zip(names, ordered, strict=True))
    }
    x, levels = Axis("Scale (the baseline's parameters)", marked=scales), {"": 0} if paired else {}
    series = Series(drawn, palette, x, measure.axis, levels, is_categorical=True)
    own = "Each scale has its own training settings and layer style."
    if any(each.setting.model for each in ordered):
        own = "Compare models with different tokenizers in bits per byte, not in perplexity."
    caption = f"{own} {measure.conditions} {_conditions(ordered, [data])}"
    return Figure("Trend over scales", series.draw, rows, caption)

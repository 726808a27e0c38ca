"""The Trade-offs page: quality against a cost, and the best variant within a budget."""

from collections.abc import Sequence
from dataclasses import replace

import streamlit as st

from dashboard import markup
from dashboard.charts.tradeoff import tradeoff_figure
from dashboard.gallery import Gallery, tradeoff_rows
from dashboard.views import setting
from dashboard.widgets import elements
from dashboard.widgets.selections import Selections
from orchestrator.analysis.comparison import Comparison, compare
from orchestrator.analysis.cost_axes import (
    EXAMPLE_BUDGETS,
    Cost,
    CostAxis,
    cache_axis,
    model_axis,
    speed_axis,
)
from orchestrator.analysis.display import comparison_notes
from orchestrator.analysis.metrics import KL
from orchestrator.analysis.published import Published
from orchestrator.analysis.speed_ratio import paired_with
from orchestrator.analysis.timed_cells import cells_of
from orchestrator.analysis.tradeoff import TradeOff
from orchestrator.shrink.answer import Evidence, Line
from orchestrator.shrink.candidates import TITLES
from orchestrator.sizing import CACHE_ELEMENT_BYTES
from orchestrator.store.catalog import PlannedSuite
from orchestrator.store.reader import DecodeResult
from orchestrator.suite.question import Question
from orchestrator.units import read_count
from workers.errors import located


def _choose_axes(
    gallery: Gallery, suite: PlannedSuite, comparisons: list[Comparison], selections: Selections
) -> list[CostAxis]:
    """Draw the controls of the cost, and return its axis for each comparison."""
    run = comparisons[0].setting
    timed: dict[Cost, Sequence[DecodeResult]] = {
        Cost.SPEED: cells_of(run, gallery.reader.cells(suite.name, suite.plan_id, scale=run.scale)),
        Cost.SERVING: cells_of(
            run, gallery.reader.serving(suite.name, suite.plan_id, scale=run.scale)
        ),
    }
    offered = [Cost.CACHE] if run.has_cache else []
    offered += [*filter(timed.get, timed), Cost.PARAMETERS, Cost.MACS]
    cost = selections.one("Cost", "cost", offered, resets=["budget", "context", "batch", "memory"])
    if cost.is_speed:
        size = setting.choose_size(timed[cost], selections)
        at_size = [cell for cell in timed[cost] if cell.size == size]
        return [speed_axis(paired_with(at_size, run.baseline))] * len(comparisons)
    if cost is not Cost.CACHE:
        return [model_axis(each, cost) for each in comparisons]
    typed = selections.text("Context (tokens)", "context", hint=f"{run.context:,}, as scored")
    dtype = selections.one("Cache dtype", "dtype", list(CACHE_ELEMENT_BYTES), "bfloat16")
    with located("context"):
        context = read_count(typed) if typed.strip() else None
    return [cache_axis(gallery.reader, each, context, dtype) for each in comparisons]


def _choose_published(
    gallery: Gallery, suite: PlannedSuite, comparison: Comparison, selections: Selections
) -> Published | None:
    offered = {each.name: each for each in gallery.published(suite, comparison)}
    if not offered:
        return None
    return offered.get(selections.one("Published", "published", ["hidden", *offered]))


def _choose_question(asked: Question, budget: str, selections: Selections) -> dict[str, object]:
    """Draw the controls of a released model's answer, and return the keys of its `Question`."""
    names, default = {"all": "all", **TITLES}, str(asked.engine or "all")
    engine = selections.one("Engine", "engine", list(names), default, shown=names.__getitem__)
    most = selections.text("Largest KL", "max_kl", f"{asked.max_kl or ''}", "such as 0.01").strip()
    return {
        "budget": budget,
        "max_kl": most or None,
        "engine": engine if engine in TITLES else None,
    }


def _show_lines(lines: Sequence[Line]) -> None:
    for line in lines:
        with st.container(gap="xsmall"):
            elements.write("answer", line.sentence)
            elements.write("warning", *line.warnings)
            elements.write("notice", *line.notes)
            if commands := line.commands:
                st.html(markup.preformatted("\n".join(commands)))


def show(gallery: Gallery, selections: Selections) -> None:
    first, second = st.container(horizontal=True), st.container(horizontal=True)
    with first:
        suite = setting.choose_suite(gallery, selections)
    if not suite.trained:
        elements.write("notice", setting.UNTRAINED)
        return
    with first:
        task, scale = setting.choose_setting(suite, selections)
        runs = gallery.runs(suite, task=task, scale=scale)
        asked = suite.settings.get("shrink") and Question.parse(suite.settings["shrink"])
        metric = setting.choose_metric(runs, selections, KL if asked else None)
        baseline = setting.choose_baseline(runs, selections)
        paired = setting.choose_pairing(selections)
    cells = gallery.reader.cells(suite.name, suite.plan_id, scale=scale) if runs[0].model else []
    comparisons = compare(runs, cells, metric, baseline)
    with second:
        axes = _choose_axes(gallery, suite, comparisons, selections)
        label = "Least speed (tokens/s)" if axes[0].cost.is_speed else "Budget"
        is_cache = axes[0].cost is Cost.CACHE
        given = asked.budget if asked and is_cache else ""
        budget = selections.text(label, "budget", given, hint=EXAMPLE_BUDGETS[axes[0].cost])
        evidence = Evidence.around(gallery.reader, runs[0], axes[0].context)
        keys = _choose_question(asked or Question(), budget, selections) if evidence else {}
        published = (
            _choose_published(gallery, suite, comparisons[0], selections) if paired else None
        )
    if evidence and is_cache:
        with elements.explained():
            _show_lines(evidence.lines(Question.parse(keys)))
    if evidence and (engine := keys["engine"]):
        comparisons = [
            each.only([*evidence.variants_of(str(engine)), baseline]) or each
            for each in comparisons
        ]
    # There are several comparisons only if the runs used different devices.
    for comparison, axis in zip(comparisons, axes, strict=True):
        tradeoff, answer = TradeOff.within(comparison, axis, budget), []
        if tradeoff.problem:
            elements.write("warning", f"{tradeoff.problem}.")
        elif not (asked and is_cache):  # `shrink` has answered above, from all of its stages
            answer = [tradeoff.sentence if comparison.has_result else setting.NO_RESULT]
        elements.write("answer", *answer)
        elements.write("warning", *tradeoff.warnings)
        notes = comparison_notes(comparison)
        if figure := tradeoff_figure(
            tradeoff, paired, gallery.palette, suite.data(task), published
        ):
            figure = replace(figure, notes=[*answer, *tradeoff.warnings, *notes])
            elements.draw(figure, comparison.setting.comparison_id, fill=True)
        elements.table(tradeoff_rows(tradeoff))
        elements.write("notice", *notes)

"""The Trade-offs page: quality against a cost, and the best variant within a budget."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal

import streamlit as st

from dashboard import markup
from dashboard.charts.tradeoff import tradeoff_figure
from dashboard.gallery import Gallery
from dashboard.views import setting
from dashboard.widgets import downloads, elements, screen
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
from orchestrator.analysis.display import comparison_notes, format_bytes, listed
from orchestrator.analysis.metrics import KL
from orchestrator.analysis.number_format import counted
from orchestrator.analysis.published import Published
from orchestrator.analysis.timed_cells import cells_of
from orchestrator.analysis.tradeoff import TradeOff
from orchestrator.latex.floats import latex_tables
from orchestrator.latex.tables import comparison_table
from orchestrator.shrink.answer import Line, lines_of
from orchestrator.shrink.candidates import TITLES
from orchestrator.shrink.evidence import Evidence
from orchestrator.sizing import CACHE_ELEMENT_BYTES
from orchestrator.store.catalog import PlannedSuite
from orchestrator.store.reader import DecodeResult, paired_with
from orchestrator.suite.question import Question
from orchestrator.units import read_count
from workers.errors import located


def _choose_device(
    comparisons: Sequence[Comparison], selections: Selections
) -> tuple[Comparison, list[str]]:
    """Return the runs of one kind of device, and a warning about those of each other kind."""
    chosen = comparisons[0]
    if comparisons[1:]:
        chosen = selections.one(
            "Scored on",
            "device",
            comparisons,
            name=lambda each: each.setting.comparison_id,
            shown=lambda each: f"{listed(each.devices)}, {each.setting.dtype}",
        )
    return chosen, [
        f"The runs of {listed(each.variants)} on {listed(each.devices)} are compared apart. "
        "Choose them under Scored on."
        for each in comparisons
        if each is not chosen
    ]


def _choose_cost(
    gallery: Gallery,
    suite: PlannedSuite,
    comparison: Comparison,
    cells: Sequence[DecodeResult],
    selections: Selections,
) -> tuple[Cost, Callable[[], CostAxis]]:
    """Draw the controls of the cost. Return it, and a function that reads them into its axis."""
    run, reader = comparison.setting, gallery.reader
    timed: dict[Cost, Sequence[DecodeResult]] = {
        Cost.SPEED: cells_of(run, cells),
        Cost.SERVING: cells_of(run, reader.serving(suite.name, suite.plan_id, scale=run.scale)),
    }
    offered = [Cost.CACHE] if run.has_cache else []
    offered += [*filter(timed.get, timed), Cost.PARAMETERS, Cost.MACS]
    cost = selections.one("Cost", "cost", offered, resets=["budget", "context", "batch", "memory"])
    if cost.is_speed:
        size = setting.choose_size(timed[cost], selections)
        at_size = [cell for cell in timed[cost] if cell.size == size]
        return cost, lambda: speed_axis(paired_with(at_size, run.baseline))
    if cost is not Cost.CACHE:
        return cost, lambda: model_axis(comparison, cost)
    typed = selections.text("Context (tokens)", "context", hint=f"{run.context:,}, as scored")
    dtype = selections.one("Cache dtype", "dtype", list(CACHE_ELEMENT_BYTES), "bfloat16")

    def axis() -> CostAxis:
        with located("Context"):
            context = read_count(typed) if typed.strip() else None
        return cache_axis(reader, comparison, context, dtype)

    return cost, axis


def _choose_published(
    gallery: Gallery, suite: PlannedSuite, comparison: Comparison, selections: Selections
) -> Published | None:
    offered = {each.name: each for each in gallery.published(suite, comparison)}
    if not offered:
        return None
    return offered.get(selections.one("Published", "published", ["hidden", *offered]))


def _choose_question(asked: Question, cost: Cost, selections: Selections) -> dict[str, object]:
    """Draw the controls of a released model's answer, and return these keys of its `Question`."""
    names, default = {"all": "all", **TITLES}, str(asked.engine or "all")
    engine = selections.one("Engine", "engine", list(names), default, shown=names.__getitem__)
    most = ""
    if cost is Cost.CACHE:
        most = selections.text("Largest KL", "max_kl", f"{asked.max_kl or ''}", "such as 0.01")
    return {"max_kl": most.strip() or None, "engine": engine if engine in TITLES else None}


def _engine_lines(
    evidence: Evidence, tradeoff: TradeOff, budget: str, keys: dict[str, object]
) -> list[Line]:
    """Answer for each engine, within the bytes that the chart shows as the budget."""
    whole = tradeoff.axis.values.get(tradeoff.comparison.setting.baseline)
    if tradeoff.budget and whole != evidence.whole:  # a share would be of another cache
        budget = f"{int(tradeoff.budget)} bytes"
    return lines_of(evidence, Question.parse(keys | {"budget": budget}))


def _headline(line: Line) -> str:
    found = line.record
    if not found["variant"]:
        return line.sentence
    size = f"{format_bytes(found['cache_bytes'])}, {found['cache_share']:.1%}"
    kl = Decimal(f"{found['kl']:.3g}")
    return f"{TITLES[line.engine]}: {found['variant']} ({size}), with a KL of {kl:f}."


def _show_lines(lines: Sequence[Line]) -> None:
    for line in lines:
        with st.container(gap="xsmall"):
            elements.write("detail", line.sentence)
            elements.write("warning", *line.warnings)
            elements.write("notice", *line.notes)
            if commands := line.commands:
                st.html(markup.preformatted("\n".join(commands)))


def _show_answer(short: Sequence[str], warnings: int) -> None:
    if short:
        with st.container(gap="xxsmall"):
            elements.write("answer", "\n".join(short))
            if warnings:
                elements.write("pointer", f"See {counted(warnings, 'warning')} below the chart.")


def _offer_latex(comparison: Comparison, selections: Selections) -> None:
    with st.expander("A table for a paper"), elements.explained():
        offered = list(comparison_table(comparison).columns)
        chosen = selections.some("Columns", "column", offered, "the usual ones")
        if downloads.button("LaTeX", "latex"):
            source = latex_tables([comparison_table(comparison, chosen)], chosen)
            stem = " ".join([*selections.subject(), "table"])
            downloads.save_text(stem, "tex", "application/x-tex", source)


def show(gallery: Gallery, selections: Selections) -> None:
    (main, aside), below = st.columns([4, 1], gap="medium"), st.container()
    question, answer = main.columns([1, 4], vertical_alignment="center")
    # Every control is drawn before any text is read, so that a slip in one loses no other.
    with aside.container(horizontal=True, gap="xsmall"):
        suite = setting.choose_suite(gallery, selections)
        if not suite.trained:
            main.html(markup.paragraphs("notice", [setting.UNTRAINED]))
            return
        task, scale = setting.choose_setting(suite, selections)
        runs, reader = gallery.runs(suite, task=task, scale=scale), gallery.reader
        asked = suite.settings.get("shrink") and Question.parse(suite.settings["shrink"])
        metric = setting.choose_metric(runs, selections, KL if asked else None)
        baseline = setting.choose_baseline(gallery, runs, selections)
        cells = reader.cells(suite.name, suite.plan_id, scale=scale)
        comparisons = compare(runs, cells if runs[0].model else [], metric, baseline)
        comparison, warnings = _choose_device(comparisons, selections)
        cost, read_axis = _choose_cost(gallery, suite, comparison, cells, selections)
        keys = _choose_question(asked or Question(), cost, selections) if runs[0].model else {}
        paired = setting.choose_pairing(selections)
        published = _choose_published(gallery, suite, comparison, selections) if paired else None
    is_shrink = bool(asked) and cost is Cost.CACHE
    with question:
        label = "Least speed (tokens/s)" if cost.is_speed else "Budget"
        given = asked.budget if asked and is_shrink else ""
        budget = selections.text(label, "budget", given, EXAMPLE_BUDGETS[cost])

    with answer, elements.explained():
        axis, lines = read_axis(), list[Line]()
        evidence = Evidence.around(reader, comparison.setting, axis.context)
        if evidence and keys["engine"]:
            shown = [*evidence.variants_of(str(keys["engine"])), baseline]
            comparison = comparison.only(shown) or comparison
        tradeoff = TradeOff.within(comparison, axis, budget)
        if tradeoff.problem:
            elements.write("warning", f"{tradeoff.problem}.")
        elif evidence and cost is Cost.CACHE:
            with elements.explained():
                lines = _engine_lines(evidence, tradeoff, budget, keys)
        short, rest = list(map(_headline, lines)), []  # `shrink` answers from all of its stages
        if not (is_shrink or tradeoff.problem):
            short = [tradeoff.headline if comparison.has_result else setting.NO_RESULT]
            rest = tradeoff.rest
        warnings, notes = [*warnings, *tradeoff.warnings], comparison_notes(comparison)
        _show_answer(short, len(warnings) + sum(len(line.warnings) for line in lines))
        figure = tradeoff_figure(tradeoff, paired, gallery.palette, suite.data(task), published)
        with main:
            if figure:
                figure = replace(figure, notes=[*short, *warnings, *rest, *notes])
                elements.draw(figure, fill=True, warnings=warnings)
            else:
                elements.write("warning", *warnings)
        with below if screen.is_narrow() else main:  # on a phone, the controls come before these
            elements.write("detail", *rest)
            _show_lines(lines)
        with below:
            elements.table(tradeoff.rows)
            _offer_latex(comparison, selections)
            elements.write("notice", *notes)

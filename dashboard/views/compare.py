"""The Compare page: the variants side by side over tasks, seeds, scales and learning rates."""

from dataclasses import replace

import streamlit as st

from dashboard.charts.overview import MOST_COLUMNS, trend
from dashboard.charts.scaling import fitted_gaps
from dashboard.gallery import Gallery
from dashboard.views import setting
from dashboard.widgets import elements
from dashboard.widgets.selections import Selections
from orchestrator.analysis.comparison import Comparison, compare
from orchestrator.analysis.display import comparison_notes
from orchestrator.analysis.scaling import Scaling, read_size, scaling_of
from orchestrator.store.reader import Run


def _show_scaling(gallery: Gallery, scaling: Scaling, data: str, selections: Selections) -> None:
    st.divider()
    elements.write("section", "From small scales to large")
    with st.container(horizontal=True):
        typed = selections.text("Estimate at (parameters)", "size", hint="such as 300M or 1.2B")
    size = None
    with elements.explained():
        size = read_size(typed) if typed.strip() else None
    elements.write("notice", *scaling.sentences(size))
    elements.draw_in_pairs([fitted_gaps(scaling, size, gallery.palette, data)])


def show(gallery: Gallery, selections: Selections) -> None:
    controls = st.container(horizontal=True)
    with controls:
        suite = setting.choose_suite(gallery, selections)
    if not suite.trained:
        elements.write("notice", setting.UNTRAINED)
        return
    with controls:
        task, scale = setting.choose_setting(suite, selections)
        one_scale = {"scale": scale} if len(suite.trained) > MOST_COLUMNS else {}
        in_heat_map = gallery.runs(suite, selected=True, **one_scale)
        of_task = gallery.runs(suite, selected=True, task=task)
        metric = setting.choose_metric(of_task, selections)
        baseline = setting.choose_baseline(gallery, [*of_task, *in_heat_map], selections)
        paired = setting.choose_pairing(selections)
    names = list(dict.fromkeys(run.variant for run in (*in_heat_map, *of_task)))
    shown = selections.some("Variants", "variant", names) or names

    def compared(runs: list[Run]) -> list[Comparison]:
        comparisons = compare(runs, [], metric, baseline)
        return list(filter(None, (each.only(shown) for each in comparisons)))

    scales = compared(of_task)
    if tasks := compared(in_heat_map):
        elements.draw(gallery.heat_map(suite, tasks))
    over_scales = trend(scales, paired, gallery.palette, suite.data(task)) if scales else None
    chosen = compared(gallery.runs(suite, task=task, scale=scale))
    for comparison in chosen:
        st.divider()
        elements.write("section", f"Task {task} at scale {scale}")
        if not comparison.has_result:
            elements.write("notice", setting.NO_RESULT)
        if comparison.metric != metric:
            instead = f"This scale has no {metric.noun}, so this is {comparison.metric.noun}."
            elements.write("warning", instead)
        notes = comparison_notes(comparison)
        elements.write("notice", *notes)
        figures = gallery.quality_figures(suite, comparison, paired)
        noted = (replace(figure, notes=notes) for figure in figures)
        elements.draw_in_pairs([*noted, over_scales], comparison.setting.comparison_id)
        over_scales = None
    if not chosen:
        elements.write("notice", f"None of these variants is in task {task} at scale {scale}.")
        elements.draw_in_pairs([over_scales])
    if (scaling := scaling_of(gallery.reader, scales)) and scaling.trends:
        _show_scaling(gallery, scaling, suite.data(task), selections)

"""The Runs page: a suite's progress, the training curves of its runs, and one run in detail."""

from collections import defaultdict
from collections.abc import Sequence

import streamlit as st

from dashboard.charts import run as charts
from dashboard.gallery import Gallery
from dashboard.views import run_progress, run_record, run_search, setting
from dashboard.widgets import elements
from dashboard.widgets.selections import Selections
from orchestrator.analysis.display import listed
from orchestrator.store import details
from orchestrator.store.catalog import PlannedSuite
from orchestrator.store.reader import Run

CURVES_REFRESH_SECONDS = 10
SELECTED = "selected"  # in place of a learning rate: the one that each variant is compared at


def _choose_learning_rate(runs: Sequence[Run], selections: Selections) -> list[Run]:
    """Return the runs at the chosen learning rate. A search gives variants different ones."""
    options = [SELECTED, *map(str, sorted({run.lr for run in runs}))]
    names = {SELECTED: "each variant's best"}
    chosen = selections.one("Learning rate", "lr", options, shown=lambda lr: names.get(lr, lr))
    return [run for run in runs if (run.selected if chosen == SELECTED else str(run.lr) == chosen)]


def _show_curves(
    gallery: Gallery, suite: PlannedSuite, at_seed: Sequence[Run], at_lr: Sequence[Run]
) -> None:
    """Draw the curves of one seed, and the mean difference from the baseline over all seeds."""
    is_running = any(run.status == "running" for run in at_seed)

    @st.fragment(run_every=CURVES_REFRESH_SECONDS if is_running else None)
    def refresh() -> None:
        with elements.explained():
            figures = gallery.curves(suite, at_seed)
            if not figures:
                elements.write("notice", "None of these runs has reported a step.")
            if difference:  # it goes below the two losses, which stay side by side
                figures.insert(2, difference)
            elements.draw_in_pairs(figures)

    stored = details.validation_curves(gallery.reader, at_lr)
    data = suite.data(at_lr[0].task)
    difference = charts.difference_from_baseline(at_lr, stored, gallery.palette, data)
    refresh()


def _choose_run(
    runs: Sequence[Run], at_lr: Sequence[Run], seed: int, selections: Selections
) -> Run:
    """Return the chosen variant's run at this seed and learning rate, or else its nearest."""
    by_variant = defaultdict(list)
    for run in runs:
        by_variant[run.variant].append(run)
    with st.container(width=320):
        variant = selections.one("Variant", "variant", list(by_variant))
    rates = {run.lr for run in at_lr if run.variant == variant}
    run = min(
        by_variant[variant], key=lambda r: (r.lr not in rates, r.seed != seed, not r.selected)
    )
    with st.container():
        if run.train_tokens and (run.seed != seed or run.lr not in rates):
            elements.write(
                "notice",
                f"{variant} has no run at the chosen seed and learning rate. "
                f"This is its run at seed {run.seed} and learning rate {run.lr:g}.",
            )
    return run


def _show_training(
    gallery: Gallery, suite: PlannedSuite, runs: Sequence[Run], at_lr: Sequence[Run], seed: int
) -> None:
    at_seed = [run for run in at_lr if run.seed == seed]
    with st.container():
        drawn = {run.variant for run in at_seed}
        if absent := list(dict.fromkeys(r.variant for r in runs if r.variant not in drawn)):
            elements.write("notice", f"No run at this seed and learning rate: {listed(absent)}.")
    _show_curves(gallery, suite, at_seed, at_lr or runs)
    st.divider()


def show(gallery: Gallery, selections: Selections) -> None:
    with st.container(width=320):
        suite = setting.choose_suite(gallery, selections)
    activity = run_progress.show(gallery, suite, selections)
    if not suite.trained:
        return
    st.divider()
    with st.container(horizontal=True):
        task, scale = setting.choose_setting(suite, selections)
        runs = gallery.runs(suite, task=task, scale=scale)
        seed, at_lr, trained = 0, list[Run](), [run for run in runs if run.train_tokens]
        if trained:
            seed = selections.one("Seed", "seed", sorted({run.seed for run in trained}))
            at_lr = _choose_learning_rate(trained, selections)
    if trained:
        with st.container():
            run_search.show(trained, suite, activity.is_stopped)
        _show_training(gallery, suite, trained, at_lr, seed)
    st.subheader("One run", anchor=run_progress.RUN_ANCHOR)
    run_record.show(gallery, suite, _choose_run(runs, at_lr, seed, selections), selections)

"""The top of the Runs page: a suite's progress, its running jobs and its failures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from html import escape
from urllib.parse import urlencode

import streamlit as st

from dashboard import markup
from dashboard.gallery import Gallery
from dashboard.widgets import elements
from dashboard.widgets.selections import Selections
from orchestrator.analysis.display import format_bytes
from orchestrator.analysis.number_format import counted
from orchestrator.store.activity import (
    FAILED_OR_DIVERGED,
    LOST,
    MAX_FAILURES,
    Activity,
    FailureGroup,
    JobState,
    read_activity,
    read_failures,
    running_plans,
)
from orchestrator.store.catalog import Catalog, PlannedSuite, read_catalog
from orchestrator.store.reader import Reader
from workers.errors import HEADLINE_LENGTH, headline
from workers.spec.base import digest

REFRESH_SECONDS = 3
MAX_RUNNING, MAX_GROUPS, MAX_LINKS = 12, 20, 24
RUN_ANCHOR = "run"
HOW_TO_RESUME = "Run the suite again to continue from there."


@dataclass(frozen=True)
class _Snapshot:
    """What one look at the store found."""

    catalog: Catalog
    activity: Activity
    other_running_plans: set[int]

    @classmethod
    def read(cls, reader: Reader, suite: PlannedSuite, catalog: Catalog) -> "_Snapshot":
        others = (each.plan_id for each in catalog.suites.values() if each.name != suite.name)
        return cls(catalog, read_activity(reader, suite.plan_id), running_plans(reader, others))

    @property
    def without_progress(self) -> object:
        """Whenever this changes, the rest of the page is out of date."""
        now = self.activity
        states = {job.id: (job.state, job.attempt) for job in now.running}
        return self.catalog, now.counts, now.is_stopped, states, self.other_running_plans


def _label(job: JobState) -> str:
    return f"{job.label}, in {format_bytes(job.memory)}" if job.memory else job.label


def _percentage(job: JobState) -> str:
    """Round down, but keep a first digit, so that a job at work reads neither 0% nor 100%."""
    if not job.progress or (job.state == "scoring" and job.progress == 1):
        return ""
    digits = max(0, math.ceil(-math.log10(100 * job.progress)))
    return f"{math.floor(100 * job.progress * 10**digits + 1e-9) / 10**digits:.{digits}f}%"


def _running_row(job: JobState) -> dict[str, str]:
    attempt = f", attempt {job.attempt}" if job.attempt > 1 else ""
    return {"job": _label(job), "status": job.state + attempt, "progress": _percentage(job)}


def _show_running(gallery: Gallery, suite: PlannedSuite, jobs: Sequence[JobState]) -> None:
    shown = sorted(jobs, key=lambda job: job.progress is None)[:MAX_RUNNING]
    left, right = st.columns(2, gap="large")
    with left:
        elements.write("heading", "Running now")
        elements.table([_running_row(job) for job in shown])
        if len(jobs) > len(shown):
            elements.write("caption", f"And {len(jobs) - len(shown):,} more.")
    training = {job.id: job.run for job in shown if job.run and job.progress and job.state != LOST}
    if first := next(iter(training.values()), None):  # losses of different tasks share no axis
        runs = gallery.runs(suite, task=first.task, scale=first.scale)
        live = list({run.run_id: run for run in runs if run.run_id in training}.values())
        for figure in gallery.curves(suite, live, ["loss"]):
            with right:
                elements.draw(replace(figure, title="Training now"))


def _show_activity(gallery: Gallery, suite: PlannedSuite, activity: Activity) -> None:
    if not activity.total:
        elements.write("notice", "This suite has no jobs: it neither trains nor times.")
        return
    counts = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in activity.counts.items())
    summary = f"{activity.ended:,} of {activity.total:,} jobs have ended: {counts}."
    st.progress(activity.ended / activity.total, summary)
    if activity.is_stopped:
        why = "Its driver stopped unexpectedly" if LOST in activity.counts else "The suite stopped"
        left = counted(activity.total - activity.ended, "job")
        elements.write("warning", f"{why}, with {left} left. {HOW_TO_RESUME}")
    if activity.running:
        _show_running(gallery, suite, activity.running)


def _link(text: str, address: Mapping[str, object], anchor: str = "") -> str:
    query = urlencode({key: value for key, value in address.items() if value != ""})
    return f'<a href="?{escape(query)}{anchor and f"#{anchor}"}">{escape(text)}</a>'


def _show_failure(group: FailureGroup, address: Mapping[str, str]) -> None:
    first, count = group.jobs[0], len(group.jobs)
    error = first.error.strip() or "no error was recorded"
    links = [
        _link(job.label, {**address, **asdict(job.run)}, RUN_ANCHOR)
        if job.run
        else escape(_label(job))
        for job in group.jobs[:MAX_LINKS]
    ]
    if count > MAX_LINKS:
        links.append(f"and {count - MAX_LINKS:,} more")
    differ = any(job.error != first.error for job in group.jobs)
    example = ", such as" if differ else ""
    summary = f"{count:,} {first.state}{example}: {headline(error)[: 2 * HEADLINE_LENGTH]}"
    with st.container(gap="xsmall"):
        elements.write("warning", summary)
        st.html(markup.stack([f'<p class="caption">{" · ".join(links)}</p>']))
        # The key and `on_change` keep it open when a new failure moves it down the page.
        label = "The first of these errors in full" if differ else "The error in full"
        key = f"error-{digest(group.pattern)}"
        with st.expander(label, key=key, on_change="rerun", type="compact"):
            st.html(markup.preformatted(error))


def _show_failures(
    groups: Sequence[FailureGroup], activity: Activity, address: Mapping[str, str]
) -> None:
    elements.write("heading", "Failed and diverged")
    for group in groups[:MAX_GROUPS]:
        _show_failure(group, address)
    largest = max(activity.counts.get(status, 0) for status in FAILED_OR_DIVERGED)
    if len(groups) > MAX_GROUPS or largest > MAX_FAILURES:
        elements.write("caption", "There are more than these. The SQL page lists them all.")


def show(gallery: Gallery, suite: PlannedSuite, selections: Selections) -> Activity:
    """Draw the suite's progress, and redraw the whole page whenever a job changes its state."""
    drawn = _Snapshot.read(gallery.reader, suite, gallery.catalog)
    unused, example = [drawn], {"example": selections.get("example")}

    @st.fragment(run_every=None if gallery.label else REFRESH_SECONDS)
    def refresh() -> None:
        with elements.explained():
            reader = gallery.reader
            now = unused.pop() if unused else _Snapshot.read(reader, suite, read_catalog(reader))
            if now.without_progress != drawn.without_progress:
                st.rerun()
            _show_activity(gallery, suite, now.activity)

    # A container holds each part's place, so that what follows does not move as they come and go.
    with st.container():
        for other in gallery.catalog.suites.values():
            if other.plan_id in drawn.other_running_plans:
                link = _link(other.name, example | {"suite": other.name})
                st.html(markup.stack([f'<p class="notice">Another suite is running: {link}</p>']))
    refresh()
    with st.container():
        if groups := read_failures(gallery.reader, suite.plan_id, drawn.activity):
            _show_failures(groups, drawn.activity, example | {"suite": suite.name})
    return drawn.activity

"""The bottom of the Runs page: one run's result, how to repeat it, and its trained attention."""

import json

import streamlit as st

from dashboard import markup
from dashboard.charts import run as charts
from dashboard.gallery import Gallery
from dashboard.widgets import elements
from dashboard.widgets.selections import Selections
from orchestrator.analysis.metrics import offered_metrics
from orchestrator.analysis.reproduction import reproducing_command
from orchestrator.store import details
from orchestrator.store.activity import describe_state
from orchestrator.store.catalog import PlannedSuite
from orchestrator.store.details import JobRecord
from orchestrator.store.reader import Run

MAX_METRICS = 9  # a group of downstream tasks can have hundreds
NO_MAP = "No attention map: only softmax layers have one, and a slim export keeps one seed's."
HOW_TO_REPEAT = (
    "Run this in the suite's folder. It stops with the reason if the data, a plug-in or "
    "qkvbench's numerics have changed, and otherwise says whether the result is exactly the same."
)


def _time_taken(run: Run, record: JobRecord) -> str:
    """Return the time of all attempts together, or of the last if the store has no more."""
    if run.status == "running":  # the page is not redrawn often enough for a clock
        return ""
    if record.seconds is not None:
        return f"{record.seconds:,.1f} s"
    if not (record.started_at and record.finished_at):
        return ""
    seconds = (record.finished_at - record.started_at).total_seconds()
    return f"{seconds:,.1f} s{' (last attempt only)' if record.attempt > 1 else ''}"


def _summary(run: Run, record: JobRecord) -> dict[str, str]:
    work = "training" if run.train_tokens else "scoring"
    row = {
        "run": run.run_id,
        "status": describe_state(run.status, record.lease_until, record.progress, work),
    }
    row |= {"model": run.model, "backend": run.backend} if run.model else {}
    row |= {"matched": run.matched} if run.matched else {}
    row |= {"seed": str(run.seed), "learning rate": f"{run.lr:g}"} if run.train_tokens else {}
    for metric in offered_metrics([run])[:MAX_METRICS]:
        value = run.value(metric.column)
        row[metric.label] = "" if value is None else f"{metric.shown(value):{metric.form}}"
    return row | {
        "parameters": f"{run.parameters:,}",
        "device": run.device_name or "",
        "took": _time_taken(run, record),
        "attempts": str(record.attempt or ""),
    }


def _show_job(run: Run, suite: PlannedSuite, record: JobRecord) -> None:
    with st.container():
        elements.table([_summary(run, record)])
        if run.error:
            st.html(markup.preformatted(run.error))
    command, spec, provenance = st.tabs(["Reproduce", "Spec", "Provenance"])
    with command, elements.explained():
        st.code(reproducing_command(run, suite.settings, record), language=None)
        elements.write("caption", HOW_TO_REPEAT)
    with spec:
        st.code(json.dumps(record.spec, indent=2, ensure_ascii=False), "json", height=360)
    with provenance:
        if record.provenance:
            facts = {"device": run.device_name} | record.provenance
            st.code(json.dumps(facts, indent=2, ensure_ascii=False), "json", height=360)
        else:
            elements.write("notice", "The run has not started.")


def _show_attention(gallery: Gallery, run: Run, data: str, selections: Selections) -> None:
    if measured := details.similarities(gallery.reader, run):
        elements.draw(charts.similarity(run, measured, data))
    else:
        elements.write("notice", "This model has no plain Q, K and V projections to compare.")
    if layers := details.mapped_layers(gallery.reader, run):
        with st.container(width=240):
            layer = selections.one("Layer", "layer", layers)
        if found := details.attention_map(gallery.reader, run, layer):
            elements.draw(charts.attention(run, found, data))
    else:
        elements.write("notice", NO_MAP)


def show(gallery: Gallery, suite: PlannedSuite, run: Run, selections: Selections) -> None:
    _show_job(run, suite, record := details.job_record(gallery.reader, run))
    if run.status == "done" and record.spec.get("kind") != "score":
        _show_attention(gallery, run, suite.data(run.task), selections)

"""The speeds at which the store's runs were trained, which take the place of estimates."""

from dataclasses import dataclass

from sqlalchemy import Connection, select

from orchestrator.store.tables import jobs, runs
from workers.spec.jobs import Placement, TrainJob

LATEST = 300  # runs of each kind of device are read


@dataclass(frozen=True)
class MeasuredSpeed:
    job: TrainJob
    placement: Placement
    device_name: str
    step_seconds: float


def measured_speeds(connection: Connection, device: str) -> list[MeasuredSpeed]:
    """Return the latest trainings. One that shared a GPU says nothing about the whole of it.

    A run that loaded another's weights has that one's speed, but a placement of its own.
    """
    query = (
        select(jobs.c.spec, jobs.c.provenance, jobs.c.device_name, runs.c.train_tokens_per_second)
        .join_from(jobs, runs)
        .where(jobs.c.kind == "train", jobs.c.device == device, runs.c.train_tokens_per_second > 0)
        .where(runs.c.weights.is_(None) | runs.c.weights.contains(runs.c.id))
        .order_by(jobs.c.finished_at.desc(), jobs.c.id)
        .limit(LATEST)
    )
    found = []
    for spec, provenance, name, tokens_per_second in connection.execute(query):
        if any(mixer["kind"] == "plugin" for mixer in spec["model"]["pattern"]):
            continue  # to build it would run code from the store
        job, placement = TrainJob.parse(spec), Placement.parse(provenance["placement"])
        if device == "cpu" or not placement.shared:
            seconds = job.tokens / job.recipe.steps / tokens_per_second
            found.append(MeasuredSpeed(job, placement, name, seconds))
    return found

"""Where the jobs of one plan stand: how many there are of each status, and which need a look."""

from dataclasses import dataclass
from time import time

from sqlalchemy import func, select, union

from orchestrator.store.reader import Reader
from orchestrator.store.tables import jobs, planned_runs, planned_timings, runs, timed_cells

LOST = "lost its driver"
TROUBLES = ("failed", "out_of_memory", "diverged")
MOST_TROUBLES = 20


@dataclass(frozen=True)
class JobState:
    id: str
    label: str
    status: str
    """As stored, or `LOST` for a running job whose lease has passed."""
    progress: float | None = None
    error: str | None = None
    setting: tuple[str, str] | None = None
    """The task and the scale of a training run."""


@dataclass(frozen=True)
class Activity:
    counts: dict[str, int]
    running: list[JobState]
    troubles: list[JobState]
    """The first few; failures come before divergences."""
    more_troubles: bool

    @property
    def is_open(self) -> bool:
        return "pending" in self.counts or "running" in self.counts

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def ended(self) -> int:
        return sum(self.counts.get(status, 0) for status in ("done", *TROUBLES))


def has_lost_its_driver(status: str, lease_until: float | None) -> bool:
    return status == "running" and lease_until is not None and lease_until < time()


def _states(reader: Reader, plan_id: int, status: str, limit: int | None) -> list[JobState]:
    state = jobs.c.id, jobs.c.lease_until, jobs.c.progress, jobs.c.error
    planned, timed = planned_runs.c, planned_timings.c
    training = reader.rows(
        select(*state, planned.variant, planned.task, planned.scale, runs.c.seed, runs.c.lr)
        .select_from(planned_runs.join(runs).join(jobs))
        .where(planned.plan_id == plan_id, jobs.c.status == status)
        .order_by(planned.position)
        .limit(limit)
    )
    timing = reader.rows(
        select(*state, timed.scale)
        .select_from(planned_timings.join(jobs, jobs.c.id == timed.round_id))
        .where(timed.plan_id == plan_id, jobs.c.status == status)
        .distinct()
    )
    labelled = [
        (r, f"{r.variant}, {r.task}, {r.scale}, seed {r.seed}, lr {r.lr:g}", (r.task, r.scale))
        for r in training
    ]
    states: dict[str, JobState] = {}  # two names for one model share their jobs
    for row, label, setting in (*labelled, *((r, f"timing at {r.scale}", None) for r in timing)):
        shown = LOST if has_lost_its_driver(status, row.lease_until) else status
        states.setdefault(row.id, JobState(row.id, label, shown, row.progress, row.error, setting))
    return list(states.values())


def _failed_cells(reader: Reader, plan_id: int) -> list[JobState]:
    """A cell can fail in a round that goes on."""
    cell, timed = timed_cells.c, planned_timings.c
    same_model = (cell.round_id == timed.round_id) & (cell.model_id == timed.model_id)
    labels = timed.variant, timed.scale, cell.context, cell.batch
    rows = reader.rows(
        select(*labels, cell.round_id, cell.status, cell.error)
        .select_from(planned_timings.join(timed_cells, same_model))
        .where(timed.plan_id == plan_id, cell.status.in_(TROUBLES))
        .order_by(timed.position, cell.context, cell.batch)
        .limit(MOST_TROUBLES + 1)
    )
    return [
        JobState(
            round_id,
            f"timing of {variant} at {scale}, context {context:,}, batch {batch}",
            status,
            error=error,
        )
        for variant, scale, context, batch, round_id, status, error in rows
    ]


def read_activity(reader: Reader, plan_id: int) -> Activity:
    planned = union(
        select(planned_runs.c.run_id).filter_by(plan_id=plan_id),
        select(planned_timings.c.round_id).filter_by(plan_id=plan_id),
    )
    counted = select(jobs.c.status, func.count()).where(jobs.c.id.in_(planned))
    counts = dict[str, int](reader.rows(counted.group_by(jobs.c.status).order_by(jobs.c.status)))
    running = _states(reader, plan_id, "running", None) if counts.pop("running", 0) else []
    for job in running:
        counts[job.status] = counts.get(job.status, 0) + 1
    troubles = [
        job
        for status in TROUBLES
        if status in counts
        for job in _states(reader, plan_id, status, MOST_TROUBLES + 1)
    ]
    troubles += _failed_cells(reader, plan_id)
    troubles.sort(key=lambda job: TROUBLES.index(job.status))
    more = max(len(troubles), sum(counts.get(status, 0) for status in TROUBLES)) > MOST_TROUBLES
    return Activity(counts, running, troubles[:MOST_TROUBLES], more)

"""Reads the progress of a plan: how many jobs have each status, which run, and which failed."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from time import time

from sqlalchemy import func, select, union

from orchestrator.store.reader import Reader, round_names
from orchestrator.store.tables import (
    drivers,
    jobs,
    planned_runs,
    planned_timings,
    plans,
    rounds,
    runs,
    timed_cells,
)

LOST = "lost its driver"
FAILED_OR_DIVERGED = ("failed", "out_of_memory", "diverged")
MAX_FAILURES = 1000  # for each status, since a traceback can be long
_NUMBER = re.compile(r"0x[0-9a-f]+|[-+]?(\d[\d,]*(\.\d+)?(e[-+]?\d+)?|\b(nan|inf)\b)")


@dataclass(frozen=True)
class RunLabels:
    """The labels that identify a run within its suite."""

    variant: str
    task: str
    scale: str
    seed: int
    lr: float

    def __str__(self) -> str:
        trained = f", seed {self.seed}, lr {self.lr:g}" if self.lr else ""
        return f"{self.variant}, {self.task}, {self.scale}{trained}"


@dataclass(frozen=True)
class JobState:
    id: str
    label: str
    state: str
    """What `describe_state` returns for the job."""
    progress: float | None = None
    error: str = ""
    run: RunLabels | None = None
    """None for a timing."""
    attempt: int = 0
    memory: int | None = None
    """The bytes of a timing at equal memory."""


@dataclass(frozen=True)
class Activity:
    counts: dict[str, int]
    """The number of jobs with each status. `LOST` is counted apart from `running`."""
    running: list[JobState]
    has_driver: bool

    @property
    def is_stopped(self) -> bool:
        """Whether jobs are left that nothing is going to run."""
        at_work = self.has_driver or "running" in self.counts  # perhaps for another suite
        return self.ended < self.total and not at_work

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def ended(self) -> int:
        return sum(self.counts.get(status, 0) for status in ("done", *FAILED_OR_DIVERGED))


@dataclass(frozen=True)
class FailureGroup:
    """Jobs that ended in the same way. Their errors differ in nothing but numbers."""

    pattern: str
    """Their state and error, with the numbers left out."""
    jobs: list[JobState]


def describe_state(
    status: str, lease_until: float | None, progress: float | None, work: str = "training"
) -> str:
    """Return a job's status in words or, while it runs, what it is doing."""
    if status != "running":
        return status.replace("_", " ")
    if lease_until is not None and lease_until < time():
        return LOST
    if progress is None:
        return "waiting for a worker"
    if progress == 0:
        return "starting"
    return "scoring" if progress == 1 and work == "training" else work


def _round_names(reader: Reader, plan_id: int) -> dict[tuple[str, int], str]:
    planned = select(*planned_timings.c["scale", "vocab"]).filter_by(plan_id=plan_id)
    return round_names(map(tuple, reader.rows(planned)))


def _jobs_with(reader: Reader, plan_id: int, status: str, limit: int | None) -> list[JobState]:
    columns = jobs.c["id", "lease_until", "progress", "error", "attempt"]
    planned, timed = planned_runs.c, planned_timings.c
    training = reader.rows(
        select(*columns, planned.variant, planned.task, planned.scale, runs.c.seed, runs.c.lr)
        .select_from(planned_runs.join(runs).join(jobs))
        .where(planned.plan_id == plan_id, jobs.c.status == status)
        .order_by(planned.position)
        .limit(limit)
    )
    timing = reader.rows(
        select(*columns, timed.scale, timed.vocab, rounds.c.memory)
        .select_from(planned_timings.join(rounds).join(jobs))
        .where(timed.plan_id == plan_id, jobs.c.status == status)
        .order_by(timed.position)
    )
    labelled = [(row, RunLabels(*row[len(columns) :])) for row in training]
    names = _round_names(reader, plan_id) if timing else {}
    found: dict[str, JobState] = {}  # two names for one model share their jobs
    for row, run in (*labelled, *((row, None) for row in timing)):
        label = str(run) if run else f"timing at {names[row.scale, row.vocab]}"
        work = "timing" if run is None else "training" if run.lr else "scoring"
        state = describe_state(status, row.lease_until, row.progress, work)
        facts = row.progress, row.error or "", run, row.attempt, None if run else row.memory
        found.setdefault(row.id, JobState(row.id, label, state, *facts))
    return list(found.values())


def _failed_cells(reader: Reader, plan_id: int) -> list[JobState]:
    """Return the timings of one model, context and batch that failed. Their id is their job's."""
    cell, timed = timed_cells.c, planned_timings.c
    same_model = (cell.round_id == timed.round_id) & (cell.model_id == timed.model_id)
    rows = reader.rows(
        select(*timed["variant", "scale", "vocab"], rounds.c.memory)
        .add_columns(*cell["round_id", "model_id", "context", "batch", "status", "error"])
        .select_from(planned_timings.join(rounds).join(timed_cells, same_model))
        .where(timed.plan_id == plan_id, cell.status.in_(FAILED_OR_DIVERGED))
        .order_by(timed.position, cell.context, cell.batch)
        .limit(MAX_FAILURES)
    )
    names, found = _round_names(reader, plan_id) if rows else {}, dict[object, JobState]()
    for row in rows:
        size = f"context {row.context:,}, batch {row.batch}"
        label = f"timing of {row.variant} at {names[row.scale, row.vocab]}, {size}"
        state = describe_state(row.status, None, None)
        job = JobState(row.round_id, label, state, error=row.error or "", memory=row.memory)
        found.setdefault((row.round_id, row.model_id, size), job)
    return list(found.values())


def read_activity(reader: Reader, plan_id: int) -> Activity:
    planned = union(
        select(planned_runs.c.run_id).filter_by(plan_id=plan_id),
        select(planned_timings.c.round_id).filter_by(plan_id=plan_id),
    )
    counted = select(jobs.c.status, func.count()).where(jobs.c.id.in_(planned))
    counts = dict[str, int](reader.rows(counted.group_by(jobs.c.status).order_by(jobs.c.status)))
    running = _jobs_with(reader, plan_id, "running", None) if "running" in counts else []
    if lost := sum(job.state == LOST for job in running):
        counts |= {"running": counts["running"] - lost, LOST: lost}
    alive = select(drivers.c.name).join(plans, plans.c.suite == drivers.c.suite)
    has_driver = bool(
        reader.rows(alive.where(plans.c.id == plan_id, drivers.c.lease_until > time()))
    )
    return Activity({status: n for status, n in counts.items() if n > 0}, running, has_driver)


def read_failures(reader: Reader, plan_id: int, activity: Activity) -> list[FailureGroup]:
    """Return the plan's failed jobs in groups, and after them those that diverged."""
    cells = _failed_cells(reader, plan_id)
    explained = {(cell.id, cell.error) for cell in cells}  # a timing fails with its cell's error
    ended = [
        job
        for status in FAILED_OR_DIVERGED
        if status in activity.counts
        for job in _jobs_with(reader, plan_id, status, MAX_FAILURES)
        if (job.id, job.error) not in explained
    ]
    groups = defaultdict(list)
    for job in sorted(ended + cells, key=lambda j: j.state == "diverged"):
        groups[f"{job.state}: {_NUMBER.sub('', job.error).strip()}"].append(job)
    return [FailureGroup(pattern, members) for pattern, members in groups.items()]


def running_plans(reader: Reader, plan_ids: Iterable[int]) -> set[int]:
    """Return those of `plan_ids` that have a job whose driver is alive."""
    # Only a leased job has a driver. Comparing that column uses its index, and not a table scan.
    leased = jobs.c.driver > "", jobs.c.status == "running", jobs.c.lease_until > time()
    live = select(jobs.c.id).where(*leased)
    if not reader.rows(live.limit(1)):
        return set()
    ids, planned, timed = list(plan_ids), planned_runs.c, planned_timings.c
    found = union(
        select(planned.plan_id).where(planned.plan_id.in_(ids), planned.run_id.in_(live)),
        select(timed.plan_id).where(timed.plan_id.in_(ids), timed.round_id.in_(live)),
    )
    return {plan_id for (plan_id,) in reader.rows(found)} if ids else set()

"""All writing to the store: a plan, and then the events of its jobs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from filelock import FileLock, Timeout
from sqlalchemy import Connection, Table, select
from sqlalchemy.exc import OperationalError

from orchestrator.plan import Plan, PlannedRun
from orchestrator.store import tables
from orchestrator.store.connection import REVISIONS, locate
from workers.errors import InputError
from workers.spec.base import digest
from workers.spec.events import (
    Ceilings,
    CurvePoint,
    Event,
    Finished,
    Started,
    TimedCell,
    Timing,
)
from workers.spec.jobs import Job

Row = dict[str, Any]


def migration_config(connection: Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    folder = str(Path(__file__).parent / "migrations")
    config.set_main_option("script_location", folder.replace("%", "%%"))
    return config


@contextmanager
def open_for_writing(db: str) -> Iterator["Writer"]:
    """One driver at a time: a second would run the same jobs, and disturb the first's timings."""
    store = locate(db)
    path = store.path
    store.revision()
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{path.resolve()}.lock", timeout=0))
            connection = stack.enter_context(store.engine("rwc").connect())
        except Timeout:
            raise InputError(
                f"{path}: another run is using it; wait, or pass another --db"
            ) from None
        except (OSError, OperationalError) as error:
            reason = error.strerror if isinstance(error, OSError) else error.orig
            raise InputError(f"{path}: cannot write here ({reason}); pass another --db") from None
        writer = Writer(connection)
        if store.revision() != REVISIONS[-1]:
            with connection.begin():
                command.upgrade(migration_config(connection), "head")
        writer.cancel_running()  # a driver that was killed left these
        try:
            yield writer
        finally:
            connection.rollback()
            writer.cancel_running()


def _job_row(job: Job, plan: Plan, dtype: str) -> Row:
    spec = job.model_dump(mode="json")
    row = {"id": job.id, "kind": job.kind, "spec": spec, "dtype": dtype}
    return row | {"status": "pending", "device": plan.hardware.device}


def _run_row(run: PlannedRun, costs: Row) -> Row:
    job = run.job
    return costs | {
        "id": job.id,
        "seed": job.seed,
        "lr": job.lr,
        "train_tokens": job.tokens,
        "task_kind": job.data.kind,
    }


def _cost_columns(run: PlannedRun) -> Row:
    shape, layout = run.job.model.shape, run.job.model.cache_layout()
    return {
        "context": shape.context,
        "vocab": shape.vocab,
        "parameters": run.entry.costs.parameters,
        "macs": run.entry.costs.forward_macs,
        "cache_layout": layout.model_dump(mode="json"),
        "cache_bytes_per_token": layout.bytes_per_token(),
        "cache_bytes": layout.stored_bytes(shape.context),
        "cache_read_bytes": layout.read_bytes(shape.context),
        "state_bytes": layout.state_bytes(),
        "source_cache_bytes": layout.source_bytes(shape.context),
    }


class Writer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def save_plan(self, plan: Plan) -> None:
        """Add the jobs that are new, and make this the suite's latest plan."""
        with self._connection.begin():
            known = set(self._connection.scalars(select(tables.jobs.c.id)))
            self._add_runs(plan, known)
            self._add_rounds(plan, known)
            self._add_labels(plan)

    def _insert(self, table: Table, rows: Iterable[Row]) -> None:
        if rows := list(rows):
            self._connection.execute(table.insert(), rows)

    def _update(self, table: Table, key: Row, values: Row) -> None:
        self._connection.execute(table.update().filter_by(**key).values(values))

    def _add_runs(self, plan: Plan, known: set[str]) -> None:
        new = {run.job.id: run for run in plan.runs if run.job.id not in known}.values()
        one_of_each = {run.job.model: run for run in new}
        costs = {model: _cost_columns(run) for model, run in one_of_each.items()}
        self._insert(tables.jobs, (_job_row(run.job, plan, run.job.recipe.dtype) for run in new))
        self._insert(tables.runs, (_run_row(run, costs[run.job.model]) for run in new))

    def _add_rounds(self, plan: Plan, known: set[str]) -> None:
        for job in {
            each.job.id: each.job for each in plan.rounds if each.job.id not in known
        }.values():
            self._insert(tables.jobs, [_job_row(job, plan, job.dtype)])
            self._insert(tables.rounds, [{"id": job.id, "threads": job.hardware.threads}])
            grid = product(map(digest, job.models), job.contexts, job.batches)
            cells = (
                {"round_id": job.id, "model_id": m, "context": c, "batch": b} for m, c, b in grid
            )
            self._insert(tables.timed_cells, cells)

    def _add_labels(self, plan: Plan) -> None:
        runs: list[Row] = [
            {"run_id": run.job.id, "comparison": run.comparison, "task": run.entry.setting.task}
            | {"variant": run.entry.variant, "scale": run.entry.setting.scale}
            for run in plan.runs
        ]
        timings: list[Row] = [
            {
                "round_id": each.job.id,
                "model_id": digest(entry.model),
                "vocab": entry.setting.shape.vocab,
            }
            | {"variant": entry.variant, "scale": entry.setting.scale}
            for each in plan.rounds
            for entry in each.entries
        ]
        baseline = plan.resolution.baseline
        header = {"suite": plan.suite.name, "digest": digest(runs, timings, baseline)}
        latest = select(tables.plans.c.digest).filter_by(suite=plan.suite.name)
        if self._connection.scalar(latest.order_by(tables.plans.c.id.desc())) == header["digest"]:
            return
        insert = tables.plans.insert().values(
            **header,
            baseline=baseline,
            settings=plan.suite.model_dump(mode="json", exclude_unset=True),
            created_at=datetime.now(UTC),
        )
        plan_id = self._connection.scalar(insert.returning(tables.plans.c.id))
        for table, rows in ((tables.planned_runs, runs), (tables.planned_timings, timings)):
            self._insert(
                table, (r | {"plan_id": plan_id, "position": n} for n, r in enumerate(rows))
            )

    def record(self, events: Sequence[tuple[Job, Event]]) -> None:
        with self._connection.begin():
            for job, happening in events:
                self._record(job, happening)

    def _record(self, job: Job, happening: Event) -> None:
        key, now = {"id": job.id}, datetime.now(UTC)
        match happening:
            case Started():
                self._forget_attempt(job)
                fresh = {"status": "running", "error": None, "started_at": now, "finished_at": None}
                self._update(tables.jobs, key, asdict(happening) | fresh)
            case CurvePoint():
                self._insert(tables.curve_points, [asdict(happening) | {"run_id": job.id}])
            case Ceilings():
                self._update(tables.rounds, key, asdict(happening))
            case TimedCell(model_id, context, batch, status, timing, error):
                cell = {
                    "round_id": job.id,
                    "model_id": model_id,
                    "context": context,
                    "batch": batch,
                }
                measured = asdict(timing) if timing else {}
                self._update(
                    tables.timed_cells, cell, measured | {"status": status, "error": error}
                )
            case Finished(status, result, error, details):
                self._update(
                    tables.jobs, key, {"status": status, "error": error, "finished_at": now}
                )
                if result:
                    self._update(tables.runs, key, asdict(result))
                for name, rows in (asdict(details) if details else {}).items():
                    self._insert(
                        tables.metadata.tables[name], (r | {"run_id": job.id} for r in rows)
                    )

    def _forget_attempt(self, job: Job) -> None:
        """A job starts over, so that a curve or a round never holds parts of two attempts."""
        self._connection.execute(tables.curve_points.delete().filter_by(run_id=job.id))
        blank = dict.fromkeys(["status", "error", *(field.name for field in fields(Timing))])
        self._update(tables.timed_cells, {"round_id": job.id}, blank)

    def cancel_running(self) -> None:
        with self._connection.begin():
            self._update(tables.jobs, {"status": "running"}, {"status": "cancelled"})

"""A driver's access to the store: it leases jobs, and writes what they report.

A lease marks a job as one driver's for a limited time, and is renewed while that driver lives. Each
claim raises the job's attempt number, and only the latest attempt is written, so a driver that was
cut off cannot overwrite its successor. The driver itself has a lease too, which shows that its
suite is running even while none of its jobs is.
"""

import math
import os
import platform
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from typing import Any

import psutil
from sqlalchemy import Connection, Double, bindparam, literal_column, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError

from orchestrator.store import tables
from orchestrator.store.comparisons import refresh, settings_of
from orchestrator.store.connection import RETRY_SECONDS, Store, StoreError, cause, locate
from orchestrator.store.schema import exclude_others, exclusive_transaction, migrate
from orchestrator.store.tables import OPEN, drivers, in_chunks, insert_rows, jobs, runs
from orchestrator.store.text import storable
from workers.errors import InputError
from workers.spec.events import (
    FAILURES,
    Ceilings,
    CurvePoint,
    Event,
    Finished,
    Started,
    Status,
    TimedCell,
    Timing,
)

LEASE_SECONDS = 30.0
RENEWALS_PER_LEASE = 6
PLANNING_LEASES = 10  # for which a driver may be silent while it plans or writes to the storage
# Leases use the store's clock, so that the drivers' clocks need not agree.
NOW = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400)",
    "postgresql": "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS double precision)",
}


@dataclass
class JobUpdate:
    """What one attempt of a job has reported since the last write."""

    job_id: str
    attempt: int | None
    """None for a finished job that runs again. Only the location of its new weights is stored."""
    progress: float | None = None
    events: list[Event] = field(default_factory=list)
    seconds: float | None = None
    """How long this attempt has run."""


def _has_exited(driver: str) -> bool:
    """Return whether the driver of this name ran on this machine, and its process is gone."""
    host, _, pid = driver.rpartition(":")[0].rpartition(":")
    return host == platform.node() and pid.isdecimal() and not psutil.pid_exists(int(pid))


class Writer:
    def __init__(self, store: Store) -> None:
        self.store, self._engine = store, store.engine("rwc")
        self.name = f"{platform.node()}:{os.getpid()}:{secrets.token_hex(4)}"
        self.lease_seconds = float(os.environ.get("QKVBENCH_LEASE_SECONDS") or LEASE_SECONDS)
        self._connection: Connection | None = None
        self._earlier_seconds: dict[str, float] = {}  # by job: the time of its earlier attempts
        self._timings: set[str] = set()  # the timing jobs that it has claimed
        self._watching_since = self._last_sweep = -math.inf  # on the store's clock
        self._in_doubt: set[str] = set()  # the drivers that may yet prove to be dead
        self._now = literal_column(NOW[self._engine.name], Double)
        self._lease = {"status": "running", "lease_until": self._now + self.lease_seconds}
        self._mine = jobs.c.driver == self.name
        self._own_row = drivers.c.name == self.name
        self._available = (jobs.c.status != "running") | jobs.c.driver.is_(None) | self._mine
        self._claim = (
            jobs.update()
            .where(jobs.c.id == bindparam("job"), jobs.c.status.in_(OPEN), self._available)
            .values(**self._lease, driver=self.name, attempt=jobs.c.attempt + 1, progress=None)
            .values(error=None)
            .returning(jobs.c.attempt, jobs.c.seconds, jobs.c.kind)
        )

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        try:
            with self._explained():
                self._connection = self._connection or self._engine.connect()
                with self._connection.begin():
                    yield self._connection
        except InputError:
            self.disconnect()
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise StoreError(
                f"{self.store}: {cause(error)}; fix that, and the same command continues from here"
            ) from None

    def exclusively(self) -> AbstractContextManager[Connection]:
        """Open an exclusive transaction, which the server ends if this driver falls silent in it.

        No other driver can store a result until it ends.
        """
        return exclusive_transaction(self.store, PLANNING_LEASES * self.lease_seconds)

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(DBAPIError, StoreError):
                connection.close()

    def enter(self, connection: Connection, suite: str) -> None:
        """Record that this driver runs the suite, in the transaction that saves its plan."""
        own = {"name": self.name, "suite": suite, "lease_until": self._lease["lease_until"]}
        self.leave(connection)
        connection.execute(drivers.insert().values(own))

    def leave(self, connection: Connection) -> None:
        connection.execute(drivers.delete().where(self._own_row))

    def require_suite(self, connection: Connection) -> None:
        """A suite can be removed if its driver is suspended or cut off for longer than a lease."""
        if not connection.scalar(select(drivers.c.name).where(self._own_row)):
            raise self._removed()

    def _removed(self) -> InputError:
        return InputError(f"{self.store}: the suite was removed while it ran; run it again")

    def claim(self, job_id: str) -> int | None:
        """Return the new attempt's number, or None if the job has ended or is another's."""
        with self._transaction() as connection:
            claimed = connection.execute(self._claim, {"job": job_id}).first()
        if claimed is None:
            return None
        self._earlier_seconds[job_id] = claimed.seconds or 0.0
        if claimed.kind == "timing":
            self._timings.add(job_id)
        return int(claimed.attempt)

    def look(self, ids: Collection[str]) -> dict[str, Status]:
        """Return the statuses of those of these jobs that no other driver is running."""
        found = select(jobs.c.id, jobs.c.status, self._available.label("available"))
        with self._transaction() as connection:
            rows = [
                row
                for some in in_chunks(ids)
                for row in connection.execute(found.where(jobs.c.id.in_(some)))
            ]
        if len(rows) < len(ids):
            raise self._removed()
        return {row.id: row.status for row in rows if row.available}

    def reopen(self, ids: Collection[str], statuses: Collection[Status]) -> None:
        """Make those of these jobs that have one of the statuses pending again."""
        ended = jobs.update().where(jobs.c.status.in_(statuses))
        blank = dict.fromkeys(("progress", "seconds", "error", "started_at", "finished_at"))
        reopened, cells = ended.values(status="pending", **blank), tables.timed_cells
        failed_cells = cells.update().where(cells.c.status.in_(FAILURES))
        with self._transaction() as connection:
            exclude_others(connection, LEASE_SECONDS)
            changes = (reopened.where(jobs.c.id.in_(some)) for some in in_chunks(ids))
            changed = [i for each in changes for i in connection.scalars(each.returning(jobs.c.id))]
            for some in in_chunks(changed):
                own = failed_cells.where(cells.c.round_id.in_(some))
                connection.execute(own.values(status=None, error=None))
            refresh(connection, settings_of(connection, changed))

    def renew(self) -> None:
        """Extend this driver's leases. It uses its own connection, so any thread may call it."""
        with self._explained(), self._engine.begin() as connection:
            until = self._lease["lease_until"]
            connection.execute(drivers.update().where(self._own_row).values(lease_until=until))
        with self._explained(), self._engine.begin() as connection:
            connection.execute(jobs.update().where(self._mine).values(self._lease))

    def sweep(self) -> None:
        """End the leases of dead drivers, and cancel their jobs so that they can be claimed again.

        An expired lease does not prove that its driver is dead, since an outage of the store
        expires every lease. So a driver counts as dead only if its process is known to be gone, or
        if these sweeps have reached the store without a gap for the length of a lease, in which a
        living driver would have renewed. Like `renew`, it uses its own connection.
        """
        with self._explained(), self._engine.begin() as connection:
            now = connection.execute(select(self._now)).scalar_one()
            if now - self._last_sweep > self.lease_seconds / 2:
                self._watching_since = now
            watched = now - self._watching_since >= self.lease_seconds
            running = jobs.c.status == "running"
            leases = select(jobs.c.driver, jobs.c.lease_until).where(running)
            leases_of_all = leases.union(select(drivers.c.name, drivers.c.lease_until))
            dead, in_doubt = set(), set()
            for driver, until in connection.execute(leases_of_all):
                if driver in (None, self.name) or until is None:
                    continue
                if until < now and (watched or _has_exited(driver)):
                    dead.add(driver)
                elif until < now or _has_exited(driver):
                    in_doubt.add(driver)
            expired = jobs.c.driver.in_(dead) & (jobs.c.lease_until < now)
            abandoned = jobs.update().where(running, expired | jobs.c.driver.is_(None))
            connection.execute(abandoned.values(status="cancelled"))
            ended = drivers.update().where(drivers.c.name.in_(dead), drivers.c.lease_until < now)
            connection.execute(ended.values(lease_until=None))
        self._last_sweep, self._in_doubt = now, in_doubt

    def outwait_silent_drivers(self, note: Callable[[str], None]) -> None:
        """Sweep until each driver has either renewed its lease or proved to be dead."""
        for sweeps in range(RENEWALS_PER_LEASE + 2):
            self.sweep()
            if not self._in_doubt:
                return
            if sweeps == 0:
                note(f"A driver may have died. Waiting up to {self.lease_seconds:g} s to be sure.")
            time.sleep(self.lease_seconds / RENEWALS_PER_LEASE)

    def keep_leases(self, until: threading.Event) -> None:
        """Renew and sweep regularly. It is left to the driver's loop to report an outage."""
        pause = interval = self.lease_seconds / RENEWALS_PER_LEASE
        while not until.wait(pause):
            try:
                self.renew()
                self.sweep()
                pause = interval
            except StoreError:  # a failure counts as a gap between sweeps, however short
                self._last_sweep, pause = -math.inf, min(interval, RETRY_SECONDS)

    def release(self) -> None:
        """Give up this driver's jobs. If the store is down, their leases expire by themselves."""
        given_up = {"status": "cancelled", "driver": None, "lease_until": None}
        with suppress(StoreError), self._transaction() as connection:
            connection.execute(jobs.update().where(self._mine).values(given_up))

    def record(self, updates: Sequence[JobUpdate]) -> list[JobUpdate]:
        """Write the updates, and return those that were refused because of a later attempt."""
        decisive = {
            update.job_id
            for update in updates
            for event in update.events
            if isinstance(event, Finished) or update.job_id in self._timings
        }
        with self._transaction() as connection:
            if decisive:  # or two drivers could each compare without the other's result
                exclude_others(connection, LEASE_SECONDS)
            refused = [update for update in updates if not self._write(connection, update)]
            refresh(connection, settings_of(connection, decisive))
        return refused

    def _write(self, connection: Connection, update: JobUpdate) -> bool:
        if update.attempt is None:
            _write_new_weights(connection, update)
            return True
        own = jobs.update().filter_by(id=update.job_id, attempt=update.attempt, driver=self.name)
        values: dict[str, Any] = {
            "progress": jobs.c.progress if update.progress is None else update.progress
        }
        if update.seconds is not None:  # a total, not an increment, so that it is safe to repeat
            values["seconds"] = self._earlier_seconds[update.job_id] + update.seconds
        if not connection.execute(own.values(values)).rowcount:
            return False
        for event in update.events:
            _write_event(connection, update.job_id, event)
        points = [asdict(each) for each in update.events if isinstance(each, CurvePoint)]
        if points:
            dialect: Any = sqlite if self.store.path else postgresql
            insert = dialect.insert(tables.curve_points).on_conflict_do_nothing()
            connection.execute(insert, [point | {"run_id": update.job_id} for point in points])
        return True


def _write_new_weights(connection: Connection, update: JobUpdate) -> None:
    """Give the weights that a job has made again to all finished runs that scored the same."""
    for event in update.events:
        if isinstance(event, Finished) and event.result and event.result.weights:
            done = select(runs.c.id).join(jobs).where(jobs.c.status == "done").correlate(None)
            weights_id = connection.scalar(select(runs.c.weights_id).filter_by(id=update.job_id))
            device = connection.scalar(select(jobs.c.device).filter_by(id=update.job_id))
            same = done.where(runs.c.weights_id == weights_id, jobs.c.device == device)
            sharing = runs.update().where(runs.c.id.in_(same))
            connection.execute(sharing.values(weights=event.result.weights))


def _write_event(connection: Connection, job_id: str, event: Event) -> None:
    job, now = jobs.update().filter_by(id=job_id), datetime.now(UTC)
    cells = tables.timed_cells.update().filter_by(round_id=job_id)
    match event:
        case Started(provenance=provenance):
            version = provenance.get("versions", {}).get("transformers")
            run = runs.update().filter_by(id=job_id)
            connection.execute(run.values(transformers_version=version))
            # A curve or a round must never hold parts of two attempts.
            connection.execute(tables.curve_points.delete().filter_by(run_id=job_id))
            blank = dict.fromkeys(["status", "error", *(each.name for each in fields(Timing))])
            connection.execute(cells.values(blank))
            fresh = {"error": None, "started_at": now, "finished_at": None}
            connection.execute(job.values(asdict(event) | fresh))
        case Ceilings():
            connection.execute(tables.rounds.update().filter_by(id=job_id).values(asdict(event)))
        case TimedCell(model_id, context, batch, status, timing, error):
            cell = cells.filter_by(model_id=model_id, context=context, batch=batch)
            measured = asdict(timing) if timing else {}
            connection.execute(cell.values(**measured, status=status, error=storable(error)))
        case Finished(status, result, error, details):
            ended = job.values(status=status, error=storable(error), finished_at=now)
            connection.execute(ended.values(driver=None, lease_until=None))
            if result:
                connection.execute(runs.update().filter_by(id=job_id).values(asdict(result)))
            for name, rows in (asdict(details) if details else {}).items():
                table = tables.metadata.tables[name]
                insert_rows(connection, table, (row | {"run_id": job_id} for row in rows))


@contextmanager
def open_for_writing(db: str) -> Iterator[Writer]:
    store = locate(db)
    migrate(store)
    writer, closed = Writer(store), threading.Event()
    threading.Thread(target=writer.keep_leases, args=[closed], daemon=True).start()
    try:
        yield writer
    finally:
        closed.set()
        writer.release()
        writer.disconnect()

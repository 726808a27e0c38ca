"""Finds and frees what is no longer needed: the rows of a removed suite, and files.

A file is deleted only if it lies in the folder of a job that this store has known, has a name that
we write, and is needed neither by this store nor by another that shares the storage.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection, func, select

from orchestrator.store import tables
from orchestrator.store.connection import Store
from orchestrator.store.needs import (
    SharedStorage,
    active_jobs,
    is_needed,
    listed_jobs,
    needs_of,
    read_runs,
)
from orchestrator.store.schema import exclusive_transaction, migrate
from orchestrator.store.tables import DETAILS, LABELS, drivers, in_chunks, jobs, plans, runs
from orchestrator.store.writer import Writer
from workers.errors import InputError, suggest
from workers.spec.events import RESULTS
from workers.storage import File, Storage, StorageError, file_at


@dataclass
class Cleanup:
    """What a command would free."""

    files: dict[File, int] = field(default_factory=dict)
    """The size of each file, in bytes."""
    shared_files: set[File] = field(default_factory=set)
    """The files that this store gives up, and that stay because other stores need them."""
    other_stores: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many of those each store needs, by its description and the location of its list."""
    jobs: set[str] = field(default_factory=set)
    results: int = 0
    """How many of the jobs have a result."""
    shared_jobs: int = 0
    """The number of the suite's jobs that stay, because another suite needs them too."""


def _awaited(rows: Sequence[Any], kept: set[str]) -> set[str]:
    """Return the finished runs whose weights an unfinished run among `kept` is going to load."""
    unfinished = [row for row in rows if row.id in kept and row.status not in RESULTS]
    ids = {row.weights_id for row in unfinished}
    trainings = {(row.seed, row.lr, row.train_tokens) for row in unfinished}

    def is_awaited(row: Any) -> bool:
        if row.weights_id is None:  # in format 0002, so any that may be the same are kept
            return (row.seed, row.lr, row.train_tokens) in trainings
        return row.weights_id in ids

    return {row.id for row in rows if row.weights and is_awaited(row)}


def _require_removable(connection: Connection, suite: str) -> None:
    suites = list(connection.scalars(select(plans.c.suite).distinct()))
    if suite not in suites:
        way_out = suggest(suite, suites) if suites else "it is empty"
        raise InputError(f'the store has no suite "{suite}"; {way_out}')
    living = select(drivers.c.name).filter_by(suite=suite).where(drivers.c.lease_until.is_not(None))
    if driver := connection.scalar(living):
        host, pid, _ = driver.rsplit(":", 2)
        raise InputError(
            f'"{suite}" is running, in process {pid} on {host}; stop it, or wait until it has ended'
        )


@dataclass(frozen=True)
class Cleaner:
    """Removes `suite`, or prunes the storage if there is none."""

    store: Store
    storage: Storage | None
    note: Callable[[str], None]
    suite: str | None = None
    history: bool = False
    """Whether to prune the files that only earlier plans need."""

    def preview(self) -> Cleanup:
        if self.store.revision() is None:
            self.store.require_readable()
        migrate(self.store)
        Writer(self.store).outwait_silent_drivers(self.note)
        with self._deciding() as (_, cleanup):
            return cleanup

    def free(self, shown: Cleanup) -> Cleanup:
        """Free what `preview` has shown, except what has come to be needed since then.

        The store forgets the files before any is deleted. So if this is killed, no row names a
        deleted file, and `prune` frees the rest.
        """
        with self._deciding() as (connection, now):
            if now.jobs - shown.jobs or now.results > shown.results:
                raise InputError(f'"{self.suite}" has been run since; repeat the command')
            given_up = {*now.files, *now.shared_files} & {*shown.files, *shown.shared_files}
            _forget_files(connection, given_up, now.jobs)
            if self.suite is not None:
                _delete_suite(connection, self.suite, now.jobs)
        with replace(self, suite=None)._deciding() as (_, left):
            files = {file: size for file, size in left.files.items() if file in shown.files}
            if self.storage:
                for file in files:
                    self.storage.delete(*file)
        return replace(now, files=files)

    @contextmanager
    def _deciding(self) -> Iterator[tuple[Connection, Cleanup]]:
        """Decide what to free, in a transaction during which no driver can plan a job."""
        try:
            with exclusive_transaction(self.store) as connection:
                yield connection, self._decide(connection)
        except StorageError as error:
            raise InputError(f"--storage {error}") from None

    def _decide(self, connection: Connection) -> Cleanup:
        active, rows = active_jobs(connection), read_runs(connection)
        statuses = dict(connection.execute(select(jobs.c.id, jobs.c.status)).all())
        if self.suite is not None:
            _require_removable(connection, self.suite)
            kept = active | listed_jobs(connection, plans.c.suite != self.suite)
        elif self.history:
            latest = select(func.max(plans.c.id)).group_by(plans.c.suite).correlate(None)
            kept = active | listed_jobs(connection, plans.c.id.in_(latest))
        else:
            kept = set(statuses)
        kept |= _awaited(rows, kept)
        needs, cleanup = needs_of((row for row in rows if row.id in kept), active), Cleanup()
        if self.suite is None:
            folders = set(connection.scalars(select(tables.former_folders.c.name)))
        else:
            folders, rows = set(), [row for row in rows if row.id not in kept]
            cleanup.jobs = statuses.keys() - kept
            cleanup.results = sum(statuses[job_id] in RESULTS for job_id in cleanup.jobs)
            cleanup.shared_jobs = len(listed_jobs(connection, plans.c.suite == self.suite) & kept)
        if self.storage:
            shared = SharedStorage(self.store, self.storage)
            shared.write_needs(connection)
            folders |= {row.id for row in rows}
            folders |= {file_at(row.weights)[0] for row in rows if row.weights}
            # The lists are read last, since a store writes its list before its files.
            found, others = self.storage.files_of(folders), shared.needs_of_others()
            for file, size in found.items():
                if is_needed(file, needs):
                    continue
                if owners := [key for key, theirs in others.items() if is_needed(file, theirs)]:
                    cleanup.shared_files.add(file)
                    cleanup.other_stores.update(owners)
                else:
                    cleanup.files[file] = size
        return cleanup


def _forget_files(connection: Connection, files: set[File], removed_jobs: set[str]) -> None:
    """Clear the rows that name these files, and note the folders that they may be left in."""
    folders = removed_jobs | {job_id for job_id, _ in files}
    folders -= set(connection.scalars(select(tables.former_folders.c.name)))
    tables.insert_rows(connection, tables.former_folders, ({"name": name} for name in folders))
    rows = read_runs(connection)
    for column in "weights", "matrices":
        naming = [r.id for r in rows if getattr(r, column) and file_at(getattr(r, column)) in files]
        for ids in in_chunks(naming):
            connection.execute(runs.update().where(runs.c.id.in_(ids)).values({column: None}))


def _delete_suite(connection: Connection, suite: str, job_ids: set[str]) -> None:
    own_plans = select(plans.c.id).filter_by(suite=suite)
    for key in LABELS:
        connection.execute(key.table.delete().where(key.table.c.plan_id.in_(own_plans)))
    for table in (plans, drivers):
        connection.execute(table.delete().filter_by(suite=suite))
    for ids in in_chunks(job_ids):
        for key in (*DETAILS, runs.c.id, tables.rounds.c.id, jobs.c.id):
            connection.execute(key.table.delete().where(key.in_(ids)))

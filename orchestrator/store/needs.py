"""Lets several stores share a storage. Each keeps a list there of the files that it needs.

No store deletes a file that another's list has. A list is written before any of its jobs starts,
and covers all that they may write, so one that is out of date only keeps too much.

A list's first line names its store. Each further line is a *need*: JOB/ for all files in a job's
folder, JOB/checkpoint for its checkpoint, or JOB/NAME for a file of weights.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, Connection, select

from orchestrator.store.connection import Store
from orchestrator.store.schema import exclusive_transaction
from orchestrator.store.tables import LABELS, drivers, jobs, origin, plans, runs
from workers.spec.base import digest
from workers.spec.events import RESULTS
from workers.storage import OUR_FILES, File, Storage, StorageError, file_at, recorded_storage

EARLIER = "earlier.txt"  # the list of the files that the storage held before it had any list


def listed_jobs(connection: Connection, which_plans: ColumnElement[bool]) -> set[str]:
    """Return the ids of the jobs that these plans list."""
    queries = (select(key).join(plans).where(which_plans) for key in LABELS)
    return {job_id for query in queries for job_id in connection.scalars(query)}


def active_jobs(connection: Connection) -> set[str]:
    """Return the jobs that run, and all others of the suites that have a living driver."""
    suites = select(drivers.c.suite).where(drivers.c.lease_until.is_not(None))
    running = connection.scalars(select(jobs.c.id).filter_by(status="running"))
    return set(running) | listed_jobs(connection, plans.c.suite.in_(suites))


def read_runs(connection: Connection) -> Sequence[Any]:
    """Return what decides which files each run needs."""
    own = runs.c["id", "weights", "matrices", "weights_id", "seed", "lr", "train_tokens"]
    query = select(*own, jobs.c.status, jobs.c.attempt).select_from(runs.join(jobs))
    return connection.execute(query).all()


def _need(file: File) -> str:
    job_id, name = file
    return f"{job_id}/checkpoint" if name.startswith("checkpoint") else f"{job_id}/{name}"


def needs_of(rows: Iterable[Any], active: Collection[str]) -> set[str]:
    """Return the needs of these rows of `read_runs`."""
    needs = set()
    for row in rows:
        needs |= {_need(file_at(each)) for each in (row.weights, row.matrices) if each}
        if row.id in active:
            needs.add(f"{row.id}/")
        elif row.attempt and row.status not in RESULTS:
            needs.add(f"{row.id}/checkpoint")
    return needs


def is_needed(file: File, needs: Collection[str]) -> bool:
    return f"{file[0]}/" in needs or _need(file) in needs


def _identity(store: Store) -> str:
    """Return an id that a store keeps under any path or URL, and that differs for a copy."""
    with store.engine("ro").connect() as connection:
        random_id = connection.scalar(select(origin.c.id))
        if store.path:
            return digest(random_id, store.path.stat().st_ino)
        # A copy has another oid if it is made from a template, and another xmin if from a dump.
        database = "SELECT oid FROM pg_database WHERE datname = current_database()"
        marks = connection.exec_driver_sql(f"SELECT xmin::text, ({database}) FROM origin")
        return digest(random_id, *marks.one())


class SharedStorage:
    """A storage, as one of the stores that may share it sees it."""

    def __init__(self, store: Store, storage: Storage) -> None:
        self._store, self._storage = store, storage
        self._own_list = f"{_identity(store)}.txt"

    def write_needs(self, connection: Connection) -> None:
        """Replace this store's list. Call it in an exclusive transaction."""
        store, storage = self._store, self._storage
        active = active_jobs(connection)
        if not (active or storage.holds()):
            return
        # Any store may have written the files from before the lists, unless they lie beside one.
        is_unknown = not storage.lists() and storage.url != f"{store.url}.storage"
        if is_unknown and (earlier := sorted(map(_need, storage.files_of(None)))):
            storage.write_list(EARLIER, ["a store of an earlier qkvbench", *earlier])
        needs = needs_of(read_runs(connection), active)
        address = store.url if store.path else str(store)
        storage.write_list(self._own_list, [f"the store {address}", *sorted(needs)])

    def needs_of_others(self) -> dict[tuple[str, str], set[str]]:
        """Return each other store's needs, by its description and the location of its list."""
        found = {}
        for name in sorted(self._storage.lists() - {self._own_list}):
            location, (owner, *needs) = self._storage.read_list(name)
            found[owner, location] = set(needs)
        return found


def list_imported_weights(store: Store) -> None:
    """Write the store's list in every folder of this machine where its results name weights."""
    with exclusive_transaction(store) as connection:
        folders = {
            recorded_storage(file)
            for row in read_runs(connection)
            for file in (row.weights, row.matrices)
            if file and file.startswith("/")
            if OUR_FILES.fullmatch(file_at(file)[1]) and os.access(file, os.F_OK)
        }
        for storage in filter(None, folders):
            with suppress(StorageError):  # it may be somebody else's, and closed to us
                SharedStorage(store, storage).write_needs(connection)

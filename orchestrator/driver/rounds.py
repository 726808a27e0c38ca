"""Takes a plan forward as results arrive, and keeps the store's copy of it up to date."""

from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import Connection, select

from orchestrator.driver.options import Options
from orchestrator.driver.saving import read_results, save_plan
from orchestrator.plan.jobs import Plan, jobs_left
from orchestrator.plan.search_report import search_report
from orchestrator.store.needs import SharedStorage
from orchestrator.store.tables import jobs
from orchestrator.store.writer import Writer
from workers.errors import InputError
from workers.spec.events import FAILURES
from workers.storage import Storage, StorageError


class Rounds:
    """The rounds of one run of a suite. A suite that does not search has only the first.

    From the first round until `close`, the suite cannot be removed and its files are not pruned.
    """

    def __init__(
        self,
        plan: Plan,
        store: Writer,
        options: Options,
        note: Callable[[str], None],
        storage: Storage | None = None,
    ) -> None:
        self.plan = plan
        self.plan_id: int | None = None
        """The id under which the store has the plan, once `advance` has saved it."""
        self._store, self._options, self._note = store, options, note
        self._shared = SharedStorage(store.store, storage) if storage else None
        self._seen: set[str] = set()
        self._reported: set[str] = set()

    def advance(self) -> tuple[Plan, set[str]]:
        """Plan the next round and save it. Return the plan, and its new jobs that have yet to run.

        The results are read in the transaction that saves the plan. So of two drivers that run
        one search, neither can replace the other's plan by an earlier one.
        """
        continued = self.plan_id is not None
        with self._store.exclusively() as connection:
            if continued:
                self._store.require_suite(connection)
            else:
                self._store.enter(connection, self.plan.suite.name)
            # Read first, so that no job counts as ended whose result the plan has not seen.
            statuses = dict(connection.execute(select(jobs.c.id, jobs.c.status)).all())
            plan = self.plan.given(read_results(connection, self.plan))
            self.plan_id = save_plan(connection, plan, continued)
            if plan.run_ids - self._seen:
                self._write_needs(connection)
        added = plan.job_ids - self._seen
        if self._options.retry_failed or plan.suite.repeats:
            self._store.reopen(added, FAILURES)
            statuses = {key: status for key, status in statuses.items() if status not in FAILURES}
        self.plan = plan
        self._seen |= added
        for line in search_report(plan):
            if line not in self._reported:
                self._reported.add(line)
                self._note(line)
        return plan, added & jobs_left(plan, statuses)

    def close(self) -> None:
        """If the store is down, the driver's lease expires by itself."""
        with suppress(InputError), self._store.exclusively() as connection:
            self._store.leave(connection)
            self._write_needs(connection)

    def _write_needs(self, connection: Connection) -> None:
        """If the storage fails, running jobs may still end well, and it stops those that follow."""
        if self._shared:
            try:
                self._shared.write_needs(connection)
            except StorageError as error:
                self._note(f"warning: the store's list of the files it needs is stale: {error}")

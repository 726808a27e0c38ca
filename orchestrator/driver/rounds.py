"""Takes a plan forward as results arrive, and keeps the store's copy of it up to date."""

from collections.abc import Callable

from orchestrator.driver.options import Options
from orchestrator.plan.jobs import Plan, jobs_left
from orchestrator.plan.saving import read_results, save_plan
from orchestrator.plan.search_report import search_report
from orchestrator.store.reader import Reader
from orchestrator.store.schema import exclusive_transaction
from orchestrator.store.writer import Writer
from workers.spec.events import FAILURES


class Rounds:
    """The rounds of one run of a suite. A suite that does not search has only the first."""

    def __init__(
        self, plan: Plan, store: Writer, options: Options, note: Callable[[str], None]
    ) -> None:
        self.plan = plan
        self.plan_id = 0
        """The id under which the store has the plan, once `advance` has saved it."""
        self._store, self._options, self._note = store, options, note
        self._seen: set[str] = set()
        self._reported: set[str] = set()

    def advance(self) -> tuple[Plan, set[str]]:
        """Plan the next round and save it. Return the plan, and its new jobs that have yet to run.

        The results are read in the transaction that saves the plan. So of two drivers that run
        one search, neither can replace the other's plan by an earlier one.
        """
        # Read first, so that no job counts as ended whose result the plan has not seen.
        statuses = Reader(self._options.db).statuses()
        with exclusive_transaction(self._store.store) as connection:
            plan = self.plan.given(read_results(connection, self.plan))
            self.plan_id = save_plan(connection, plan, continued=bool(self._seen))
        added = plan.job_ids - self._seen
        if self._options.retry_failed:
            self._store.reopen(added, FAILURES)
            statuses = {key: status for key, status in statuses.items() if status not in FAILURES}
        self.plan = plan
        self._seen |= added
        for line in search_report(plan):
            if line not in self._reported:
                self._reported.add(line)
                self._note(line)
        return plan, added & jobs_left(plan, statuses)

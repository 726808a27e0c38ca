"""Runs a plan's missing jobs, retries those whose worker was lost, and stores what they report."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic
from typing import Protocol

from orchestrator.driver import assignments
from orchestrator.driver.weight_sharing import WeightSharing, has_to_train
from orchestrator.executors import Assignment, Executor, Lost
from orchestrator.plan.jobs import Plan
from orchestrator.pricing.memory import after_out_of_memory
from orchestrator.store.connection import StoreDownError, StoreError
from orchestrator.store.needs import SharedStorage, is_needed
from orchestrator.store.tables import OPEN
from orchestrator.store.text import storable
from orchestrator.store.writer import JobUpdate, Writer
from workers.spec.events import RESULTS, Details, Event, Finished, Notice, Progress, Started
from workers.spec.jobs import TimingJob
from workers.storage import Storage, StorageError

WRITE_SECONDS = 1.0  # curves and progress are written in batches, this often
LOOK_SECONDS = 1.0  # between checks of other drivers' jobs, or of a store that is down

NextRound = Callable[[], tuple[Plan, Collection[str]]]
"""Returns the plan that the stored results lead to, and the runs that it adds."""


class Listener(Protocol):
    """Receives a run's progress, in order to show it."""

    def note(self, text: str) -> None: ...

    def phase(self, name: str, work: Mapping[str, float]) -> None:
        """Announce the jobs that are about to run. `work` has the relative cost of each id."""

    def added(self, work: Mapping[str, float]) -> None:
        """Announce more jobs for the present phase."""

    def progress(self, job_id: str, fraction: float) -> None: ...

    def finished(self, job_id: str, label: str, outcome: Finished) -> None: ...


@dataclass
class _Attempt:
    assignment: Assignment
    number: int | None
    started: float | None = None
    """When its worker started, on the monotonic clock."""
    advanced: bool = False
    """Whether it has reported any progress above zero."""


class Driver:
    """Each job is in one of `_sharing` (waiting for another run's weights), `_waiting`, `_running`,
    `_ended` (finished but not yet stored) and `_elsewhere` (leased by another driver)."""

    def __init__(
        self,
        plan: Plan,
        executor: Executor,
        store: Writer,
        listener: Listener,
        storage: Storage | None = None,
    ) -> None:
        self.plan, self.executor, self.store, self.listener = plan, executor, store, listener
        self.storage = storage
        self.labels: dict[str, str] = {}
        self.ran = 0
        self.halted: str | None = None
        """The reason why no more jobs were started, if the run stopped early."""
        self.fresh: dict[str, Finished] = {}
        """The outcomes of the runs that this driver made without any stored weights, on purpose."""
        self._is_rerun = False
        self._shared = SharedStorage(store.store, storage) if storage else None
        self._sharing = WeightSharing(store.store)
        self._next_jobs: list[Assignment] = []
        self._waiting: dict[object, deque[Assignment]] = defaultdict(deque)
        self._running: dict[str, _Attempt] = {}
        self._ended: dict[str, tuple[Assignment, Finished]] = {}
        self._elsewhere: dict[str, Assignment] = {}
        self._unwritten: dict[str, JobUpdate] = {}
        self._losses: Counter[str] = Counter()
        self._next_write = self._next_look = 0.0
        self._down_until: float | None = None
        self._next_round: NextRound | None = None
        self._has_new_results = False

    def run(self, wanted: Collection[str], next_round: NextRound | None = None) -> None:
        """Run these jobs of the plan: the runs first, and then timing, with nothing beside it.

        Runs go on for as long as `next_round` adds some.
        """
        self.labels, self._next_round = self.plan.labels(), next_round
        try:
            self._drain(assignments.runs(self.plan, wanted, self.executor, self.storage))
            self._next_round = None
            self._drain(assignments.timing(self.plan, wanted))
        finally:  # now, since Ray may kill a cancelled driver before its executor has closed
            if self._down_until is None:
                with suppress(StoreError):
                    self._write()
                self.store.release()

    def rerun(self, wanted: Collection[str], storage: Storage | None) -> None:
        """Run these finished runs again, training included. Their stored results do not change."""
        self.labels, self._is_rerun = self.plan.labels(), True
        self._drain(assignments.runs(self.plan, wanted, self.executor, storage))
        self._is_rerun = False

    @property
    def _afresh(self) -> bool:
        return self._is_rerun or bool(self.plan.suite.repeats)

    def _drain(self, jobs: Sequence[Assignment]) -> None:
        if not jobs or self.halted:
            return
        ready, work = self._sharing.add(jobs, self._afresh)
        phase = "training" if any(map(has_to_train, ready)) else "scoring"
        self.listener.phase("timing" if isinstance(jobs[0].job, TimingJob) else phase, work)
        self._queue(ready)
        while self._use_store() or self._running or self._ended:
            for job_id, news in self.executor.poll():
                self._handle(job_id, news)

    def _queue(self, jobs: Sequence[Assignment]) -> None:
        for each in jobs:
            self._waiting[each.demand.pool].append(each)

    def _queue_next_round(self) -> None:
        """Ask for more jobs once a queue is empty, without waiting for those that still run."""
        if self._next_round and self._has_new_results and not all(self._waiting.values()):
            self.plan, wanted = self._next_round()
            self.labels, self._has_new_results = self.plan.labels(), False
            self._next_jobs += assignments.runs(self.plan, wanted, self.executor, self.storage)
        if self._next_jobs:  # they are kept until the store has answered
            ready, work = self._sharing.add(self._next_jobs)
            self._next_jobs = []
            self.listener.added(work)
            self._queue(ready)

    def _use_store(self) -> bool:
        """Write what is due and start what fits. Return whether any jobs have yet to start.

        While the store is down, running jobs continue and no others start.
        """
        if self._down_until is None or monotonic() > self._down_until:
            try:
                retrying = self._down_until is not None
                if retrying or monotonic() > self._next_write:
                    self._write()
                if not self.halted:
                    self._look_elsewhere()
                    self._queue(self._sharing.released())
                    self._queue_next_round()
                    self._admit()
                if retrying:
                    self.listener.note("the store is back")
                self._down_until = None
            except StoreDownError as error:
                if self._down_until is None:
                    self.listener.note(f"{error.problem}; waiting for it, and keeping all results")
                self._down_until = monotonic() + LOOK_SECONDS
        held = self._elsewhere or self._next_jobs or self._sharing.has_waiting
        more_may_come = held or (self._next_round and self._has_new_results)
        return not self.halted and bool(any(self._waiting.values()) or more_may_come)

    def _admit(self) -> None:
        """Start jobs in strict order within a pool, or small jobs would starve a large one."""
        for queue in self._waiting.values():
            while queue and self.executor.has_room(queue[0]):
                job_id = queue[0].job.id
                attempt = None if self._is_rerun else self.store.claim(job_id)
                assignment = queue.popleft()
                if attempt is None and not self._is_rerun:
                    self._leave_to_other_driver(assignment)
                else:
                    self._running[job_id] = _Attempt(assignment, attempt)
                    self.executor.start(assignment)

    def _leave_to_other_driver(self, assignment: Assignment) -> None:
        if not self._elsewhere:
            self.listener.note("another driver has some jobs; they are taken over if it has died")
        self._elsewhere[assignment.job.id] = assignment

    def _look_elsewhere(self) -> None:
        if not self._elsewhere or monotonic() < self._next_look:
            return
        for job_id, status in self.store.look(self._elsewhere).items():
            assignment = self._elsewhere.pop(job_id)
            if status in OPEN:
                self._waiting[assignment.demand.pool].appendleft(assignment)
            else:
                label = f"{self.labels[job_id]}, by another driver"
                self.listener.finished(job_id, label, Finished(status))
                self._sharing.ended(assignment)
                self._has_new_results = True
        self._next_look = monotonic() + LOOK_SECONDS

    def _handle(self, job_id: str, news: Event | Lost) -> None:
        attempt = self._running[job_id]
        if isinstance(news, Notice):
            self.listener.note(f"{self.labels[job_id]}: {news.text}")
            return
        update = self._unwritten.setdefault(job_id, JobUpdate(job_id, attempt.number))
        if isinstance(news, Started):
            attempt.started, update.progress = monotonic(), 0.0
            self._write_soon()
        if attempt.started is not None and not isinstance(news, Lost):
            update.seconds = monotonic() - attempt.started
        if isinstance(news, Progress):
            update.progress = news.fraction
            self.listener.progress(job_id, news.fraction)
            if news.fraction == 1 or (news.fraction > 0 and not attempt.advanced):
                attempt.advanced = True
                self._write_soon()
        elif isinstance(news, Lost | Finished):
            del self._running[job_id]
            self._write_soon()
            outcome = self._outcome(attempt.assignment, news)
            if isinstance(outcome, Assignment):
                self._waiting[outcome.demand.pool].appendleft(outcome)
                return
            self._ended[job_id] = attempt.assignment, outcome
            update.events.append(outcome)
            if outcome.status == "done":
                update.progress = 1.0
        else:
            update.events.append(news)

    def _write_soon(self) -> None:
        """Write before the next poll, in which a job in this process may block for a long time."""
        self._next_write = 0.0

    def _outcome(self, assignment: Assignment, news: Lost | Finished) -> Assignment | Finished:
        """Return the assignment to try next, or else the outcome to store."""
        job, label = assignment.job, self.labels[assignment.job.id]
        short = news.out_of_memory if isinstance(news, Lost) else news.status == "out_of_memory"
        if short and not isinstance(job, TimingJob):
            smaller = after_out_of_memory(job, assignment.placement, assignment.resources)
            if smaller:
                self.listener.note(f"{label}: out of memory; trying {smaller[1]}")
                return replace(assignment, placement=smaller[0])
        if isinstance(news, Lost):
            self._losses[job.id] += 1
            if (losses := self._losses[job.id]) >= assignment.resources.attempts:
                error = f"its worker was lost in {losses} of {losses} attempts: {news.reason}"
                return Finished("out_of_memory" if short else "failed", error=error)
            self.listener.note(f"{label}: its worker was lost ({news.reason}); trying again")
            return assignment
        news = replace(news, error=storable(news.error))
        if news.status == "cancelled":
            self.halted = self.halted or f"{label}: {news.error}"
        return news

    def _write(self) -> None:
        updates = list(self._unwritten.values())
        refused = self.store.record(updates) if updates else []
        self._unwritten, self._next_write = {}, monotonic() + WRITE_SECONDS
        for job_id in (update.job_id for update in refused):
            if job_id in self._running:
                self.executor.stop(job_id)
                self._leave_to_other_driver(self._running.pop(job_id).assignment)
            elif job_id in self._ended:
                self._leave_to_other_driver(self._ended.pop(job_id)[0])
        while self._ended:
            job_id, (assignment, outcome) = self._ended.popitem()
            self.ran += outcome.status != "cancelled"
            self._has_new_results = True
            self.listener.finished(job_id, self.labels[job_id], outcome)
            self._sharing.ended(assignment)
            if self._afresh:  # the other details are large
                scores = outcome.details.run_scores if outcome.details else ()
                self.fresh[job_id] = replace(outcome, details=Details(run_scores=scores))
            if outcome.status in RESULTS:
                self._drop_checkpoints(assignment)

    def _drop_checkpoints(self, assignment: Assignment) -> None:
        job, storage = assignment.job, assignment.storage
        if storage and self._shared and not isinstance(job, TimingJob) and job.training:
            try:
                others = self._shared.needs_of_others().values()
                if not any(is_needed((job.id, "checkpoint"), needs) for needs in others):
                    storage.drop_checkpoints(job.id)
            except StorageError as error:
                self.listener.note(f"warning: a checkpoint was not removed: {error}")

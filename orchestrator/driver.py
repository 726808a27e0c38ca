"""Runs a plan's missing jobs and stores what they report."""

from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from orchestrator.executors import Assignment, Executor, Lost
from orchestrator.plan import Plan
from orchestrator.store.writer import Writer
from workers.spec.events import Event, Finished, Progress, Status
from workers.spec.jobs import Job, Placement

MAX_ATTEMPTS = 3  # for a job whose worker is lost
RESULTS: set[Status] = {"done", "diverged"}
FAILURES: set[Status] = {"failed", "out_of_memory"}


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def phase(self, name: str, work: Mapping[str, float]) -> None:
        """Jobs are about to run: their ids, each with its relative cost."""

    def progress(self, job_id: str, fraction: float) -> None: ...

    def finished(self, job_id: str, label: str, outcome: Finished) -> None: ...


def jobs_left(plan: Plan, statuses: Mapping[str, Status], retry_failed: bool = False) -> set[str]:
    settled = RESULTS if retry_failed else RESULTS | FAILURES
    return {job_id for job_id in plan.job_ids if statuses.get(job_id) not in settled}


class Driver:
    def __init__(self, plan: Plan, executor: Executor, store: Writer, listener: Listener) -> None:
        self.plan, self.executor, self.store, self.listener = plan, executor, store, listener
        self.labels = plan.labels()

    def run(self, wanted: Collection[str]) -> None:
        """Timing has a phase of its own, so that nothing of ours runs beside it."""
        self._train(wanted)
        self._time(wanted)

    def _train(self, wanted: Collection[str]) -> None:
        plan, device = self.plan, self.plan.hardware.device
        runs = {run.job.id: run for run in plan.runs}
        # Sized by the whole plan, so that a resumed suite uses as many threads as before.
        capacity = self.executor.capacity(len(runs), plan.suite.resources.cpus)
        left = [run for job_id, run in runs.items() if job_id in wanted]
        shared = device == "cpu" and min(capacity.jobs, len(left)) > 1
        usual = Placement(device=device, threads=capacity.threads, shared=shared)
        macs = {id(entry): entry.costs.forward_macs for entry in plan.entries}
        work = {r.job.id: macs[id(r.entry)] * r.job.recipe.steps * r.job.recipe.batch for r in left}
        assignments = [
            Assignment(
                run.job,
                usual.replace(
                    micro_batch=run.entry.setting.train.micro_batch,
                    compile=run.entry.setting.train.compile,
                ),
                run.entry.setting.source.arrays if run.entry.setting.source else None,
            )
            for run in sorted(left, key=lambda run: -work[run.job.id])  # no long job is left last
        ]
        self._drain("training", assignments, work, capacity.jobs)

    def _time(self, wanted: Collection[str]) -> None:
        rounds = {each.job.id: each for each in self.plan.rounds if each.job.id in wanted}
        hardware = self.plan.hardware
        placement = Placement(device=hardware.device, threads=hardware.threads)
        work = {key: sum(e.costs.parameters for e in each.entries) for key, each in rounds.items()}
        self._drain(
            "timing", [Assignment(each.job, placement) for each in rounds.values()], work, 1
        )

    def _drain(
        self, phase: str, assignments: Sequence[Assignment], work: Mapping[str, float], at_once: int
    ) -> None:
        if not assignments:
            return
        self.listener.phase(phase, work)
        waiting = deque(assignments)
        running: dict[str, Assignment] = {}
        attempts: Counter[str] = Counter()
        while waiting or running:
            while waiting and len(running) < at_once:
                assignment = waiting.popleft()
                running[assignment.job.id] = assignment
                attempts[assignment.job.id] += 1
                self.executor.start(assignment)
            events: list[tuple[Job, Event]] = []
            for job, news in self.executor.poll():
                if isinstance(news, Progress):
                    self.listener.progress(job.id, news.fraction)
                elif not isinstance(news, Lost):
                    events.append((job, news))
                elif attempts[job.id] < MAX_ATTEMPTS:
                    waiting.appendleft(running.pop(job.id))
                else:
                    error = (
                        f"its worker was lost {MAX_ATTEMPTS} times; the last time, {news.reason}"
                    )
                    events.append((job, Finished("failed", error=error)))
            if events:
                self.store.record(events)
            for job, event in events:
                if isinstance(event, Finished):
                    del running[job.id]
                    self.listener.finished(job.id, self.labels[job.id], event)

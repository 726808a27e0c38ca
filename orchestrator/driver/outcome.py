"""What a run of a suite did, and how the runs that it made again compare with the stored ones."""

from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.analysis.reproduction import compare_with_stored, new_result, stored_result
from orchestrator.driver.loop import Driver, Listener
from orchestrator.plan.jobs import Plan
from orchestrator.store.reader import Reader
from workers.spec.events import FAILURES, Finished


@dataclass(frozen=True)
class Outcome:
    """What one run of a suite did."""

    plan_id: int
    """The plan that it ran. Another command may have given the suite a later one since."""
    planned: int
    ran: int
    failures: dict[str, str]
    """The error of each job of the plan that failed, now or earlier, by the job's label."""
    halted: str | None
    """The reason why the driver stopped before the last job, if it did."""
    search_unfinished: bool
    """Whether a search still waits for results, which means that it halted or that jobs failed."""
    has_no_figures: bool
    """Whether none of its runs has figures or, if it has no runs, none of its timed cells."""

    @property
    def status(self) -> int:
        """The exit status of the command."""
        return int(bool(self.failures or self.halted or self.has_no_figures))


def compare_fresh(
    plan: Plan, fresh: Mapping[str, Finished], reader: Reader, listener: Listener
) -> None:
    """Compare the runs that were made again with their stored results."""
    if repeated := plan.suite.repeats:
        listener.note(compare_with_stored(fresh.get(repeated.run), repeated))
        return
    labels = plan.labels()
    for run in reader.runs(plan.suite.name) if fresh else ():
        result = new_result(fresh[run.run_id]) if run.run_id in fresh else None
        if result not in (None, stored_result(run)):
            listener.note(
                f"warning: {labels[run.run_id]}: its new weights give {result}, where the store "
                f"has {stored_result(run)}; another device, or other threads, can cause that"
            )


def read_outcome(plan: Plan, reader: Reader, driver: Driver | None) -> Outcome:
    """A run that fails when it is made again counts as a failure, though its result stays."""
    assert reader.plan_id is not None
    statuses, errors, name = reader.statuses(), reader.errors(), plan.suite.name
    for job_id, outcome in driver.fresh.items() if driver else ():
        if outcome.status in FAILURES or (outcome.status, statuses[job_id]) == ("diverged", "done"):
            statuses[job_id], errors[job_id] = "failed", outcome.error or outcome.status
    ended = {statuses[run_id] for run_id in plan.run_ids}
    ended = ended or {cell.status for cell in (*reader.cells(name), *reader.serving(name))}
    return Outcome(
        reader.plan_id,
        planned=len(plan.job_ids),
        ran=driver.ran if driver else 0,
        failures={
            label: errors[key] for key, label in plan.labels().items() if statuses[key] in FAILURES
        },
        halted=driver.halted if driver else None,
        search_unfinished=any(search.is_open for search in plan.searches.values()),
        has_no_figures=bool(ended) and "done" not in ended,
    )

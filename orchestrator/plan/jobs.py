"""A suite's jobs. Each has a content hash as its id, and labels that the suite gives it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import groupby

from orchestrator.analysis.display import format_bytes
from orchestrator.plan.hardware import HardwareProbe
from orchestrator.plan.repetition import only_repeated
from orchestrator.plan.runs import PlannedRun, Training, plan_released_runs, plan_training
from orchestrator.plan.search import Result, VariantSearch, add_seeds
from orchestrator.plan.timings import PlannedTiming, plan_timings
from orchestrator.resolution.entries import Entry, Resolution
from orchestrator.store.reader import round_names
from orchestrator.suite.settings import SeedSearch, Suite
from workers.errors import located
from workers.spec.events import FAILURES, RESULTS, Status
from workers.spec.jobs import RunJob


@dataclass(frozen=True)
class Plan:
    """The jobs that a suite asks for, given the results so far."""

    suite: Suite
    resolution: Resolution
    trainings: list[Training]
    scorings: list[PlannedRun]
    """The runs of released models that are not trained."""
    timings: list[PlannedTiming]
    results: Mapping[str, Result] = field(default_factory=dict)
    """The results so far, by job id. Only a suite that searches depends on them."""

    def given(self, results: Mapping[str, Result]) -> "Plan":
        return replace(self, results=results)

    @cached_property
    def is_search(self) -> bool:
        """Whether the suite's jobs depend on their results."""
        searches_lr = any(each.entry.setting.train.searches_lr for each in self.trainings)
        return searches_lr or isinstance(self.suite.seeds, SeedSearch)

    @cached_property
    def searches(self) -> dict[Training, VariantSearch]:
        searches = {each: each.search(self.suite, self.results) for each in self.trainings}
        for _, group in groupby(self.trainings, lambda each: each.entry.setting.place):
            same_setting = list(group)
            by_variant = {each.entry.variant: searches[each] for each in same_setting}
            add_seeds(by_variant, self.resolution.baseline, same_setting[0].metric)
        return searches

    @cached_property
    def expected_runs(self) -> list[PlannedRun]:
        """The runs, with those whose data an offline plan does not know yet."""
        runs = [
            run
            for training, search in self.searches.items()
            for lr, seed in search.trials
            for run in training.runs(lr, seed)
        ]
        order = {id(entry): place for place, entry in enumerate(self.entries)}
        return sorted([*runs, *self.scorings], key=lambda run: order[id(run.entry)])

    @cached_property
    def runs(self) -> list[PlannedRun]:
        known = [run for run in self.expected_runs if run.is_known]
        return only_repeated(known, self.suite.repeats)

    @property
    def entries(self) -> list[Entry]:
        return self.resolution.entries

    @cached_property
    def jobs(self) -> dict[str, RunJob]:
        """The job of each run, by its id."""
        return {run.job.id: run.job for run in self.runs}

    @property
    def run_ids(self) -> set[str]:
        return set(self.jobs)

    @property
    def timing_ids(self) -> set[str]:
        return {each.job.id for each in self.timings}

    @property
    def job_ids(self) -> set[str]:
        return self.run_ids | self.timing_ids

    def labels(self) -> dict[str, str]:
        """Return a description of each job, by its id."""
        keys = {
            t.job.id: (t.entries[0].setting.scale, t.entries[0].setting.shape.vocab)
            for t in self.timings
        }
        names, labels = round_names(keys.values()), {}
        for job in (each.job for each in self.timings):
            memory = f", in {format_bytes(job.memory)}" if job.memory else ""
            labels[job.id] = f"timing at {names[keys[job.id]]}{memory}"
        return labels | {run.job.id: run.label for run in self.runs}


def make_plan(suite: Suite, resolution: Resolution, probe_hardware: HardwareProbe) -> Plan:
    """Return a suite's plan before any result is known. `Plan.given` takes a search further."""
    probe_hardware = cache(probe_hardware)
    trainings, scorings = list[Training](), list[PlannedRun]()
    for entry in resolution.entries:
        if entry.setting.task is None:
            continue
        with located(f"{entry.setting.place}: resources"):
            hardware = probe_hardware(entry.setting.resources)
        if entry.is_trained:
            trainings.append(plan_training(entry, suite, hardware))
        else:
            scorings += plan_released_runs(entry, hardware)
    timings = list(plan_timings(resolution.entries, suite, probe_hardware))
    plan = Plan(suite, resolution, trainings, scorings, timings)
    _ = plan.runs  # a suite that no longer `repeats` its run is refused here
    return plan


def jobs_left(plan: Plan, statuses: Mapping[str, Status]) -> set[str]:
    return {job_id for job_id in plan.job_ids if statuses.get(job_id) not in RESULTS + FAILURES}

"""The rows and the remarks that `plan` prints."""

from collections import defaultdict

from orchestrator.plan.hardware import HardwareProbe
from orchestrator.plan.jobs import Plan, jobs_left
from orchestrator.plan.runs import Training
from orchestrator.plan.saving import cost_columns, read_results
from orchestrator.plan.search import VariantSearch
from orchestrator.plan.search_report import search_report
from orchestrator.plan.stored_trainings import is_reusable, stored_trainings
from orchestrator.pricing.measured_speeds import MeasuredSpeed, measured_speeds
from orchestrator.pricing.prices import Pricer
from orchestrator.resolution.entries import Entry, Setting, TestSet
from orchestrator.store.connection import EmptyStoreError, open_for_reading
from orchestrator.store.reader import Reader
from qkvbench.output.prices import PRICE_COLUMNS, UNKNOWN, price_columns, price_remarks

COSTS = (
    "parameters",
    "macs",
    "cache_bytes_per_token",
    "cache_bytes",
    "cache_read_bytes",
    "state_bytes",
    "source_cache_bytes",
    "ffn",
)


def _record(
    variant: str, setting: Setting, test: TestSet | None = None, **values: object
) -> dict[str, object]:
    labels = {"variant": variant, "scale": setting.scale, "task": setting.task_label(test)}
    rest: tuple[str, ...] = (
        *COSTS,
        "steps",
        "jobs",
        "jobs_left",
        "layers",
        "skipped",
        "jobs_least",
        "jobs_most",
    )
    rest += PRICE_COLUMNS
    return labels | {column: 0 if column.startswith("jobs") else None for column in rest} | values


def _costs(entry: Entry, test: TestSet | None) -> dict[str, object]:
    shape, source = entry.model.shape, entry.setting.source
    figures = cost_columns(entry.model, test.context if test else shape.context) | {
        "ffn": shape.ffn
    }
    if source and source.unknown == "sizes":
        figures |= {"parameters": UNKNOWN, "macs": UNKNOWN}
    return {column: figures[column] for column in COSTS}


def _with_stored_results(plan: Plan, db: str) -> tuple[Plan, set[str], set[str]]:
    """Return the plan as far as the store's results take it, and its jobs that are left.

    The third value is the ids of the weights that those jobs will find stored.
    """
    try:
        with open_for_reading(db).connect() as connection:
            plan = plan.given(read_results(connection, plan))
            left = jobs_left(plan, Reader(db).statuses())
            wanted = {
                (run.job.weights_id, run.hardware.device): run.job.training
                for run in plan.runs
                if run.job.training and run.job.id in left
            }
            stored = stored_trainings(connection, wanted)
        return plan, left, {key[0] for key, each in stored.items() if is_reusable(each)}
    except EmptyStoreError:
        return plan, plan.job_ids, set()


def _stored_speeds(db: str) -> list[MeasuredSpeed]:
    try:
        with open_for_reading(db).connect() as connection:
            return [*measured_speeds(connection, "cpu"), *measured_speeds(connection, "cuda")]
    except EmptyStoreError:
        return []


def _work(training: Training, search: VariantSearch, left: set[str]) -> dict[str, object]:
    train, trials = training.entry.setting.train, search.trials
    work: dict[str, object] = {"steps": train.steps, "jobs": len(trials)}
    work |= {"jobs_least": search.least_jobs, "jobs_most": search.most_jobs}
    if training.hardware:
        return work | {"jobs_left": sum(training.run(*each).job.id in left for each in trials)}
    return (
        work | {"jobs_left": UNKNOWN} | ({"steps": UNKNOWN} if train.tokens or train.epochs else {})
    )


def _scorings_left(plan: Plan, entry: Entry, test: TestSet, left: set[str]) -> object:
    ids = [run.job.id for run in plan.runs if run.entry is entry and run.test is test]
    return len(left.intersection(ids)) if ids else UNKNOWN


def _summary(plan: Plan, left: set[str], stored: set[str]) -> str:
    timings = plan.timing_ids
    first: dict[str, str] = {}  # of the runs that need the same weights, one trains them
    for job in sorted(plan.jobs.values(), key=lambda job: (job.id in left, job.kind != "train")):
        if job.training and not (job.id in left and job.weights_id in stored):
            first.setdefault(job.weights_id, job.id)
    runs = set(first.values())
    scorings = plan.run_ids - runs
    devices = {run.hardware.name for run in plan.runs} | {r.job.hardware.name for r in plan.timings}
    where = f" on {' and '.join(sorted(devices))}" if devices else ""
    scoring = f"{len(scorings & left)} of {len(scorings)} scoring jobs, " * bool(scorings)
    summary = (
        f"Left to run{where}: {len(runs & left)} of {len(runs)} training jobs, {scoring}"
        f"{len(timings & left)} of {len(timings)} timing jobs."
    )
    if any(
        e.setting.released and any(t.source.unknown for t in e.setting.tests) for e in plan.entries
    ):
        summary += " More may be left; that is known once `run` has fetched the model and its data."
    if unknown := sum(len(s.trials) for each, s in plan.searches.items() if not each.hardware):
        summary += (
            f" Another {unknown} may be left; that is known once `run` has prepared the data."
        )
    if any(search.is_open for search in plan.searches.values()):
        least, most = _bounds(plan)
        summary += f" The search will end with {least} to {most} training jobs in all."
    return summary


def _bounds(plan: Plan) -> tuple[int, int]:
    """Return the least and the most training jobs. Two names for one model share their jobs."""
    same_jobs = defaultdict(list)
    for training, search in plan.searches.items():
        unknown_data = None if training.hardware else training.entry.setting.task
        same_jobs[training.comparison, unknown_data, training.entry.model].append(search)
    least = sum(max(search.least_jobs for search in each) for each in same_jobs.values())
    return least, sum(max(search.most_jobs for search in each) for each in same_jobs.values())


def plan_records(
    plan: Plan, probe: HardwareProbe, db: str
) -> tuple[list[dict[str, object]], list[str]]:
    """Return a row for each variant, scale and task, and the remarks that follow the rows."""
    plan, left, stored = _with_stored_results(plan, db)
    searches = {id(each.entry): (each, search) for each, search in plan.searches.items()}
    pricer, records = Pricer(plan, probe, _stored_speeds(db)), []
    prices = {training: pricer.price(training) for training in plan.trainings}
    for entry in plan.entries:
        setting, trained = entry.setting, searches.get(id(entry))
        for test in (*[None] * (not (setting.released and setting.tests)), *setting.tests):
            work = (
                _work(*trained, left)
                if trained
                else dict.fromkeys(("jobs", "jobs_least", "jobs_most"), int(bool(test)))
            )
            if test:
                work = {**work, "jobs_left": _scorings_left(plan, entry, test, left)}
                work |= {"steps": 0} if test.name or not trained else {}
            if trained and not (test and test.name):
                work |= price_columns(prices[trained[0]], len(trained[1].trials))
            costs = _costs(entry, test)
            records.append(
                _record(entry.variant, setting, test, **costs, layers=entry.pattern) | work
            )
    records += [
        _record(each.variant, each.setting, skipped=each.reason) for each in plan.resolution.skipped
    ]
    warnings = (f"warning: {text}" for text in plan.resolution.warnings)
    priced = price_remarks(plan, pricer, prices, left)
    return records, [*warnings, *search_report(plan), *priced, _summary(plan, left, stored)]

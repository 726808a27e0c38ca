"""The rows and the remarks that `plan` prints."""

from collections import defaultdict
from collections.abc import Iterator

from orchestrator.driver.saving import cost_columns, read_results
from orchestrator.plan.jobs import Plan, jobs_left
from orchestrator.plan.runs import PlannedRun
from orchestrator.plan.search_report import search_report
from orchestrator.pricing.fit import memory_warnings
from orchestrator.pricing.measured_speeds import measured_speeds
from orchestrator.pricing.prices import Pricer, ThisMachine
from orchestrator.resolution.entries import Entry
from orchestrator.store.connection import EmptyStoreError, open_for_reading
from orchestrator.store.reader import Reader
from orchestrator.store.trainings import is_reusable, stored_trainings
from qkvbench.output.prices import PRICE_COLUMNS, UNKNOWN, Prices, price_columns, price_remarks

Record = dict[str, object]
COSTS = (
    "parameters",
    "macs",
    "cache_bytes_per_token",
    "cache_bytes",
    "cache_read_bytes",
    "state_bytes",
    "source_cache_bytes",
)
BLANK: Record = {
    **dict.fromkeys(("variant", "scale", "task", *COSTS, "ffn", "steps")),
    **{"jobs": 0, "jobs_left": 0, "layers": None, "skipped": None, "jobs_least": 0, "jobs_most": 0},
    **dict.fromkeys((*PRICE_COLUMNS, "matched")),
}


def _model_record(entry: Entry, task: str | None, context: int) -> Record:
    setting, costs = entry.setting, cost_columns(entry.model, context)
    if setting.source and setting.source.unknown == "sizes":
        costs |= {"parameters": UNKNOWN, "macs": UNKNOWN}
    labels = {"variant": entry.variant, "scale": setting.scale, "task": task}
    design = {"ffn": entry.model.shape.ffn, "layers": entry.pattern, "matched": entry.matched}
    return BLANK | labels | design | {column: costs[column] for column in COSTS}


def _records(plan: Plan, prices: Prices, left: set[str]) -> Iterator[Record]:
    """Yield a row for each entry and test set, and then for each variant that is skipped."""
    by_task = defaultdict[int, dict[str | None, list[PlannedRun]]](dict)
    for run in plan.expected_runs:
        by_task[id(run.entry)].setdefault(run.task, []).append(run)
    trainings = {id(each.entry): each for each in plan.trainings}
    for entry in plan.entries:
        if id(entry) not in by_task:
            yield _model_record(entry, None, entry.model.shape.context)
        for task, runs in by_task[id(entry)].items():
            record = _model_record(entry, task, runs[0].job.context)
            to_run = sum(run.job.id in left for run in runs) if runs[0].is_known else UNKNOWN
            record.update(steps=0, jobs=len(runs), jobs_left=to_run, jobs_least=1, jobs_most=1)
            if training := trainings.get(id(entry)):
                search, train = plan.searches[training], entry.setting.train
                record.update(jobs_least=search.least_jobs, jobs_most=search.most_jobs)
                if task == entry.setting.task:  # a named test only scores the same weights
                    record["steps"] = UNKNOWN if train.tokens or train.epochs else train.steps
                    record |= price_columns(prices[training], len(runs))
            yield record
    for each in plan.resolution.skipped:
        labels = {"variant": each.variant, "scale": each.setting.scale, "task": each.setting.task}
        yield BLANK | labels | {"skipped": each.reason}


def _summary(plan: Plan, left: set[str], stored: set[str]) -> str:
    """`stored` has the ids of the weights that the jobs which are left will find trained."""
    first: dict[str, str] = {}  # of the runs that need the same weights, one trains them
    for job in sorted(plan.jobs.values(), key=lambda job: (job.id in left, job.kind != "train")):
        if job.training and not (job.id in left and job.weights_id in stored):
            first.setdefault(job.weights_id, job.id)
    trainings = set(first.values())
    kinds = {"training": trainings, "scoring": plan.run_ids - trainings, "timing": plan.timing_ids}
    counts = ", ".join(
        f"{len(ids & left)} of {len(ids)} {kind} jobs"
        for kind, ids in kinds.items()
        if ids or kind != "scoring"
    )
    devices = {run.hardware.name for run in plan.runs} | {r.job.hardware.name for r in plan.timings}
    where = f" on {' and '.join(sorted(devices))}" if devices else ""
    summary = f"Left to run{where}: {counts}."
    if unknown := sum(not run.is_known for run in plan.expected_runs):
        summary += (
            f" Another {unknown} may be left; that is known once `run` has prepared the data."
        )
    if any(search.is_open for search in plan.searches.values()):
        _, least, most = zip(*plan.distinct_trainings, strict=True)
        summary += f" The search will end with {sum(least)} to {sum(most)} training jobs in all."
    return summary


def plan_records(plan: Plan, db: str) -> tuple[list[Record], list[str]]:
    """Return the rows of the plan as far as the store's results take it, and the remarks."""
    try:
        with open_for_reading(db).connect() as connection:
            plan = plan.given(read_results(connection, plan))
            left = jobs_left(plan, Reader(db).statuses())
            wanted = {
                (run.job.weights_id, run.hardware.device): run.job.training
                for run in plan.runs
                if run.job.training and run.job.id in left
            }
            trained = stored_trainings(connection, wanted)
            speeds = [*measured_speeds(connection, "cpu"), *measured_speeds(connection, "cuda")]
    except EmptyStoreError:
        left, trained, speeds = plan.job_ids, {}, []
    stored = {weights_id for (weights_id, _), each in trained.items() if is_reusable(each)}
    pricer = Pricer(plan, speeds)
    prices = {training: pricer.price(training) for training in plan.trainings}
    warnings = [*plan.resolution.warnings, *memory_warnings(plan, left, ThisMachine())]
    return list(_records(plan, prices, left)), [
        *(f"warning: {text}" for text in warnings),
        *(f"{text}." for text in plan.resolution.choices),
        *search_report(plan),
        *price_remarks(plan, pricer, prices, left),
        _summary(plan, left, stored),
    ]

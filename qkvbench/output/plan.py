"""The rows and the remarks that `plan` prints."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.driver.launch import planning_probe
from orchestrator.driver.saving import cost_columns, read_results
from orchestrator.plan.jobs import Plan, jobs_left, make_plan
from orchestrator.plan.runs import PlannedRun
from orchestrator.plan.search_report import search_report
from orchestrator.pricing.fit import memory_warnings
from orchestrator.pricing.measured_speeds import measured_speeds
from orchestrator.pricing.prices import Pricer, ThisMachine
from orchestrator.pricing.totals import Prices, distinct_trainings
from orchestrator.resolution.entries import Entry
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store.connection import EmptyStoreError, open_for_reading
from orchestrator.store.reader import Reader
from orchestrator.store.trainings import is_reusable, stored_trainings
from orchestrator.suite.loading import SuiteFile
from qkvbench.output.prices import PRICE_COLUMNS, UNKNOWN, price_columns, price_remarks, totals
from workers.errors import InputError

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


def _records(plan: Plan, prices: Prices, left: set[str], is_new: bool) -> Iterator[Record]:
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
            to_run: object = len(runs) if is_new else UNKNOWN
            if runs[0].is_known:
                to_run = sum(run.job.id in left for run in runs)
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


def _summary(plan: Plan, left: set[str], stored: set[str], is_new: bool) -> str:
    """`stored` has the ids of the weights that the jobs which are left will find trained."""
    unknown = {f"{run.task} {run.job.id}": run for run in plan.expected_runs if not run.is_known}
    runs, left = {run.job.id: run for run in plan.runs} | unknown, left | unknown.keys()
    first: dict[object, str] = {}  # of the runs that need the same weights, one trains them
    for key, run in sorted(runs.items(), key=lambda e: (e[0] in left, e[1].job.kind != "train")):
        if run.job.training and not (key in left and run.job.weights_id in stored):
            first.setdefault((run.job.weights_id, run.entry.setting.unprepared_task), key)
    trainings = set(first.values())
    kinds = {"training": trainings, "scoring": runs.keys() - trainings, "timing": plan.timing_ids}
    counts = ", ".join(
        f"{len(ids & left)} of {len(ids)} {kind} jobs"
        for kind, ids in kinds.items()
        if ids or kind != "scoring"
    )
    devices = {run.hardware.name for run in runs.values()}
    devices |= {each.job.hardware.name for each in plan.timings}
    where = f" on {' and '.join(sorted(devices))}" if devices else ""
    summary = f"Left to run{where}: {counts}."
    if unknown and not is_new:
        summary += f" The store may have {len(unknown)} of them, whose data is not prepared here."
    if any(search.is_open for search in plan.searches.values()):
        least, most = (sum(distinct_trainings(plan, end).values()) for end in (False, True))
        summary += f" The search will end with {least} to {most} training jobs in all."
    return summary


@dataclass(frozen=True)
class Quote:
    rows: list[Record]
    totals: list[Record]
    remarks: list[str]


def quote(
    file: SuiteFile, db: str, device: str | None, devices: int | None, rate: float | None
) -> Quote:
    """Plan and price a suite, as far as the store's results take it."""
    if devices is not None and not (isinstance(devices, int) and devices >= 1):
        raise InputError(f"devices: found {devices}; give a whole number from 1 up")
    if rate is not None and not 0 < rate < math.inf:
        raise InputError(f"rate: found {rate}; give the price of one device for an hour, above 0")
    probe = planning_probe(device)
    plan = make_plan(file.suite, resolve_entries(file, offline=True), probe)
    try:
        with open_for_reading(db).connect() as connection:
            plan = plan.given(read_results(connection, plan))
            statuses = Reader(db).statuses()
            left = jobs_left(plan, statuses)
            wanted = {
                (run.job.weights_id, run.hardware.device): run.job.training
                for run in plan.runs
                if run.job.training and run.job.id in left
            }
            trained = stored_trainings(connection, wanted)
            speeds = [*measured_speeds(connection, "cpu"), *measured_speeds(connection, "cuda")]
    except EmptyStoreError:
        left, statuses, trained, speeds = plan.job_ids, {}, {}, []
    stored = {weights_id for (weights_id, _), each in trained.items() if is_reusable(each)}
    known = (run.job for run in plan.expected_runs if run.is_known)
    done = {job.id for job in known if job.id not in left or job.weights_id in stored}
    pricer = Pricer(plan, speeds)
    prices = {training: pricer.price(training) for training in plan.trainings}
    found = totals(plan, pricer, prices, done | (plan.timing_ids - left), devices, rate)
    warnings = [*plan.resolution.warnings, *memory_warnings(plan, left, ThisMachine())]
    remarks = [
        *(f"warning: {text}" for text in warnings),
        *(f"{text}." for text in plan.resolution.choices),
        *search_report(plan),
        *price_remarks(plan, pricer, prices, found, bool(devices or rate)),
        _summary(plan, left, stored, not statuses),
    ]
    rows = list(_records(plan, prices, left, not statuses))
    return Quote(rows, [each.record() for each in found], remarks)

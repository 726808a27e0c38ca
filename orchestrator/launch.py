"""One run of a suite, from its file to the store: validate, plan, start Ray if needed, drive."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.util import find_spec

from orchestrator.driver import FAILURES, Driver, Listener, jobs_left
from orchestrator.entries import Resolution, resolve_entries
from orchestrator.executors import Executor
from orchestrator.executors.in_process import InProcessExecutor
from orchestrator.executors.ray_cluster import embedded_cluster, joined_cluster
from orchestrator.plan import Plan, make_plan
from orchestrator.store.connection import locate
from orchestrator.store.reader import Reader
from orchestrator.store.writer import open_for_writing
from orchestrator.suite import SuiteFile
from workers.errors import InputError, located
from workers.hardware import cpu_count, gpu_count, local_hardware


@dataclass(frozen=True)
class Outcome:
    planned: int
    ran: int
    failures: dict[str, str]
    """The error of each failed job of the plan, by the job's label; earlier runs' included."""


def local_plan(file: SuiteFile, entries: Resolution) -> Plan:
    """The plan for this machine's device."""
    resources = file.suite.resources
    with located(f"{file.path}: resources.device"):
        return make_plan(file.suite, entries, local_hardware(resources.device))


def _ray_executor(file: SuiteFile) -> Executor:
    from orchestrator.executors.ray_executor import RayExecutor

    return RayExecutor(file.suite.resources.device)


def run_suite(
    file: SuiteFile,
    db: str,
    listener: Listener,
    address: str | None = None,
    in_process: bool = False,
    retry_failed: bool = False,
    retime: bool = False,
) -> Outcome:
    if address and in_process:
        raise InputError("--address and --in-process exclude each other; drop one")
    if not in_process and not find_spec("ray"):
        raise InputError("Ray is not installed; run `pip install ray`, or pass --in-process")
    locate(db).revision()
    resources, entries = file.suite.resources, resolve_entries(file, announce=listener.note)
    with ExitStack() as stack:
        executor: Executor | None = None
        if address:  # the plan depends on the cluster's device
            stack.enter_context(joined_cluster(address))
            with located(file.path):
                executor = _ray_executor(file)
                executor.capacity(1, resources.cpus)
                plan = make_plan(file.suite, entries, executor.hardware())
        else:
            plan = local_plan(file, entries)
            if (resources.cpus or 1) > cpu_count():
                raise InputError(
                    f"{file.path}: resources.cpus: this machine has only {cpu_count()}"
                )

        store = stack.enter_context(open_for_writing(db))
        for warning in plan.resolution.warnings:
            listener.note(f"warning: {warning}")
        for each in plan.resolution.skipped:
            label = f"{each.variant}, {each.setting.task}, {each.setting.scale}"
            listener.note(f"{label}: skipped, since {each.reason}")
        store.save_plan(plan)
        left = jobs_left(plan, Reader(db).statuses(), retry_failed)
        left |= {each.job.id for each in plan.rounds if retime}
        if left:
            if in_process:
                executor = InProcessExecutor(resources.device)
            elif executor is None:
                stack.enter_context(embedded_cluster(cpu_count(), gpu_count()))
                executor = _ray_executor(file)
            Driver(plan, stack.enter_context(closing(executor)), store, listener).run(left)

    statuses, errors = Reader(db).statuses(), Reader(db).errors()
    failures = {
        label: errors[key] for key, label in plan.labels().items() if statuses[key] in FAILURES
    }
    return Outcome(len(plan.job_ids), len(left), failures)

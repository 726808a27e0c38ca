"""Runs a suite: validates it, plans it, starts Ray if that is needed, and drives its jobs."""

from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from orchestrator.driver.loop import Driver, Listener
from orchestrator.driver.missing_weights import runs_to_rebuild
from orchestrator.driver.options import Options
from orchestrator.driver.outcome import Outcome, compare_fresh, read_outcome
from orchestrator.driver.rounds import Rounds
from orchestrator.driver.storage_location import NONE, choose_storage, require_writable
from orchestrator.executors import Executor
from orchestrator.executors.in_process import InProcessExecutor
from orchestrator.executors.nodes import Demand, choose_device, require_room, this_machine
from orchestrator.executors.ray.cluster import RayConnection
from orchestrator.plan.hardware import HardwareProbe, choose_dtype
from orchestrator.plan.jobs import Plan, make_plan
from orchestrator.pricing.devices import known_gpu, named_gpu
from orchestrator.pricing.fit import memory_warnings
from orchestrator.resolution.entries import Resolution
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store.connection import locate
from orchestrator.store.reader import Reader
from orchestrator.store.writer import open_for_writing
from orchestrator.suite.loading import SuiteFile
from workers.devices.hardware import gpu_count, local_hardware
from workers.errors import InputError, located
from workers.released.loading import require_fit
from workers.spec.events import FAILURES, RESULTS
from workers.spec.jobs import Hardware
from workers.spec.model import ModelSpec
from workers.spec.resources import Resources
from workers.spec.settings import TrainSettings
from workers.storage import Storage, StorageError

if TYPE_CHECKING:
    from orchestrator.executors.ray.nodes import Cluster


def planning_probe(device: str | None = None) -> HardwareProbe:
    """Return a probe that refuses no request, since a cluster may meet it.

    It finds this machine's devices, or else the GPU that the suite names. `device`, which is "cpu"
    or a GPU's name, takes the place of both.
    """
    gpu = None if device is None or device.lower() == "cpu" else named_gpu(device)

    def probe_hardware(resources: Resources) -> Hardware:
        kind = "cpu" if device else choose_device([this_machine()], resources)
        if gpu:
            return gpu.hardware
        if kind == "cuda" and not gpu_count():
            named = known_gpu(resources.accelerator or "")
            return (
                named.hardware
                if named
                else Hardware(device=kind, name="a GPU", threads=1, torch="")
            )
        return local_hardware(kind)

    return probe_hardware


def local_plan(file: SuiteFile, entries: Resolution) -> Plan:
    return make_plan(file.suite, entries, planning_probe())


def _probe_this_machine(in_process: bool) -> HardwareProbe:
    def probe_hardware(resources: Resources) -> Hardware:
        machine = [this_machine()]
        device = choose_device(machine, resources)
        hardware = local_hardware(device)
        if in_process and resources.world > 1:
            raise InputError(f"{resources.world} ranks need Ray; drop --in-process")
        way_out = "ask for less, or use a cluster"
        require_room(machine, Demand.of(resources, device, 1), way_out)
        return hardware

    return probe_hardware


def _require_fit_here(model: ModelSpec, train: TrainSettings, resources: Resources) -> None:
    device = choose_device([this_machine()], resources)
    if device == "cpu" or gpu_count():  # a missing GPU is refused when the suite is planned
        require_fit(model, device, choose_dtype(train.precision, device), resources.world)


def _cluster(autoscales: bool = False) -> "Cluster":
    from orchestrator.executors.ray.nodes import Cluster

    return Cluster(autoscales)


def _executor(ray: RayConnection, options: Options, cluster: "Cluster | None") -> Executor:
    if options.in_process:
        return InProcessExecutor()
    ray.open(options.address)
    from orchestrator.executors.ray.executor import RayExecutor

    return RayExecutor(cluster or _cluster())


def require_possible(options: Options) -> None:
    if options.address and options.in_process:
        raise InputError("--address and --in-process exclude each other; drop one")
    if options.wait_for_nodes and not options.address:
        raise InputError("--wait-for-nodes needs a cluster; give its --address")
    if not options.in_process and not find_spec("ray"):
        raise InputError("Ray is not installed; run `pip install ray`, or pass --in-process")
    if options.rebuild_weights and (options.storage or "").lower() == NONE:
        raise InputError("--rebuild-weights needs a storage; drop `--storage none`")
    locate(options.db).revision()


def _check_storage_is_shared(
    storage: Storage, cluster: "Cluster", chosen: bool, listener: Listener
) -> None:
    if blind := cluster.nodes_without_access(storage):
        problem = f"{blind[0].host} does not see {storage}"
        way_out = "name a shared folder or a bucket"
        if chosen:
            raise InputError(f"--storage: {problem}; {way_out}")
        listener.note(
            f"warning: {problem}, so files stay on the node that wrote them, and a job that "
            f"moves starts over; with --storage, {way_out}"
        )


def _announce(plan: Plan, listener: Listener) -> None:
    for warning in plan.resolution.warnings:
        listener.note(f"warning: {warning}")
    for choice in plan.resolution.choices:
        listener.note(choice)
    for each in plan.resolution.skipped:
        label = f"{each.variant}, {each.setting.task}, {each.setting.scale}"
        listener.note(f"{label}: skipped, since {each.reason}")


def _lost_weights(
    plan: Plan, storage: Storage | None, options: Options, listener: Listener
) -> set[str]:
    try:
        lost = runs_to_rebuild(plan, storage, options)
    except StorageError as error:
        raise InputError(f"--storage {error}") from None
    if lost:
        listener.note(
            f"{storage} lacks the weights of {len(lost):,} of the finished runs, so they are made "
            "again; their results stay, and --no-rebuild-weights skips this"
        )
    return lost


def run_suite(
    file: SuiteFile, options: Options, listener: Listener, ray: RayConnection | None = None
) -> Outcome:
    """Run the jobs that the store lacks. A caller that runs several suites passes its `ray`."""
    require_possible(options)
    storage, repeats = choose_storage(options.storage, locate(options.db)), file.suite.repeats
    if storage and repeats:  # a checkpoint would spare it some of its training, or all
        storage = replace(storage, has_checkpoints=False)
    if storage and options.storage:
        require_writable(storage)
    # On a cluster, the node that gets a released model checks that it fits.
    fit_here = None if options.address else _require_fit_here
    entries = resolve_entries(file, False, listener.note, fit_here)
    with ExitStack() as stack:
        cluster, ray = None, ray or stack.enter_context(RayConnection())
        if options.address:  # the plan depends on the cluster's devices
            ray.open(options.address)
            cluster = _cluster(options.wait_for_nodes)
        with located(file.path):
            probe_hardware = (
                cluster.probe_hardware if cluster else _probe_this_machine(options.in_process)
            )
            plan = make_plan(file.suite, entries, probe_hardware)
        if storage and plan.runs and cluster:
            require_writable(storage)
            _check_storage_is_shared(storage, cluster, bool(options.storage), listener)
        store = stack.enter_context(open_for_writing(options.db))
        _announce(plan, listener)
        store.sweep()
        if options.retime:
            store.reopen(plan.timing_ids, RESULTS + FAILURES)
        rounds = stack.enter_context(closing(Rounds(plan, store, options, listener.note, storage)))
        plan, left = rounds.advance()
        lost = set() if repeats else _lost_weights(plan, storage, options, listener)
        driver = None
        if left or lost or repeats:
            executor = stack.enter_context(closing(_executor(ray, options, cluster)))
            for warning in memory_warnings(plan, left | lost, executor):
                listener.note(f"warning: {warning}")
            driver = Driver(plan, executor, store, listener, storage)
            driver.rerun(lost, storage)  # first, since the jobs that are left may load them
            driver.run(left, rounds.advance if plan.is_search else None)
            if repeats:  # the store had its result already, or another driver has made it
                driver.rerun(plan.run_ids - driver.fresh.keys(), None)
        with store.exclusively() as connection:
            store.require_suite(connection)
        reader = Reader(options.db, rounds.plan_id)
        if driver:
            compare_fresh(rounds.plan, driver.fresh, reader, listener)
        return read_outcome(rounds.plan, reader, driver)

"""The cluster that this process has joined: its nodes, their devices and their storage."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.executors.nodes import Demand, Node, choose_device, gpu_model, require_room
from workers.devices.hardware import cpu_count, probe
from workers.errors import InputError, headline
from workers.spec.base import DeviceKind
from workers.spec.jobs import Hardware
from workers.spec.resources import Resources
from workers.storage import Storage, StorageError

REFRESH_SECONDS = 2.0
ACCELERATOR = "accelerator_type:"
NODE_ID = "ray.io/node-id"
RESERVATION = "qkvbench-timing"  # a reservation is named THIS:NODE_ID:RANDOM
# This lets a task see a node's GPUs without asking, and so waiting, for one.
SEES_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


def _describe(device: DeviceKind, cpus: int) -> Hardware | str:
    try:
        return probe(device, min(cpus, cpu_count()))
    except InputError as error:
        return str(error)


def _sees(storage: Storage, name: str) -> bool:
    try:
        return storage.holds(name)
    except StorageError:
        return False


def on_node(node_id: str, function: Callable[..., Any], **options: Any) -> Any:
    """Return a task that runs on this node at once, without waiting for a free CPU."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    options |= {"num_cpus": 0, "scheduling_strategy": there}
    return ray.remote(**options)(function)


def request_node(options: dict[str, Any]) -> Any:
    """Start an empty task, for which an autoscaler adds a node if none can run it."""
    return ray.remote(**options)(lambda: None).remote()


class Cluster:
    def __init__(self, autoscales: bool = False) -> None:
        self.autoscales = autoscales
        self._nodes: list[Node] = []
        self._reserved: set[str] = set()
        self._next_refresh = 0.0
        self._devices: dict[tuple[str, DeviceKind], Hardware] = {}
        self._gpu_names: dict[str, str] = {}
        self._labels: dict[str | None, str] = {}  # They outlast the nodes that had them.

    def refresh(self) -> None:
        self._nodes = [
            Node(
                each["NodeID"],
                each["NodeManagerHostname"],
                cpus=int(each["Resources"].get("CPU", 0)),
                gpus=int(each["Resources"].get("GPU", 0)),
                accelerators=tuple(
                    key.removeprefix(ACCELERATOR)
                    for key in each["Resources"]
                    if key.startswith(ACCELERATOR)
                ),
                gpu_name=partial(self._gpu_name, each["NodeID"]),
            )
            for each in ray.nodes()
            if each["Alive"]
        ]
        self._reserved = {
            group["name"].split(":")[1]
            for group in ray.util.placement_group_table().values()
            if group["name"].startswith(RESERVATION) and group["state"] == "PENDING"
        }
        self._next_refresh = monotonic() + REFRESH_SECONDS

    @property
    def nodes(self) -> list[Node]:
        if monotonic() > self._next_refresh:
            self.refresh()
        return self._nodes

    def has_lost_any(self, node_ids: set[str]) -> bool:
        if node_ids - {node.id for node in self.nodes}:
            self.refresh()  # it may only have joined since the last look
        return bool(node_ids - {node.id for node in self.nodes})

    @property
    def open_nodes(self) -> list[Node]:
        """The nodes that may get new jobs, which excludes those that a timing job waits for."""
        return [node for node in self.nodes if node.id not in self._reserved]

    def options(self, demand: Demand) -> dict[str, Any]:
        """Return what to ask Ray for, which has one label for a 40 GB and an 80 GB A100."""
        kind, avoided = demand.accelerator, {*self._reserved}
        if kind:
            labels = {node: node.label_for(kind) for node in self.nodes}
            label = next(filter(None, labels.values()), self._labels.get(kind, kind))
            self._labels[kind] = label
            avoided |= {n.id for n, own in labels.items() if not own and label in n.accelerators}
        return {
            "num_cpus": demand.cpus,
            "num_gpus": demand.gpus,
            "accelerator_type": self._labels.get(kind),
            "label_selector": {NODE_ID: f"!in({','.join(avoided)})"} if avoided else None,
        }

    def probe_hardware(self, resources: Resources) -> Hardware:
        """Return the device of the largest node that could run one rank."""
        device = choose_device(self.nodes, resources)
        demand = Demand.of(resources, device, 1)
        if not self.autoscales:
            way_out = "ask for less, or pass --wait-for-nodes if an autoscaler will add some"
            require_room(self.nodes, demand, way_out)
        elif not self._suitable(demand):
            self._wait_for_node(demand, resources.timeout)
        self.options(demand)  # to learn the label while a node has it
        return self._hardware(self._suitable(demand)[0], device)

    def _wait_for_node(self, demand: Demand, seconds: float) -> None:
        """The autoscaler does not tell which labels it knows, so both likely ones are asked for."""
        kind, options = demand.accelerator, self.options(demand)
        labels = {kind, kind and gpu_model(kind)}
        requests = [request_node(options | {"accelerator_type": each}) for each in labels]
        for waiting in ray.wait(requests, timeout=seconds)[1]:
            ray.cancel(waiting)
        self.refresh()
        if not self._suitable(demand):
            declare = f" that declares the resource {ACCELERATOR}{kind}" if kind else ""
            way_out = f"give the autoscaler such a group{declare}, or raise resources.timeout"
            require_room(self.nodes, demand, f"none was added within {seconds:g} s; {way_out}")

    def node_with(self, hardware: Hardware, demand: Demand) -> Node | None:
        for node in self._suitable(demand):
            with suppress(InputError):
                if self._hardware(node, hardware.device).is_as_fast_as(hardware):
                    return node
        return None

    def _suitable(self, demand: Demand) -> list[Node]:
        """Return the nodes that could run one rank, the largest first.

        Node ids play no part in the order, so a restarted cluster plans the same timing jobs.
        """
        suitable = [node for node in self.nodes if node.holds(demand)]
        return sorted(suitable, key=lambda node: (-node.cpus, node.accelerators, node.host))

    def _gpu_name(self, node_id: str) -> str:
        """A node that cannot say has no name, and is not asked again."""
        if node_id not in self._gpu_names:
            self._gpu_names[node_id] = ""
            with suppress(InputError, StopIteration):
                node = next(node for node in self._nodes if node.id == node_id)
                self._gpu_names[node_id] = self._hardware(node, "cuda").name
        return self._gpu_names[node_id]

    def _hardware(self, node: Node, device: DeviceKind) -> Hardware:
        if (node.id, device) not in self._devices:
            on_gpu = {"runtime_env": SEES_GPUS, "max_calls": 1} if device == "cuda" else {}
            try:
                found = ray.get(on_node(node.id, _describe, **on_gpu).remote(device, node.cpus))
            except RayError as error:
                found = f"{node.host} cannot run qkvbench: {headline(str(error))}"
            if isinstance(found, str):
                raise InputError(found)
            self._devices[node.id, device] = found
        return self._devices[node.id, device]

    def nodes_without_access(self, storage: Storage) -> list[Node]:
        """Return the nodes that do not see what the driver writes to this storage."""
        here = ray.get_runtime_context().get_node_id()
        others = [node for node in self.nodes if node.cpus and node.id != here]
        with storage.marker_file() as name:
            answers = ray.get([on_node(node.id, _sees).remote(storage, name) for node in others])
        return [node for node, sees in zip(others, answers, strict=True) if not sees]

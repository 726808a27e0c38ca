"""The cluster that this process has joined: its nodes, their devices and their storage."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.executors.nodes import Demand, Node, choose_device, require_room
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


def ray_options(demand: Demand) -> dict[str, Any]:
    return {
        "num_cpus": demand.cpus,
        "num_gpus": demand.gpus,
        "accelerator_type": demand.accelerator,
    }


class Cluster:
    def __init__(self, autoscales: bool = False) -> None:
        self.autoscales = autoscales
        self._nodes: list[Node] = []
        self._reserved: set[str] = set()
        self._next_refresh = 0.0
        self._devices: dict[tuple[str, DeviceKind], Hardware] = {}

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

    def avoiding_reserved(self) -> dict[str, str] | None:
        return {NODE_ID: f"!in({','.join(self._reserved)})"} if self._reserved else None

    def probe_hardware(self, resources: Resources) -> Hardware:
        """Return the device of the largest node that could run one rank."""
        device = choose_device(self.nodes, resources)
        demand = Demand.of(resources, device, 1)
        if not self.autoscales:
            way_out = "ask for less, or pass --wait-for-nodes if an autoscaler will add some"
            require_room(self.nodes, demand, way_out)
        while not (suitable := self._suitable(demand)):
            ray.get(ray.remote(**ray_options(demand))(lambda: None).remote())
            self.refresh()
        return self._hardware(suitable[0], device)

    def node_with(self, hardware: Hardware, demand: Demand) -> Node | None:
        for node in self._suitable(demand):
            try:
                if self._hardware(node, hardware.device).is_as_fast_as(hardware):
                    return node
            except InputError:
                continue
        return None

    def _suitable(self, demand: Demand) -> list[Node]:
        """Return the nodes that could run one rank, the largest first.

        Node ids play no part in the order, so a restarted cluster plans the same timing jobs.
        """
        suitable = [node for node in self.nodes if node.holds(demand)]
        return sorted(suitable, key=lambda node: (-node.cpus, node.accelerators, node.host))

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

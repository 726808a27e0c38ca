"""Works out which jobs fit on which machines."""

import math
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from workers.devices.hardware import cpu_count, device_name, gpu_count
from workers.errors import InputError
from workers.spec.base import DeviceKind
from workers.spec.resources import Resources


def _count(number: float, noun: str) -> str:
    return f"{number:g} {noun}" if number == 1 else f"{number:g} {noun}s"


def _words(name: str) -> list[str]:
    return re.findall(r"[A-Z0-9]+", re.sub(r"(?<=\d)GB", "G", name.upper()))


def gpu_model(name: str) -> str:
    """Return the first word that has a digit. Of an "NVIDIA A100-SXM4-40GB", Ray says only that."""
    return next((word for word in _words(name) if not word.isalpha()), name)


@dataclass(frozen=True)
class Demand:
    """What a job needs. `cpus` and `gpus` are for one rank, a process that runs on one node."""

    cpus: int
    gpus: float
    accelerator: str | None
    ranks: int

    @classmethod
    def of(cls, resources: Resources, device: DeviceKind, threads: int) -> "Demand":
        gpus = resources.gpu_share if device == "cuda" else 0
        return cls(resources.cpus or threads, gpus, resources.accelerator, resources.world)

    @property
    def pool(self) -> tuple[bool, str | None]:
        """A key that is equal for jobs that compete for the same devices."""
        return bool(self.gpus), self.accelerator

    def __str__(self) -> str:
        kind = f"{self.accelerator} GPU" if self.accelerator else "GPU"
        each = _count(self.cpus, "CPU") + (f" and {_count(self.gpus, kind)}" if self.gpus else "")
        return f"{self.ranks} ranks of {each}" if self.ranks > 1 else each


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    cpus: int
    gpus: int
    accelerators: tuple[str, ...] = ()
    gpu_name: Callable[[], str] = field(default=str, compare=False)
    """Asks for the whole name of its GPUs, which takes some seconds at first."""

    def label_for(self, kind: str) -> str | None:
        """Return the one of its `accelerators` that stands for this kind of GPU, if any does."""
        if kind in self.accelerators:
            return kind
        asked = {*_words(kind)}
        for label in self.accelerators:
            if gpu_model(label) not in asked:
                continue
            if asked <= {*_words(label)} or asked <= {*_words(self.gpu_name())}:
                return label
        return None

    def holds(self, demand: Demand) -> int:
        """Return how many ranks fit on this node. A rank's share of a GPU cannot span two GPUs."""
        if demand.accelerator and not self.label_for(demand.accelerator):
            return 0
        on_gpus = self.gpus * math.floor(1 / demand.gpus + 1e-9) if demand.gpus else self.cpus
        if demand.gpus > 1:
            on_gpus = self.gpus // round(demand.gpus)
        return min(self.cpus // demand.cpus, on_gpus)

    def __str__(self) -> str:
        kinds = f" ({' '.join(self.accelerators)})" if self.accelerators else ""
        return f"{self.host}, with {_count(self.cpus, 'CPU')} and {_count(self.gpus, 'GPU')}{kinds}"


def this_machine() -> Node:
    names = (device_name("cuda"),) if gpu_count() else ()
    return Node("", platform.node(), cpu_count(), gpu_count(), names)


def count_slots(nodes: Sequence[Node], demand: Demand) -> int:
    return sum(node.holds(demand) for node in nodes) // demand.ranks


def share_threads(nodes: Sequence[Node], demand: Demand, jobs: int) -> int:
    """Return the threads for each job. More jobs at once come first, and a GPU job needs one."""
    sizes = [node.cpus for node in nodes if node.cpus]
    if demand.gpus or not sizes:
        return 1
    return max(1, min(*sizes, sum(sizes) // (jobs * demand.ranks)))


def shortage(nodes: Sequence[Node], demand: Demand) -> str:
    largest = max(nodes, key=lambda node: (node.gpus if demand.gpus else 0, node.cpus))
    return f"no room for {demand} on {_count(len(nodes), 'node')}; the largest is {largest}"


def choose_device(nodes: Sequence[Node], resources: Resources) -> DeviceKind:
    return "cuda" if resources.wants_gpu(any(node.gpus for node in nodes)) else "cpu"


def require_room(nodes: Sequence[Node], demand: Demand, way_out: str) -> None:
    if not count_slots(nodes, demand):
        raise InputError(f"{shortage(nodes, demand)}; {way_out}")

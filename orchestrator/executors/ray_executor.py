"""Jobs as streaming Ray tasks, on the cluster that this process has joined."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.executors import Assignment, Capacity, Lost
from workers.errors import InputError
from workers.hardware import cpu_count, probe
from workers.run import run_job
from workers.spec.base import DeviceKind
from workers.spec.events import Event, Finished
from workers.spec.jobs import Hardware, Job, TimingJob

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Node:
    id: str
    cpus: int
    gpus: int


def _survey(device: DeviceKind, cpus: int) -> Hardware | str:
    try:
        return probe(device, min(cpus, cpu_count()))
    except InputError as error:
        return str(error)


def _remote(function: Callable[..., Any], device: DeviceKind, **options: Any) -> Any:
    """Ray's own retries would splice two attempts into one stream, so there are none.

    A process keeps the GPU that it first used, so it must not serve a task that got another.
    """
    on_gpu = device == "cuda"
    return ray.remote(max_retries=0, num_gpus=int(on_gpu), max_calls=int(on_gpu), **options)(
        function
    )


class RayExecutor:
    def __init__(self, device: str, work: Callable[..., Iterator[Event]] = run_job) -> None:
        nodes = [
            Node(node["NodeID"], *(int(node["Resources"].get(key, 0)) for key in ("CPU", "GPU")))
            for node in ray.nodes()
            if node["Alive"]
        ]
        wants_gpu = device == "cuda" or (device == "auto" and any(node.gpus for node in nodes))
        self.device: DeviceKind = "cuda" if wants_gpu else "cpu"
        self._nodes = [node for node in nodes if node.cpus and (node.gpus or not wants_gpu)]
        if not self._nodes:
            raise InputError(
                f"resources.device: no node of the cluster offers {self.device}; add one"
            )
        self._timing_node = max(self._nodes, key=lambda node: (node.cpus, node.id))
        self._task = _remote(work, self.device)
        self._streams: dict[Any, Job] = {}

    def _on_timing_node(self) -> NodeAffinitySchedulingStrategy:
        return NodeAffinitySchedulingStrategy(self._timing_node.id, soft=False)

    def hardware(self) -> Hardware:
        survey = _remote(_survey, self.device, scheduling_strategy=self._on_timing_node())
        found: Hardware | str = ray.get(survey.remote(self.device, self._timing_node.cpus))
        if isinstance(found, str):
            raise InputError(found)
        return found

    def capacity(self, jobs: int, cpus: int | None) -> Capacity:
        """Unless asked otherwise, CPUs go to more jobs before they go to more threads."""
        on_gpu, sizes = self.device == "cuda", [node.cpus for node in self._nodes]
        threads = cpus or (1 if on_gpu else max(1, min(*sizes, sum(sizes) // max(1, jobs))))
        if threads > max(sizes):
            raise InputError(
                f"resources.cpus: no node has {threads} CPUs; the largest has {max(sizes)}"
            )
        slots = [min(n.cpus // threads, n.gpus if on_gpu else n.cpus) for n in self._nodes]
        return Capacity(sum(slots), threads)

    def start(self, assignment: Assignment) -> None:
        job = assignment.job
        options: dict[str, Any] = {"num_cpus": assignment.placement.threads}
        if isinstance(job, TimingJob):
            # Holding all of a node's CPUs keeps Ray from placing anything else on it.
            cpus = self._timing_node.cpus if self.device == "cpu" else 1
            options = {"num_cpus": cpus, "scheduling_strategy": self._on_timing_node()}
        self._streams[
            self._task.options(**options).remote(job, assignment.placement, assignment.arrays)
        ] = job

    def poll(self) -> list[tuple[Job, Event | Lost]]:
        news: list[tuple[Job, Event | Lost]] = []
        timeout = POLL_SECONDS
        while self._streams and (ready := ray.wait(list(self._streams), timeout=timeout)[0]):
            event = self._next(ready[0])
            news.append((self._streams[ready[0]], event))
            if isinstance(event, Finished | Lost):
                del self._streams[ready[0]]
                break  # so that a result is stored at once
            timeout = 0
        return news

    @staticmethod
    def _next(stream: Any) -> Event | Lost:
        try:
            event: Event = ray.get(next(stream))
        except StopIteration:
            return Lost("its stream ended without a result")
        except RayTaskError as error:
            return Finished("failed", error=str(error))
        except RayError as error:
            return Lost(f"{type(error).__name__}: {error}")
        return event

    def close(self) -> None:
        for stream in self._streams:
            ray.cancel(stream, force=True)
        self._streams.clear()

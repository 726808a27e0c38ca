"""Runs jobs as streaming Ray tasks, on the cluster that this process has joined."""

import secrets
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.executors import POLL_SECONDS, Assignment, Lost
from orchestrator.executors.nodes import Demand, count_slots, share_threads, shortage
from orchestrator.executors.ray.data import Delivery
from orchestrator.executors.ray.nodes import NODE_ID, RESERVATION, Cluster, request_node
from orchestrator.executors.ray.work import News, Placed, Work, on_one_worker, on_ranks
from workers.run import run_job
from workers.spec.events import Event, Finished, Started
from workers.spec.jobs import TimingJob

QUEUED_FOR_AUTOSCALER = 16  # so many jobs wait in Ray's queue, where an autoscaler sees them
RETURN_SECONDS = 5


@dataclass
class Attempt:
    assignment: Assignment
    stream: Any = None
    """The job's events, or None while a timing job has not found a node."""
    reservation: Any = None
    request: Any = None
    """What asks the autoscaler for a timing job's node."""
    node_ids: set[str] = field(default_factory=set)
    started: bool = False
    last_event_at: float = field(default_factory=time.monotonic)


@cache
def _task(function: Any, fresh_process: bool) -> Any:
    """Return a Ray task without retries, which would splice two attempts into one stream."""
    return ray.remote(max_retries=0, max_calls=int(fresh_process))(function)


class RayExecutor:
    def __init__(self, cluster: Cluster, work: Work = run_job) -> None:
        self._cluster, self._work = cluster, work
        self._attempts: dict[str, Attempt] = {}
        self._deliveries: dict[str, Delivery] = {}

    def threads(self, demand: Demand, jobs: int) -> int:
        return share_threads(self._cluster.nodes, demand, jobs)

    def slots(self, demand: Demand) -> int:
        return count_slots(self._cluster.nodes, demand)

    def has_room(self, assignment: Assignment) -> bool:
        """Count a job of which N fit on the cluster as 1/N of its pool. Ray places the jobs."""
        demand, nodes = assignment.demand, self._cluster.open_nodes
        running = [a for a in self._attempts.values() if a.assignment.demand.pool == demand.pool]
        if isinstance(assignment.job, TimingJob):
            return not running
        if self._cluster.autoscales:
            return sum(not each.started for each in running) < QUEUED_FOR_AUTOSCALER
        if not count_slots(nodes, demand):
            # One job is queued anyway, so that its timeout ends the run if no node returns.
            return not running and not self.slots(demand)
        demands = [demand, *(each.assignment.demand for each in running)]
        slots = {each: max(1, count_slots(nodes, each)) for each in set(demands)}
        return sum(1 / slots[each] for each in demands) <= 1 + 1e-9

    def start(self, assignment: Assignment) -> None:
        attempt = self._attempts[assignment.job.id] = Attempt(assignment)
        if isinstance(assignment.job, TimingJob):
            self._start_timing(attempt)
            return
        demand, needed = assignment.demand, assignment.inputs.prepared
        for arrays in needed:
            if arrays.key not in self._deliveries:
                self._deliveries[arrays.key] = Delivery.from_here(arrays)
        arguments = self._work, assignment, [self._deliveries[arrays.key] for arrays in needed]
        options = self._cluster.options(demand)
        if demand.ranks > 1:
            here = {NODE_ID: ray.get_runtime_context().get_node_id()}
            task = _task(on_ranks, True).options(num_cpus=0, label_selector=here)
            attempt.stream = task.remote(*arguments, options)
        else:  # a process keeps the GPU that it first used, so it must not serve another job
            task = _task(on_one_worker, bool(demand.gpus))
            attempt.stream = task.options(**options).remote(*arguments)

    def _start_timing(self, attempt: Attempt) -> None:
        """Reserve a whole GPU, or all of a node's CPUs. Other drivers send that node no jobs."""
        assignment, job = attempt.assignment, attempt.assignment.job
        assert isinstance(job, TimingJob)
        demand = assignment.demand
        node = self._cluster.node_with(job.hardware, demand)
        if node is None:
            if self._cluster.autoscales and not attempt.request:
                attempt.request = request_node(self._cluster.options(demand))
            return
        held = {"CPU": 1, "GPU": 1} if demand.gpus else {"CPU": node.cpus}
        attempt.node_ids.add(node.id)
        attempt.reservation = ray.util.placement_group(
            [held],
            name=f"{RESERVATION}:{node.id}:{secrets.token_hex(4)}",
            bundle_label_selector=[{NODE_ID: node.id}],
        )
        task = _task(on_one_worker, bool(demand.gpus)).options(
            num_cpus=held["CPU"],
            num_gpus=held.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(attempt.reservation),
        )
        attempt.stream = task.remote(self._work, assignment, [])

    def poll(self) -> list[tuple[str, Event | Lost]]:
        news = self._read_streams()
        now = time.monotonic()
        for job_id, attempt in list(self._attempts.items()):
            if reason := self._check(attempt, now):
                self.stop(job_id)
                news.append((job_id, reason))
        return news

    def _read_streams(self) -> list[tuple[str, Event | Lost]]:
        """Read the waiting events, but for a limited time, so that the driver can store them."""
        news: list[tuple[str, Event | Lost]] = []
        streams = {a.stream: key for key, a in self._attempts.items() if a.stream is not None}
        if not streams:
            time.sleep(POLL_SECONDS)
        deadline, timeout = time.monotonic() + 2 * POLL_SECONDS, POLL_SECONDS
        while streams and (ready := ray.wait(list(streams), timeout=timeout)[0]):
            for stream in ray.wait(list(streams), num_returns=len(streams), timeout=0)[0] or ready:
                attempt, event = self._attempts[streams[stream]], _next(stream)
                if isinstance(event, Placed):
                    attempt.node_ids.add(event.node_id)
                    continue
                news.append((streams[stream], event))
                attempt.last_event_at = time.monotonic()
                attempt.started |= isinstance(event, Started)
                if isinstance(event, Finished) and attempt.reservation:
                    # Freeing the reservation kills the worker, so let its task return first.
                    ray.wait([attempt.stream.completed()], timeout=RETURN_SECONDS)
                if isinstance(event, Finished | Lost):
                    self._forget(streams.pop(stream))
            if time.monotonic() > deadline:
                break
            timeout = 0
        return news

    def _check(self, attempt: Attempt, now: float) -> Lost | Finished | None:
        """Return the reason to end an attempt, if there is one.

        A job may wait for a busy cluster without limit, but not for one that cannot hold it.
        """
        assignment, cluster = attempt.assignment, self._cluster
        overdue = now - attempt.last_event_at > assignment.resources.timeout
        # If a node's link is cut, Ray gives the node up but leaves its tasks waiting.
        if cluster.has_lost_any(attempt.node_ids):
            return Lost("its node has left the cluster")
        if attempt.started:
            return Lost.silent(assignment) if overdue else None
        if attempt.stream is None:
            self._start_timing(attempt)
        is_queued = attempt.stream is not None or (
            attempt.request and not ray.wait([attempt.request], timeout=0)[0]
        )
        if is_queued and (cluster.autoscales or self.slots(assignment.demand)):
            attempt.last_event_at = now
            return None
        if not overdue:
            return None
        if isinstance(assignment.job, TimingJob):
            return Finished("cancelled", error=f"no node has {assignment.job.hardware.name} now")
        return Finished("cancelled", error=shortage(cluster.nodes, assignment.demand))

    def _forget(self, job_id: str) -> None:
        attempt = self._attempts.pop(job_id)
        if attempt.reservation:
            ray.util.remove_placement_group(attempt.reservation)
        if attempt.request:
            ray.cancel(attempt.request)

    def stop(self, job_id: str) -> None:
        if (stream := self._attempts[job_id].stream) is not None:
            ray.cancel(stream, force=True, recursive=False)
        self._forget(job_id)

    def close(self) -> None:
        for job_id in list(self._attempts):
            self.stop(job_id)


def _next(stream: Any) -> News:
    try:
        event: News = ray.get(next(stream))
    except StopIteration:
        return Lost("its stream ended without a result")
    except RayTaskError as error:
        return Finished("failed", error=str(error))
    except RayError as error:
        return Lost(type(error).__name__, out_of_memory=isinstance(error, OutOfMemoryError))
    return event

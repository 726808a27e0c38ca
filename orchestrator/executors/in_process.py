"""Jobs in the driver's own process, one at a time. It needs no Ray."""

from collections.abc import Generator

from orchestrator.executors import Assignment, Capacity, Lost
from workers.hardware import cpu_count, local_hardware
from workers.run import run_job
from workers.spec.events import Event, Finished
from workers.spec.jobs import Hardware, Job


class InProcessExecutor:
    def __init__(self, device: str) -> None:
        self._device = device
        self._running: tuple[Job, Generator[Event, None, None]] | None = None

    def hardware(self) -> Hardware:
        return local_hardware(self._device)

    def capacity(self, jobs: int, cpus: int | None) -> Capacity:
        return Capacity(jobs=1, threads=cpus or cpu_count())

    def start(self, assignment: Assignment) -> None:
        job = assignment.job
        self._running = job, run_job(job, assignment.placement, assignment.arrays)

    def poll(self) -> list[tuple[Job, Event | Lost]]:
        assert self._running
        job, events = self._running
        event = next(events)
        if isinstance(event, Finished):
            self.close()
        return [(job, event)]

    def close(self) -> None:
        if self._running:
            self._running[1].close()
            self._running = None

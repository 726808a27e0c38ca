"""Where jobs run. An executor owns processes and transport; the driver owns all decisions."""

from dataclasses import dataclass
from typing import Protocol

from workers.data.arrays import Prepared
from workers.spec.events import Event
from workers.spec.jobs import Hardware, Job, Placement


@dataclass(frozen=True)
class Assignment:
    job: Job
    placement: Placement
    arrays: Prepared | None = None


@dataclass(frozen=True)
class Lost:
    """The job's process or node went away, which says nothing about the job."""

    reason: str


@dataclass(frozen=True)
class Capacity:
    jobs: int
    """How many training jobs can run at once."""
    threads: int
    """For each of them."""


class Executor(Protocol):
    def hardware(self) -> Hardware:
        """The device that timing jobs get."""

    def capacity(self, jobs: int, cpus: int | None) -> Capacity:
        """For a plan with this many training jobs, each of which may ask for a number of CPUs."""

    def start(self, assignment: Assignment) -> None: ...

    def poll(self) -> list[tuple[Job, Event | Lost]]:
        """Wait briefly for news. A job is over after its `Finished` or `Lost`."""

    def close(self) -> None:
        """Stop what still runs."""

"""Decides the threads, the micro-batch and the other placement of a plan's runs."""

from dataclasses import dataclass
from typing import Self

from orchestrator.executors import Capacity
from orchestrator.executors.nodes import Demand
from orchestrator.plan.jobs import Plan
from orchestrator.pricing.memory import fitted
from orchestrator.resolution.entries import Setting
from workers.spec.jobs import Hardware, Placement, TrainJob


@dataclass(frozen=True)
class Placer:
    """Places the runs of one plan, for `run` and for the estimates of `plan`."""

    capacity: Capacity
    trainings: int
    """The number of models that the plan trains from scratch."""
    is_search: bool

    @classmethod
    def of(cls, plan: Plan, capacity: Capacity) -> Self:
        trained = {run.job.weights_id for run in plan.expected_runs if not run.job.released}
        return cls(capacity, len(trained), plan.is_search)

    def _demand(self, setting: Setting, hardware: Hardware) -> Demand:
        # Threads change a result's last bits, and those can change what a search runs next. So a
        # search takes one. Other suites go by their whole plan, which is the same when they resume.
        # A released model takes all of a node's cores, so that only one copy is in its memory.
        resources, device = setting.resources, hardware.device
        jobs = 1 if setting.released else max(1, self.trainings)
        demand = Demand.of(resources, device, 1)
        if self.is_search and not setting.released:
            return demand
        return Demand.of(resources, device, self.capacity.threads(demand, jobs))

    def at_once(self, setting: Setting, hardware: Hardware) -> int:
        """Return how many of the setting's jobs run side by side."""
        slots = max(1, self.capacity.slots(self._demand(setting, hardware)))
        return slots if self.is_search else min(slots, max(1, self.trainings))

    def memory(self, setting: Setting, hardware: Hardware) -> float:
        """Return one rank's share of its device's memory."""
        demand = self._demand(setting, hardware)
        if demand.gpus:
            return hardware.memory * demand.gpus
        ranks = self.at_once(setting, hardware) * demand.ranks
        return hardware.memory / max(1, min(ranks, hardware.threads // demand.cpus))

    def place(
        self, setting: Setting, hardware: Hardware, training: TrainJob | None, jobs: int = 1
    ) -> Placement:
        """`jobs` is the number of jobs that are left to share the devices."""
        demand = self._demand(setting, hardware)
        asked = Placement(
            device=hardware.device,
            threads=demand.cpus,
            shared=demand.gpus < 1 and min(self.capacity.slots(demand), jobs) * demand.ranks > 1,
            micro_batch=setting.train.micro_batch,
            compile=setting.train.compile,
            ranks=demand.ranks,
            checkpoint_seconds=setting.resources.checkpoint_every,
        )
        if training is None:
            return asked
        return fitted(training, asked, setting.resources, self.memory(setting, hardware))

"""Prices a plan: its operations and hours, if it is placed as `run` would place it."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import median
from typing import cast

from orchestrator.executors.nodes import Demand, count_slots, share_threads, this_machine
from orchestrator.plan.jobs import Plan
from orchestrator.plan.runs import Training
from orchestrator.plan.timings import PlannedTiming
from orchestrator.pricing.devices import Speed, known_gpu
from orchestrator.pricing.duration import job_seconds, step_seconds, timing_seconds
from orchestrator.pricing.measured_speeds import MeasuredSpeed
from orchestrator.pricing.placement import Placer
from orchestrator.resolution.entries import Setting
from workers.spec.base import Dtype
from workers.spec.data import LanguageData
from workers.spec.jobs import Hardware, Placement, TrainJob
from workers.spec.settings import LanguageSettings

BYTES_A_TOKEN = 4
HELD_OUT_EXAMPLES = 2500  # about what the tasks other than language have


class ThisMachine:
    """Jobs share this machine's cores. Where they take GPUs, they are priced one after another."""

    def threads(self, demand: Demand, jobs: int) -> int:
        return share_threads([this_machine()], demand, jobs)

    def slots(self, demand: Demand) -> int:
        return 1 if demand.gpus else count_slots([this_machine()], demand)


@dataclass(frozen=True)
class Price:
    """What one training job costs."""

    job: TrainJob
    placement: Placement
    devices: Fraction
    """The GPUs that it takes, or its share of this machine's CPU."""
    hours: float | None = None
    """Its elapsed time, or None on a GPU of unknown speed."""
    is_measured: bool = False


class Pricer:
    def __init__(self, plan: Plan, measured: Sequence[MeasuredSpeed]) -> None:
        self._plan, self._measured = plan, measured
        self._placer = Placer.of(plan, ThisMachine())
        self.speeds: dict[tuple[Hardware, Dtype], Speed | None] = {}
        """The ceilings that the prices so far rest on."""

    def _speed(self, hardware: Hardware, dtype: Dtype) -> Speed | None:
        if (hardware, dtype) not in self.speeds:
            gpu, is_here = known_gpu(hardware.name), bool(hardware.torch)
            found = Speed.measured(hardware, dtype) if is_here and not gpu else None
            self.speeds[hardware, dtype] = gpu.speed(dtype) if gpu else found
        return self.speeds[hardware, dtype]

    def _scored_tokens(self, setting: Setting, job: TrainJob) -> float:
        assert setting.source
        if not isinstance(job.data, LanguageData):
            return HELD_OUT_EXAMPLES * job.data.example_tokens(job.context)
        if setting.released:
            return 0
        tests = 1 + len(job.data.long_contexts)
        if arrays := setting.source.arrays:
            return len(arrays["validation"]) + tests * len(arrays["test"])
        task = cast(LanguageSettings, self._plan.suite.task(str(setting.task)))
        return (1 + tests) * task.holdout.max_bytes / BYTES_A_TOKEN

    def _correction(self, job: TrainJob, hardware: Hardware, speed: Speed) -> float | None:
        """Return how much longer than estimated the stored runs of this shape took a step.

        Runs of the same model count first. Otherwise those of other variants do.
        """
        shape, gpu = job.model.shape.replace(ffn=1), known_gpu(hardware.name)
        alike = [
            each
            for each in self._measured
            if each.device_name == hardware.name or (gpu and known_gpu(each.device_name) == gpu)
            if (each.job.model.shape.replace(ffn=1), each.job.dtype) == (shape, job.dtype)
            if bool(each.job.start) == bool(job.start)
        ]
        alike = [each for each in alike if each.job.model == job.model] or alike
        ratios = [e.step_seconds / step_seconds(e.job, e.placement, speed) for e in alike]
        return median(ratios) if ratios else None

    def price(self, training: Training) -> Price | None:
        """Return the price of each of a training's jobs, or None if the data decides it."""
        setting, hardware, job = training.entry.setting, training.hardware, training.job()
        if not setting.has_known_size:
            return None
        placement = self._placer.place(setting, hardware, job, self._placer.trainings)
        devices = Fraction(placement.ranks)
        if hardware.device == "cpu":
            devices = Fraction(1, self._placer.at_once(setting, hardware))
        if not (speed := self._speed(hardware, job.dtype)):
            return Price(job, placement, devices)
        correction = self._correction(job, hardware, speed)
        seconds = job_seconds(job, placement, speed, self._scored_tokens(setting, job))
        return Price(job, placement, devices, seconds * (correction or 1) / 3600, bool(correction))

    def timing_hours(self, timing: PlannedTiming) -> float | None:
        speed = self._speed(timing.job.hardware, timing.job.dtype)
        return timing_seconds(timing.job, speed) / 3600 if speed else None

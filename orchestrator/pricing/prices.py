"""Prices a plan: its operations, hours and memory, if it is placed as `run` would place it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import cast

from orchestrator.executors.nodes import Demand, count_slots, share_threads, this_machine
from orchestrator.plan.hardware import HardwareProbe, choose_dtype
from orchestrator.plan.jobs import Plan
from orchestrator.plan.runs import Training
from orchestrator.plan.timings import PlannedTiming
from orchestrator.pricing.devices import Speed, known_gpu
from orchestrator.pricing.duration import job_seconds, step_seconds, timing_seconds, training_flops
from orchestrator.pricing.measured_speeds import MeasuredSpeed
from orchestrator.pricing.memory import USABLE, training_bytes
from orchestrator.pricing.placement import Placer
from orchestrator.resolution.resolver import budget_in_steps
from workers.spec.base import Dtype
from workers.spec.data import LanguageData, TaskData
from workers.spec.jobs import Hardware, Placement, TrainJob
from workers.spec.settings import LanguageSettings

BYTES_A_TOKEN = 4
HELD_OUT_EXAMPLES = 2500  # about what the tasks other than language have


class _ThisMachine:
    """Jobs share this machine's cores. Where they take GPUs, they are priced one after another."""

    def threads(self, demand: Demand, jobs: int) -> int:
        return share_threads([this_machine()], demand, jobs)

    def slots(self, demand: Demand) -> int:
        return 1 if demand.gpus else count_slots([this_machine()], demand)


@dataclass(frozen=True)
class Price:
    """What one training job costs."""

    job: TrainJob
    hardware: Hardware
    placement: Placement
    hours: float | None
    """The time of one GPU, or of this machine's CPU. It is None for a GPU of unknown speed."""
    is_measured: bool
    memory_bytes: int
    """The peak of one rank."""
    available_bytes: float

    @property
    def flops(self) -> float:
        return training_flops(self.job)

    @property
    def fits(self) -> bool:
        return not self.available_bytes or self.memory_bytes <= USABLE * self.available_bytes


class Pricer:
    def __init__(self, plan: Plan, probe: HardwareProbe, measured: Sequence[MeasuredSpeed]) -> None:
        self._plan, self._probe, self._measured = plan, probe, measured
        models = sum(
            len(s.trials) for t, s in plan.searches.items() if not t.entry.setting.released
        )
        self._placer = Placer(_ThisMachine(), models, plan.is_search)
        self.speeds: dict[tuple[Hardware, Dtype], Speed | None] = {}
        """The ceilings that the prices so far rest on."""

    def _speed(self, hardware: Hardware, dtype: Dtype) -> Speed | None:
        if (hardware, dtype) not in self.speeds:
            gpu, is_here = known_gpu(hardware.name), bool(hardware.torch)
            found = Speed.measured(hardware, dtype) if is_here and not gpu else None
            self.speeds[hardware, dtype] = gpu.speed(dtype) if gpu else found
        return self.speeds[hardware, dtype]

    def _job(self, training: Training, hardware: Hardware) -> TrainJob | None:
        """Return one of the jobs, or one like them if their data is not prepared yet."""
        setting = training.entry.setting
        source, train = setting.source, setting.train
        assert source
        if training.hardware:
            return training.run(*self._plan.searches[training].trials[0]).job.training
        is_text = isinstance(source.data, LanguageData)
        if train.epochs or setting.released or (source.unknown == "sizes" and not is_text):
            return None
        steps = budget_in_steps(train, source.data.example_tokens(setting.shape.context), None)
        dtype = choose_dtype(train.precision, hardware.device)
        return TrainJob(
            model=training.entry.model.replace(cache=None),
            data=cast(TaskData, source.data),
            recipe=train.replace(steps=steps, tokens=None).job_recipe(dtype),
            lr=1,
            seed=0,
        )

    def _scored_tokens(self, training: Training, job: TrainJob) -> float:
        setting = training.entry.setting
        assert setting.source
        if not isinstance(job.data, LanguageData):
            return HELD_OUT_EXAMPLES * job.data.example_tokens(job.context)
        if setting.released:
            return 0
        tests = 1 + len(job.data.long_contexts)
        if arrays := setting.source.arrays:
            return len(arrays["validation"]) + tests * len(arrays["test"])
        task = cast(LanguageSettings, (self._plan.suite.tasks or {})[str(setting.task)])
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
        setting = training.entry.setting
        hardware = self._probe(setting.resources)
        if not (job := self._job(training, hardware)):
            return None
        placement, hours, correction = (
            self._placer.place(setting, hardware, job, self._placer.trainings),
            None,
            None,
        )
        if speed := self._speed(hardware, job.dtype):
            correction = self._correction(job, hardware, speed)
            seconds = job_seconds(job, placement, speed, self._scored_tokens(training, job))
            hours = seconds * (correction or 1) / 3600
            if hardware.device == "cuda":
                hours *= placement.ranks
            else:
                hours /= self._placer.at_once(setting, hardware)
        needed, available = training_bytes(job, placement), self._placer.memory(setting, hardware)
        return Price(job, hardware, placement, hours, correction is not None, needed, available)

    def timing_hours(self, timing: PlannedTiming) -> float | None:
        speed = self._speed(timing.job.hardware, timing.job.dtype)
        return timing_seconds(timing.job, speed) / 3600 if speed else None

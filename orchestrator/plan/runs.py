"""The runs of one entry: the jobs that train, convert and score its model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from orchestrator.analysis.metrics import Metric, metrics_of
from orchestrator.plan.hardware import HardwareProbe, choose_dtype
from orchestrator.plan.search import Result, VariantSearch
from orchestrator.resolution.entries import Entry, TestSet
from orchestrator.suite.settings import Suite
from workers.data.inputs import Inputs
from workers.errors import located
from workers.spec.base import Dtype, digest
from workers.spec.data import LanguageData, TaskData, TestData
from workers.spec.jobs import (
    TRAIN_NUMERICS,
    ConvertedWeights,
    Hardware,
    ReleasedWeights,
    RunJob,
    ScoreJob,
    TrainJob,
)
from workers.spec.recipe import Recipe
from workers.spec.released_variants import weights_of


@dataclass(frozen=True)
class PlannedRun:
    entry: Entry
    job: RunJob
    comparison: str
    """Equal for runs that differ only in variant, seed, and learning rate within one sweep."""
    hardware: Hardware
    test: TestSet | None = None
    """What a `ScoreJob` is scored on."""

    @property
    def task(self) -> str | None:
        return self.entry.setting.task_label(self.test)

    @property
    def inputs(self) -> Inputs:
        source, released = self.entry.setting.source, self.entry.setting.released
        own = source.arrays if source and (self.job.training or self.job.conversion) else None
        return Inputs(
            training=own,
            test=self.test.source.arrays if self.test else own,
            released=released.files if released else None,
        )

    @property
    def label(self) -> str:
        setting, training = self.entry.setting, self.job.training
        label = f"{self.entry.variant}, {self.task}, {setting.scale}"
        if training is None:
            return label
        several = setting.train.searches_lr or setting.train.learning_rates(setting.shape.width)[1:]
        return f"{label}, seed {training.seed}{f', lr {training.lr:g}' * bool(several)}"


def _in_its_format(job: TrainJob, entry: Entry) -> RunJob:
    """Return the run of a trained variant. A cache format only scores the same weights again."""
    if entry.model.cache is None:
        return job
    return ScoreJob(
        model=entry.model,
        weights=job,
        data=cast(TestData, job.data),
        context=job.context,
        dtype=job.dtype,
    )


def _conversion(entry: Entry, dtype: Dtype) -> ConvertedWeights | None:
    released, source = entry.setting.released, entry.setting.source
    if not (entry.is_converted and released and released.weights and source):
        return None
    return ConvertedWeights(
        released=released.weights,
        model=weights_of(entry.model, released.config.model),
        corpus=cast(LanguageData, source.data).without_test(),
        calibration_tokens=entry.setting.calibration_tokens,
        dtype=dtype,
    )


def _released_comparison(entry: Entry, dtype: Dtype) -> str:
    """All variants of a released model are compared, whether they are recovered or not."""
    return digest(entry.setting.released and entry.setting.released.weights, dtype)


def _scoring(
    entry: Entry,
    weights: TrainJob | ReleasedWeights | ConvertedWeights,
    dtype: Dtype,
    comparison: object,
    hardware: Hardware,
) -> list[PlannedRun]:
    """Return a run for each of the setting's test sets that is known."""
    return [
        PlannedRun(
            entry,
            ScoreJob(
                model=entry.model,
                weights=weights,
                data=cast(TestData, test.source.data),
                context=test.context,
                dtype=dtype,
            ),
            digest(comparison, test.source.data, test.context),
            hardware,
            test,
        )
        for test in entry.setting.tests
        if not test.source.unknown
    ]


@dataclass(frozen=True, eq=False)
class Training:
    """All that an entry's runs have in common. They differ in learning rate and seed."""

    entry: Entry
    metric: Metric
    """The task's headline metric."""
    recipe: Recipe
    comparison: str
    hardware: Hardware | None
    """None while the task's data is unknown. Its jobs have no ids until then."""
    _runs: dict[tuple[float, int], list[PlannedRun]] = field(default_factory=dict)

    def run(self, lr: float, seed: int) -> PlannedRun:
        return self.runs(lr, seed)[0]

    def runs(self, lr: float, seed: int) -> list[PlannedRun]:
        """Return the run that trains one model, and then those that score it on named tests.

        They are kept, since a search asks for them in every round.
        """
        if (lr, seed) not in self._runs:
            entry, setting = self.entry, self.entry.setting
            assert setting.source
            assert self.hardware
            job = TrainJob(
                model=entry.model.replace(cache=None),
                data=cast(TaskData, setting.source.data),
                recipe=self.recipe,
                lr=lr,
                seed=seed,
                paired_ffn=None
                if entry.model.shape.ffn == setting.shape.ffn
                else setting.shape.ffn,
                start=_conversion(entry, self.recipe.dtype),
            )
            shared = self.comparison, self.hardware
            main = (
                [] if setting.released else [PlannedRun(entry, _in_its_format(job, entry), *shared)]
            )
            self._runs[lr, seed] = [*main, *_scoring(entry, job, job.dtype, *shared)]
        return self._runs[lr, seed]

    def search(self, suite: Suite, results: Mapping[str, Result]) -> VariantSearch:
        def result_of(lr: float, seed: int) -> Result | None:
            return results.get(self.run(lr, seed).job.id) if self.hardware else None

        if self.entry.setting.released:  # its intervals are over windows, so one seed is enough
            suite = suite.replace(seeds=(min(suite.first_seeds),))
        return VariantSearch(
            suite, self.entry.setting.train, self.entry.setting.shape.width, result_of
        )


def plan_training(entry: Entry, suite: Suite, probe_hardware: HardwareProbe) -> Training:
    setting = entry.setting
    assert setting.source
    with located(f"{setting.place}: resources"):
        unknown = setting.source.unknown or (setting.released and setting.tests[0].source.unknown)
        hardware = None if unknown else probe_hardware(setting.resources)
    train, data = setting.train, setting.source.data
    recipe = train.job_recipe(choose_dtype(train.precision, hardware.device if hardware else None))
    sweep = "auto" if train.searches_lr else sorted(train.learning_rates(setting.shape.width))
    comparison = digest(setting.shape, suite.match, data, recipe, sweep, TRAIN_NUMERICS)
    if setting.released:
        comparison = _released_comparison(entry, recipe.dtype)
    return Training(entry, metrics_of(data.kind)[0], recipe, comparison, hardware)


def plan_released_runs(entry: Entry, probe_hardware: HardwareProbe) -> list[PlannedRun]:
    setting = entry.setting
    if entry.is_trained or not (setting.released and setting.released.weights):
        return []
    if entry.is_converted and (not setting.source or setting.source.unknown):
        return []
    with located(f"{setting.place}: resources"):
        hardware = probe_hardware(setting.resources)
    dtype = choose_dtype(setting.train.precision, hardware.device)
    weights = _conversion(entry, dtype) or setting.released.weights
    return _scoring(entry, weights, dtype, _released_comparison(entry, dtype), hardware)

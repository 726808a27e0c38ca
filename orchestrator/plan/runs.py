"""The runs of one entry: the jobs that train, convert and score its model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

from orchestrator.analysis.metrics import Metric, metrics_of
from orchestrator.plan.hardware import choose_dtype
from orchestrator.plan.search import Result, VariantSearch
from orchestrator.resolution.entries import Entry, TestSet
from orchestrator.resolution.released_model import ReleasedModel
from orchestrator.resolution.scored_data import longest_context
from orchestrator.suite.settings import Suite
from workers.conversion.targets import weights_of
from workers.data.inputs import Inputs
from workers.data.source import Source
from workers.spec.base import Dtype, digest
from workers.spec.data import LanguageData, TaskData, TestData
from workers.spec.jobs import (
    CALIBRATION_TOKENS,
    TRAIN_NUMERICS,
    Calibration,
    ConvertedWeights,
    Hardware,
    ReleasedWeights,
    RunJob,
    ScoreJob,
    TrainJob,
)
from workers.spec.recipe import Recipe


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
    def _training_source(self) -> Source | None:
        reads_it = self.job.training or self.job.conversion or self.job.calibration
        return self.entry.setting.source if reads_it else None

    @property
    def inputs(self) -> Inputs:
        source, released = self._training_source, self.entry.setting.released
        own = source.arrays if source else None
        return Inputs(
            training=own,
            test=self.test.source.arrays if self.test else own,
            released=released.files if released else None,
        )

    @property
    def is_known(self) -> bool:
        """Whether its data has been read. Until then, its job has placeholders and no real id."""
        sources = self._training_source, self.test and self.test.source
        return not any(each.unknown for each in sources if each)

    @property
    def label(self) -> str:
        setting, training = self.entry.setting, self.job.training
        label = f"{self.entry.variant}, {self.task}, {setting.scale}"
        if training is None:
            return label
        several = setting.train.searches_lr or setting.train.learning_rates(setting.shape.width)[1:]
        return f"{label}, seed {training.seed}" + (f", lr {training.lr:g}" if several else "")


def _released_weights(released: ReleasedModel) -> ReleasedWeights:
    unfetched = ReleasedWeights(model=released.config.model, fingerprint="", location="", files="")
    return released.weights or unfetched


def _conversion(entry: Entry, dtype: Dtype) -> ConvertedWeights | None:
    released, source = entry.setting.released, entry.setting.source
    if not (entry.is_converted and released and source):
        return None
    return ConvertedWeights(
        released=_released_weights(released),
        model=weights_of(entry.model, released.config.model),
        corpus=cast(LanguageData, source.data).without_test(),
        calibration_tokens=entry.setting.calibration_tokens,
        dtype=dtype,
    )


def _score_job(
    entry: Entry,
    weights: TrainJob | ReleasedWeights | ConvertedWeights,
    data: TestData,
    context: int,
    dtype: Dtype,
) -> ScoreJob:
    model, source = entry.model, entry.setting.source
    job = ScoreJob(model=model, weights=weights, data=data, context=context, dtype=dtype)
    if not model.cache_layout().shared_bytes():
        return job
    assert source
    calibration = Calibration(
        data=cast(TaskData, source.data).without_test(),
        tokens=entry.setting.calibration_tokens or CALIBRATION_TOKENS,
        context=max(model.shape.context, longest_context(data, context)),
    )
    return job.replace(calibration=calibration)


def _tested(
    entry: Entry,
    weights: TrainJob | ReleasedWeights | ConvertedWeights,
    dtype: Dtype,
    comparison: str,
    hardware: Hardware,
) -> Iterator[PlannedRun]:
    """Yield a run for each of the setting's test sets."""
    for test in entry.setting.tests:
        data, context = cast(TestData, test.source.data), test.context
        job = _score_job(entry, weights, data, context, dtype)
        yield PlannedRun(entry, job, digest(comparison, data, context), hardware, test)


@dataclass(frozen=True, eq=False)
class Training:
    """All that an entry's runs have in common. They differ in learning rate and seed."""

    entry: Entry
    data: TaskData
    recipe: Recipe
    comparison: str
    hardware: Hardware
    _runs: dict[tuple[float, int], list[PlannedRun]] = field(default_factory=dict)

    @property
    def metric(self) -> Metric:
        """The task's headline metric."""
        return metrics_of(self.data.kind)[0]

    def job(self, lr: float = 1, seed: int = 0) -> TrainJob:
        """Return the job that trains the weights. Its cost depends on neither argument."""
        model, ffn = self.entry.model, self.entry.setting.shape.ffn
        return TrainJob(
            model=model.replace(cache=None),
            data=self.data,
            recipe=self.recipe,
            lr=lr,
            seed=seed,
            paired_ffn=None if model.shape.ffn == ffn else ffn,
            start=_conversion(self.entry, self.recipe.dtype),
        )

    def run(self, lr: float, seed: int) -> PlannedRun:
        return self.runs(lr, seed)[0]

    def runs(self, lr: float, seed: int) -> list[PlannedRun]:
        """Return the run that trains one model, and then those that score it on named tests.

        They are kept, since a search asks for them in every round.
        """
        if (lr, seed) not in self._runs:
            entry, job, shared = self.entry, self.job(lr, seed), (self.comparison, self.hardware)
            runs = [*_tested(entry, job, job.dtype, *shared)]
            if not entry.setting.released:
                runs.insert(0, PlannedRun(entry, self._in_its_format(job), *shared))
            self._runs[lr, seed] = runs
        return self._runs[lr, seed]

    def _in_its_format(self, job: TrainJob) -> RunJob:
        """Return the variant's own run. A cache format only scores the same weights again."""
        if self.entry.model.cache is None:
            return job
        return _score_job(self.entry, job, cast(TestData, job.data), job.context, job.dtype)

    def search(self, suite: Suite, results: Mapping[str, Result]) -> VariantSearch:
        def result_of(lr: float, seed: int) -> Result | None:
            return results.get(self.run(lr, seed).job.id)

        setting = self.entry.setting
        if setting.released:  # its intervals are over windows, so one seed is enough
            suite = suite.replace(seeds=(min(suite.first_seeds),))
        return VariantSearch(suite, setting.train, setting.shape.width, result_of)


def plan_training(entry: Entry, suite: Suite, hardware: Hardware) -> Training:
    setting, train = entry.setting, entry.setting.train
    assert setting.source
    data = cast(TaskData, setting.source.data)
    recipe = train.job_recipe(choose_dtype(train.precision, hardware.device))
    sweep = "auto" if train.searches_lr else sorted(train.learning_rates(setting.shape.width))
    comparison = digest(setting.shape, suite.match, data, recipe, sweep, TRAIN_NUMERICS)
    if setting.released:  # all of its variants are compared, whether they are recovered or not
        comparison = digest(setting.released.weights, recipe.dtype)
    return Training(entry, data, recipe, comparison, hardware)


def plan_released_runs(entry: Entry, hardware: Hardware) -> Iterator[PlannedRun]:
    """Yield the runs of a released model's variant that is not trained."""
    released = entry.setting.released
    assert released
    dtype = choose_dtype(entry.setting.train.precision, hardware.device)
    weights = _conversion(entry, dtype) or _released_weights(released)
    return _tested(entry, weights, dtype, digest(released.weights, dtype), hardware)

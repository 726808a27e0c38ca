"""The kinds of job, and their placement.

A job holds all that determines its result, and its id is a hash of that. A placement says where and
how the job runs.

A *run* is a job that scores one model on one test set. It names its weights by `weights_id`, and
trains or loads them only if no earlier run has stored them.
"""

import math
from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from workers.spec.base import Count, DeviceKind, Dtype, Spec, digest
from workers.spec.data import LanguageData, TaskData, TestData
from workers.spec.model import ModelSpec
from workers.spec.recipe import Positive, Recipe
from workers.spec.shape import Shape

# Raise one of these when a spec starts to give another result, so that stored jobs are run again.
TRAIN_NUMERICS = 1
SCORE_NUMERICS = 1
CONVERSION_METHOD = 1
BALANCE_METHOD = 1
FIT_METHOD = 1
TIMING_METHOD = 2
BALANCE_WINDOW = 512  # the most tokens that balancing or a fit takes forward and back at once
CALIBRATION_TOKENS = 16_384
NOT_BALANCED = "the model cannot be balanced"  # how the error of a refusal starts
NOT_FITTED = "the model cannot be fitted"
MICRO_BATCH_TOKENS = {"cpu": 8192, "cuda": 32768}
COMPILE_MACS = 1e16  # about a minute of an H100; below it, compiling costs more than it saves
RELEASED_DIVISOR = 8  # a released model is far larger than one that we would train on the device


def precision_corrections(dtype: Dtype) -> list[str]:
    """Name the versions of what changes a released model's logits in this precision alone."""
    return ["logits in float32"] if dtype == "bfloat16" else []


class Holdout(Spec):
    """How much of a corpus's end is held out for each split that has no file of its own."""

    fraction: Annotated[float, Field(gt=0, lt=0.5)] = 0.05
    max_bytes: Count = 1_000_000


class ReleasedWeights(Spec):
    """A released model. Its weights are identified by their content."""

    kind: Literal["released"] = "released"
    model: ModelSpec
    fingerprint: str
    location: str
    """The name on the hub or the folder that they came from, to fetch them again."""
    files: str
    """The key of their files in the cache of prepared data."""
    _labels: ClassVar[tuple[str, ...]] = ("location", "files")

    @property
    def weights_id(self) -> str:
        return digest(self)


class ConvertedWeights(Spec):
    """A released model whose attention is converted to that of `model`, or balanced."""

    kind: Literal["converted"] = "converted"
    released: ReleasedWeights
    model: ModelSpec
    corpus: LanguageData
    """The data whose training split calibrates the conversion."""
    calibration_tokens: int
    dtype: Dtype

    @property
    def calibration_id(self) -> str:
        """Equal for all conversions that can use the same statistics."""
        calibrated = self.released, self.corpus, self.calibration_tokens, self.dtype
        return digest(*calibrated, CONVERSION_METHOD, *precision_corrections(self.dtype))

    @property
    def weights_id(self) -> str:
        method = [BALANCE_METHOD] if self.model.balanced else []
        return digest(self.calibration_id, self.model, *method)


class TrainJob(Spec):
    """A run that trains a model, and scores it on the test split of the same data."""

    kind: Literal["train"] = "train"
    model: ModelSpec
    data: TaskData
    recipe: Recipe
    lr: Positive
    seed: int
    paired_ffn: int | None = None
    """The scale's FFN width, where `match` gave this model another. The units that both widths have
    start with the same weights."""
    start: ConvertedWeights | None = None
    """The converted model that is recovered, if the job does not train from scratch."""

    @cached_property
    def id(self) -> str:
        return digest(self, TRAIN_NUMERICS, *self._corrections())

    @cached_property
    def weights_id(self) -> str:
        """A hash of all that determines the trained weights, which the test split does not."""
        return self.replace(data=self.data.without_test()).id

    @property
    def training(self) -> Self:
        return self

    @property
    def conversion(self) -> ConvertedWeights | None:
        return self.start

    @property
    def released(self) -> ReleasedWeights | None:
        return self.start.released if self.start else None

    @property
    def calibration(self) -> None:
        return None

    @property
    def context(self) -> int:
        return self.model.shape.context

    @property
    def dtype(self) -> Dtype:
        return self.recipe.dtype

    def _corrections(self) -> list[str]:
        """Name the versions of what changes this job's result, but not that of every job."""
        if self.start:
            return [self.start.weights_id]
        has_indexer = any(mixer.kind == "dsa" for mixer in self.model.pattern)
        clipping = ["the indexer is clipped on its own"] if has_indexer and self.recipe.clip else []
        return clipping + self.data.corrections(self.context)

    @property
    def tokens(self) -> int:
        each = self.data.example_tokens(self.model.shape.context)
        return round(self.recipe.steps * self.recipe.batch * each)


class Calibration(Spec):
    """What a run's fitted formats are calibrated on."""

    data: TaskData
    """Only its training split is read."""
    tokens: int
    context: int
    """The fit covers the positions below this, since a rotated key depends on its position."""

    def window(self, shape: Shape) -> int:
        """Return how many tokens the fit takes forward and back at once."""
        is_cut = isinstance(self.data, LanguageData) and not shape.has_position_table
        return min(shape.context, BALANCE_WINDOW) if is_cut else shape.context


class ScoreJob(Spec):
    """A run that scores a released model, or a trained one on a further test or cache format."""

    kind: Literal["score"] = "score"
    model: ModelSpec
    weights: Annotated[TrainJob | ReleasedWeights | ConvertedWeights, Field(discriminator="kind")]
    data: TestData
    context: int
    dtype: Dtype
    calibration: Calibration | None = None

    @cached_property
    def id(self) -> str:
        scored = self.model, self.weights_id, self.data, self.context, self.dtype
        corrections = self.data.corrections(self.context)
        if self.released:
            corrections += precision_corrections(self.dtype)
        if self.calibration:
            corrections += [digest(self.calibration, FIT_METHOD)]
        return digest(self.kind, *scored, SCORE_NUMERICS, *corrections)

    @property
    def weights_id(self) -> str:
        return self.weights.weights_id

    @property
    def training(self) -> TrainJob | None:
        """The job that trains its weights, if they are trained."""
        return self.weights if isinstance(self.weights, TrainJob) else None

    @property
    def conversion(self) -> ConvertedWeights | None:
        """The conversion that gives its weights, or from which their training starts."""
        if isinstance(self.weights, TrainJob):
            return self.weights.start
        return self.weights if isinstance(self.weights, ConvertedWeights) else None

    @property
    def released(self) -> ReleasedWeights | None:
        """The released model that its weights come from, and that it is compared with."""
        if isinstance(self.weights, ReleasedWeights):
            return self.weights
        return self.conversion.released if self.conversion else None


class Hardware(Spec):
    """The facts about a machine that a speed depends on."""

    device: DeviceKind
    name: str
    threads: int
    torch: str
    memory: int = 0
    """The device's bytes of memory, or 0 if they are not known."""
    _labels: ClassVar[tuple[str, ...]] = ("memory",)

    def is_as_fast_as(self, other: Self) -> bool:
        return digest(self) == digest(other)


class TimingJob(Spec):
    """A round of timings, in which the models take turns at every context and batch size."""

    kind: Literal["timing"] = "timing"
    models: tuple[ModelSpec, ...]
    contexts: tuple[int, ...]
    batches: tuple[int, ...]
    hardware: Hardware
    dtype: Dtype
    turns: int
    prefill: bool
    plain_kernels: bool = False
    memory: int | None = None
    """The bytes for weights and caches. A batch is then cut to the sequences that fit in them."""
    within: float | None = None
    """Turns are added until every speed ratio is this narrow, in per cent, up to `max_turns`."""
    max_turns: int = 0
    _labels: ClassVar[tuple[str, ...]] = ("within", "max_turns")

    @cached_property
    def id(self) -> str:
        return digest(self, TIMING_METHOD)


RunJob = TrainJob | ScoreJob
Job = RunJob | TimingJob


class Placement(Spec):
    """How a job is run. It is recorded, but is no part of the job's id."""

    device: DeviceKind = "cpu"
    threads: int = 1
    shared: bool = False
    """Whether other jobs may be using the device, which makes training speed meaningless."""
    micro_batch: int | None = None
    compile: bool | None = None
    ranks: int = 1
    shard: bool = False
    """Whether each rank holds only its part of the weights, gradients and optimiser state."""
    recompute: bool = False
    """Whether activations are computed again in the backward pass, and not kept."""
    checkpoint_seconds: float = 300

    def compiles(self, job: TrainJob, forward_macs: int) -> bool:
        if self.compile is not None:
            return self.compile
        # Each length of a translation would be compiled anew, and a recovery is short.
        suits = self.device == "cuda" and job.data.kind != "translation" and not job.start
        return suits and 3 * forward_macs * job.recipe.steps * job.recipe.batch > COMPILE_MACS

    def micro_batch_of(self, job: RunJob) -> int:
        """Return the number of examples that one rank takes in one pass."""
        tokens = MICRO_BATCH_TOKENS[self.device] // (RELEASED_DIVISOR if job.released else 1)
        fitting = tokens // job.model.shape.context
        own = math.ceil(job.training.recipe.batch / self.ranks) if job.training else fitting
        return self.micro_batch or max(1, min(own, fitting))

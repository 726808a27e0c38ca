"""The events that a job reports. A job's last event is always its one `Finished`."""

from dataclasses import dataclass
from typing import Any, Literal

Status = Literal["pending", "running", "done", "diverged", "out_of_memory", "failed", "cancelled"]
RESULTS: tuple[Status, ...] = ("done", "diverged")
FAILURES: tuple[Status, ...] = ("failed", "out_of_memory")
Bound = Literal["memory", "compute", "overhead"]


@dataclass(frozen=True)
class Started:
    device: str
    device_name: str
    provenance: dict[str, Any]


@dataclass(frozen=True)
class Progress:
    fraction: float


@dataclass(frozen=True)
class Notice:
    """A message for the user who is watching the run. It is not stored."""

    text: str


@dataclass(frozen=True)
class CurvePoint:
    """A point of a training curve. The loss and the gradient norm are means since the last one."""

    step: int
    loss: float
    gradient_norm: float
    lr: float
    validation_loss: float | None = None
    """The loss on a fixed sample of the validation split, at about ten of a curve's points."""


@dataclass(frozen=True)
class Ceilings:
    """The device's measured bandwidth and matrix rate, with the job's threads and dtype."""

    bytes_per_second: float
    flops_per_second: float


@dataclass(frozen=True)
class Timing:
    kernel: str
    tokens_per_second: float
    spread: float
    step_seconds_p50: float
    step_seconds_p95: float
    prefill_tokens_per_second: float | None
    first_token_seconds: float | None
    cache_bytes: int
    weight_bytes: int
    peak_bytes: int
    read_bytes: int
    roofline_fraction: float
    bound: Bound
    samples: dict[str, list[list[float]]]
    """The seconds that every timed "step" and "prefill" took, with one list for each turn."""


@dataclass(frozen=True)
class TimedCell:
    model_id: str
    context: int
    batch: int
    status: Status
    timing: Timing | None = None
    error: str | None = None


@dataclass(frozen=True)
class Breakdown:
    """A test metric over the `count` items whose position, distance or size is `low` to `high`."""

    name: str
    low: int
    high: int
    value: float
    count: int
    standard_error: float | None = None
    windows: int | None = None
    """The number of windows over which the standard error is taken."""


@dataclass(frozen=True)
class Similarity:
    """One measure of a layer's Q, K and V, before and after training. None means undefined."""

    layer: str
    measure: str
    trained: float | None
    untrained: float | None


@dataclass(frozen=True)
class AttentionMap:
    layer: str
    heads: int
    queries: int
    keys: int
    weights: bytes
    """The attention weights [heads, queries, keys], as little-endian float16."""


@dataclass(frozen=True)
class Score:
    """One metric of a run, with its value on each item if intervals are taken over the items.

    An item is a window of the test text, a question, or a prompt that several questions share.
    """

    position: int
    metric: str
    value: float
    higher_is_better: bool
    standard_error: float | None = None
    items: list[float] | None = None
    item_sizes: list[int] | None = None
    """The weights of the items in their mean, if they differ. An item of size 0 has no value."""


@dataclass(frozen=True)
class Details:
    """Each field holds the rows of the table of the same name."""

    breakdowns: tuple[Breakdown, ...] = ()
    similarities: tuple[Similarity, ...] = ()
    attention_maps: tuple[AttentionMap, ...] = ()
    run_scores: tuple[Score, ...] = ()


@dataclass(frozen=True)
class TrainResult:
    """The figures of a model's training. All runs that score its weights share them."""

    validation_loss: float | None = None
    train_tokens_per_second: float | None = None
    train_utilisation: float | None = None
    device_shared: bool | None = None
    steps_to_99: int | None = None
    weights: str | None = None
    """Where the weights are stored, if they are."""


@dataclass(frozen=True)
class RunResult(TrainResult):
    """A run's figures. Those that its test does not measure, or that are a `Score`, are None."""

    loss: float | None = None
    perplexity: float | None = None
    bits_per_byte: float | None = None
    accuracy: float | None = None
    scored_tokens: int | None = None
    sequence_accuracy: float | None = None
    bleu: float | None = None
    chance: float | None = None
    matrices: str | None = None
    """Where the matrices of its fitted formats are stored, if they are."""


@dataclass(frozen=True)
class StoredTraining:
    """What the store knows of a finished training or conversion."""

    result: TrainResult = TrainResult()
    curve: tuple[CurvePoint, ...] = ()
    divergence: str | None = None
    """The error, if it diverged. It would do so again, so it is not repeated."""


@dataclass(frozen=True)
class Finished:
    """A job's outcome. `cancelled` means that the machine failed, so no other job should start."""

    status: Status
    result: RunResult | None = None
    error: str | None = None
    details: Details | None = None


Event = Started | Progress | Notice | CurvePoint | Ceilings | TimedCell | Finished

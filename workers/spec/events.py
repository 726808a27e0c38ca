"""What a job reports. Every stream ends with exactly one `Finished`."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["pending", "running", "done", "diverged", "out_of_memory", "failed", "cancelled"]
Bound = Literal["memory", "compute", "overhead"]


@dataclass(frozen=True)
class Started:
    device: str
    device_name: str
    provenance: dict[str, object]


@dataclass(frozen=True)
class Progress:
    fraction: float


@dataclass(frozen=True)
class CurvePoint:
    """The means since the previous point."""

    step: int
    loss: float
    gradient_norm: float
    lr: float


@dataclass(frozen=True)
class Ceilings:
    """The most that the device was seen to do, with the job's threads and dtype."""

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
    """Seconds of every timed "step" and "prefill", turn by turn."""


@dataclass(frozen=True)
class TimedCell:
    model_id: str
    context: int
    batch: int
    status: Status
    timing: Timing | None = None
    error: str | None = None


@dataclass(frozen=True)
class TrainResult:
    validation_loss: float
    loss: float
    perplexity: float
    bits_per_byte: float
    accuracy: float
    scored_tokens: int
    train_tokens_per_second: float | None
    train_utilisation: float | None
    device_shared: bool


@dataclass(frozen=True)
class Finished:
    status: Status
    result: TrainResult | None = None
    error: str | None = None


Event = Started | Progress | CurvePoint | Ceilings | TimedCell | Finished

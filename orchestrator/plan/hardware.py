"""The hardware that a job would get, and the precision that it computes in there."""

from collections.abc import Callable
from typing import Literal

from workers.spec.base import DeviceKind, Dtype
from workers.spec.jobs import Hardware
from workers.spec.resources import Resources

HardwareProbe = Callable[[Resources], Hardware]
"""Returns the device that a request for resources would get, or refuses the request."""


def choose_dtype(precision: Literal["auto"] | Dtype, device: DeviceKind) -> Dtype:
    if precision != "auto":
        return precision
    return "bfloat16" if device == "cuda" else "float32"

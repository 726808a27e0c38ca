"""The factors that balance a model. They are stored in place of its new weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

Factors = Mapping[str, Tensor]
"""A parameter whose `short_name` is NAME becomes NAME × NAME.scale + NAME.shift."""


def folded(tensor: Tensor, name: str | None, factors: Factors, dtype: torch.dtype) -> Tensor:
    """Return a parameter as the balanced checkpoint holds it."""
    if (scale := factors.get(f"{name}.scale")) is None:
        return tensor
    shift = factors.get(f"{name}.shift", torch.zeros(()))
    return (tensor * scale.to(tensor.device) + shift.to(tensor.device)).to(dtype).to(tensor.dtype)

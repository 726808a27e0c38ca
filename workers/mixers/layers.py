"""Layers that the models and their mixers share."""

import torch
from torch import Tensor, nn

from workers.kernels import fused, rope
from workers.spec.shape import RMS_EPSILON


class Projections(nn.Linear):
    """Several named linear maps of one input, computed as one matrix product."""

    def __init__(self, width: int, parts: dict[str, int], bias: bool = False) -> None:
        super().__init__(width, sum(parts.values()), bias=bias)
        self.parts = parts
        self.matrix_rows = list(parts.values())
        """The rows of each matrix that Muon updates on its own. A part may hold several."""

    def split(self, x: Tensor) -> dict[str, Tensor]:
        return self.named(self(x), dim=-1)

    def named(self, joined: Tensor, dim: int = 0) -> dict[str, Tensor]:
        """Return a view of each part of an output, of the weight or of the bias."""
        views = joined.split_with_sizes(list(self.parts.values()), dim)
        return dict(zip(self.parts, views, strict=True))


class RMSNorm(nn.Module):
    """RMS normalisation. With `zero_centred`, the gain is 1 + weight and the weight starts at 0."""

    def __init__(
        self, width: int, zero_centred: bool = False, epsilon: float = RMS_EPSILON
    ) -> None:
        super().__init__()
        self.zero_centred, self.epsilon = zero_centred, epsilon
        self.weight = nn.Parameter(torch.zeros(width) if zero_centred else torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        gain = 1 + self.weight if self.zero_centred else self.weight
        return fused.rms_norm(x, gain, self.epsilon)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[...] -> [..., width]: sines and cosines in turn, at the frequencies 10000^(-2k/width)."""
    angles = positions[..., None] * rope.frequencies(width, positions.device)
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2)[..., :width]


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """[batch, time, heads * dim] -> [batch, heads, time, dim]"""
    return x.reshape(*x.shape[:2], -1, head_dim).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """[batch, heads, time, dim] -> [batch, time, heads * dim]"""
    return x.transpose(1, 2).flatten(2)

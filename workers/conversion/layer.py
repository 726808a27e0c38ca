"""One layer's attention as float64 matrices, and what the conversions of it have in common.

Each conversion keeps the part of z, the keys and values, that matters most to the model's
predictions, and folds the way back into the neighbouring matrices.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from workers.mixers.attention import Attention
from workers.spec.attention import AttentionSpec

DAMPING = 1e-2  # of the Fisher matrix's mean diagonal, so that no direction counts for nothing


@dataclass(frozen=True)
class Statistics:
    """One layer's means over the calibration text, where z is the keys before RoPE and the values.

    Some tokens, such as the first, have far larger gradients g than others. So each z is weighted
    by |g|², and only the direction of its g counts.
    """

    mean: Tensor
    """The weighted mean of z."""
    moment: Tensor
    """The weighted mean of z·zᵀ."""
    fisher: Tensor
    """The mean of g·gᵀ / |g|²."""

    def mapped(self, forward: Tensor, back: Tensor) -> "Statistics":
        """Return the statistics of forward·z, from which `back` rebuilds z."""
        return Statistics(
            forward @ self.mean, forward @ self.moment @ forward.T, back.T @ self.fisher @ back
        )


def damped(matrix: Tensor, share: float) -> Tensor:
    level = matrix.diagonal(dim1=-2, dim2=-1).real.mean(-1).clamp(min=1e-30)[..., None, None]
    return matrix + share * level * torch.eye(matrix.shape[-1])


def best_subspace(moment: Tensor, fisher: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return A [rank, n] and B [n, rank] for which B·A·z errs least, as `fisher` weighs it.

    The matrices may be complex, and may have leading dimensions.
    """
    weights, axes = torch.linalg.eigh(damped(fisher, DAMPING))
    weights = weights / weights.mean(-1, keepdim=True)
    root, inverse_root = (
        (axes * weights[..., None, :] ** power) @ axes.mH for power in (0.5, -0.5)
    )
    kept = torch.linalg.eigh(root @ moment @ root).eigenvectors[..., -rank:]
    return kept.mH @ root, inverse_root @ kept


@dataclass(frozen=True)
class Layer:
    """One layer's matrices. The last column of `query` and of `kv` is the bias."""

    query: Tensor
    """[heads, dim, width + 1]"""
    kv: Tensor
    """[2 * kv_heads * dim, width + 1], which gives z"""
    out: Tensor
    """[heads, width, dim]"""
    statistics: Statistics
    key_gain: Tensor | None
    """The gain of the keys' norm, if there is one."""
    rotary: bool
    added: Mapping[str, Tensor] = field(default_factory=dict)
    """The weights that a conversion has added, by their names in the mixer."""

    @classmethod
    def of(cls, mixer: Attention, statistics: Statistics) -> Self:
        weight, bias, dim = mixer.project.weight, mixer.project.bias, mixer.head_dim
        column = weight.new_zeros(len(weight)) if bias is None else bias
        joined = torch.cat((weight, column[:, None]), dim=1).double().cpu()
        query, kv = joined.tensor_split([mixer.project.parts["query"]])
        out = mixer.out.weight.double().cpu().unflatten(1, (-1, dim)).transpose(0, 1)
        normed = mixer.spec.qk_norm
        gain = 1 + mixer.get_parameter("norms.key.weight").double().cpu() if normed else None
        return cls(query.unflatten(0, (-1, dim)), kv, out, statistics, gain, bool(mixer.rope_width))

    @property
    def dim(self) -> int:
        return self.query.shape[1]

    @property
    def kv_heads(self) -> int:
        return len(self.kv) // 2 // self.dim

    def for_each_head(self, matrices: Tensor) -> Tensor:
        return matrices.repeat_interleave(len(self.query) // len(matrices), 0)

    def weights(self, mixer: Attention) -> dict[str, Tensor]:
        """Return the mixer's weights with this layer's in their place, in float32 on the CPU."""
        weights = {name: each.cpu() for name, each in mixer.state_dict().items()} | {**self.added}
        project = torch.cat((self.query.flatten(0, 1), self.kv))
        weights["project.weight"] = project[:, :-1]
        weights["out.weight"] = self.out.transpose(0, 1).flatten(1)
        if "project.bias" in weights:
            weights["project.bias"] = project[:, -1]
        return {
            name: each.to(torch.float32, copy=True).contiguous() for name, each in weights.items()
        }


@dataclass(frozen=True)
class Conversion:
    """One way to turn a released layer into a layer with a smaller cache."""

    keys: tuple[str, ...]
    """The settings of attention that it reaches."""
    convert: Callable[[Layer, AttentionSpec], Layer]
    """Returns the layer as it is, if the target does not ask for this conversion."""
    example: Mapping[str, object]
    """A variant that needs it. The shared tests run this."""

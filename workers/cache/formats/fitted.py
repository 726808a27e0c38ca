"""The formats `fit2` to `fit8`, whose basis is fitted to each head of a model.

Calibration (`workers.conversion.fitting`) gives a head's mean, axes along which its rows are
uncorrelated and of variance 1, and each axis's importance: what an error along it adds to the KL.
A row's bits go where they lower that most, and the axes that get equally many are mixed, so that
each number is nearly Gaussian. A row holds its codes, and then one 16-bit scale.

It stands for `mean + scale · levels @ back`. So a kernel can multiply the query by `back`, and
apply `back` and `mean` once to the weighted sum of the values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Self

from workers.cache.formats.base import (
    PLACEHOLDERS,
    CacheFormat,
    KeyOrder,
    Matrices,
    as_bytes,
    constant,
    finite_half,
    from_bytes,
)
from workers.cache.formats.bits import pack_bits, unpack_bits
from workers.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

PARTS = "mean", "axes", "importance"
MOST_BITS = 8
# The least squared error with which 0 to 8 bits round a standard Gaussian (Max, 1960).
ERRORS = 1.0, 0.3634, 0.1175, 0.03454, 0.009497, 0.002505, 6.4e-4, 1.6e-4, 4.1e-5
TRIED_SCALES = 0.8, 0.9, 1.0, 1.1, 1.25  # as multiples of a row's root mean square


class Transform(NamedTuple):
    """One slot's matrices [heads, width, width], and its vectors [heads, 1, width]."""

    forward: Tensor
    back: Tensor
    mean: Tensor
    importance: Tensor
    bits: Tensor


def allot_bits(importance: Tensor, mean_bits: int) -> Tensor:
    """Give out the bits one at a time, to the group of 8 axes whose error that lowers most."""
    import torch

    size = math.gcd(importance.shape[-1], 8)
    groups = importance.sqrt().unflatten(-1, (-1, size)).mean(-1).square()
    gains = groups[..., None] * -groups.new_tensor(ERRORS).diff()
    best = gains.flatten(-2).argsort(descending=True, stable=True) // MOST_BITS
    given = best[..., : mean_bits * groups.shape[-1]]
    bits = torch.zeros_like(groups, dtype=torch.int64).scatter_add_(-1, given, given * 0 + 1)
    return bits.repeat_interleave(size, -1)


def _transform(mean: Tensor, axes: Tensor, importance: Tensor, mean_bits: int) -> Transform:
    """Mix each run of axes that have equal bits with a cosine transform, which has any size.

    Stretching each axis by importance^¼ first makes the weighted error of the run least.
    """
    bits, root = allot_bits(importance, mean_bits)[:, None], importance.double().sqrt()[:, None]
    same = (bits == bits.mT).double()
    count, place = same.sum(1, keepdim=True), same.triu().sum(1, keepdim=True) - 0.5
    mixing = same * (2 / count).sqrt() * (math.pi / count * place * place.mT).cos()
    mean_root = root @ same / count
    back = (mixing * (mean_root / root).sqrt() @ axes.double()).float()
    forward = back.clone()
    for head, matrix in enumerate(back):  # On several threads, MKL fails on a batch of wide ones.
        forward[head] = matrix.double().inverse()
    return Transform(forward, back, mean[:, None], mean_root.square().float(), bits.int())


def spread_of(bits: Tensor) -> Tensor:
    """The best levels for a Gaussian are nearly the quantiles of a wider one, by this factor."""
    return 3**0.5 - 0.85 * 2 ** (-0.55 * bits)


@cache
def levels_on(device: torch.device) -> Tensor:
    """Return the level of each code of b bits, at index 2^b + code."""
    import torch

    with torch.inference_mode(False):
        index = torch.arange(2 << MOST_BITS, dtype=torch.float64, device=device).clamp(min=1)
        bits = (index + 0.5).log2().floor()
        levels: Tensor = torch.special.ndtri((index + 0.5) / 2**bits - 1) * spread_of(bits)
        return levels.float()


@dataclass(eq=False)
class Fitted(CacheFormat):
    kernels = ("numba",)

    bits: int
    slot: str = "key"
    transform: Transform | None = None
    is_placeholder: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"fit{self.bits}"

    def row_bytes(self, width: int) -> int:
        return math.ceil(width * self.bits / 8) + 2

    def shared_bytes(self, width: int) -> int:
        return 4 * width * (2 * width + 3)

    def for_slot(self, slot: str, order: KeyOrder) -> Self:
        return replace(self, slot=slot)

    def for_layer(self, layer: int, matrices: Matrices) -> Self:
        if f"{layer}.{self.slot}.mean" not in matrices:
            return replace(self, is_placeholder=matrices is PLACEHOLDERS)
        mean, axes, importance = (matrices[f"{layer}.{self.slot}.{part}"] for part in PARTS)
        return replace(self, transform=_transform(mean, axes, importance, self.bits))

    def for_rows(self, rows: Tensor, width: int) -> Transform:
        import torch

        if self.transform is None:
            if not self.is_placeholder:
                raise InputError(f"{self.name} needs the matrices of a run that calibrated it")
            ones = torch.ones(rows.shape[1], width)
            self.transform = _transform(0 * ones, ones.diag_embed(), ones, self.bits)
        if self.transform.mean.device != rows.device:
            self.transform = Transform(*(each.to(rows.device) for each in self.transform))
        return self.transform

    def encode(self, rows: Tensor) -> Tensor:
        """Round at a few scales, and keep the codes whose direction is nearest to the row's.

        The stored scale gives back the row's whole length along itself. Least squares would shrink
        every row, and that error does not average out over the tokens.
        """
        import torch

        forward, _, mean, importance, bits = self.for_rows(rows, width := rows.shape[-1])
        numbers, count = (rows - mean) @ forward * (bits > 0), 1 << bits
        size = numbers.norm(dim=-1, keepdim=True) / bits.count_nonzero(-1)[..., None].sqrt()
        tried = constant(TRIED_SCALES, rows.device).view(-1, 1, 1, 1, 1) * size * spread_of(bits)
        codes = (torch.special.ndtr(numbers / tried).nan_to_num() * count).int().minimum(count - 1)
        levels, weighted = levels_on(rows.device)[count + codes], numbers * importance
        matches = (levels * weighted).sum(-1, True)
        best = (matches.square() / (levels.square() * importance).sum(-1, True)).argmax(0, True)
        codes, match = (each.take_along_dim(best, 0)[0] for each in (codes, matches))
        scale = finite_half((numbers * weighted).sum(-1, True) / match.clamp(min=1e-30), least=0)
        return as_bytes(pack_bits(codes, bits, self.row_bytes(width) - 2), scale)

    def decode(self, packed: Tensor, width: int) -> Tensor:
        _, back, mean, _, bits = self.for_rows(packed, width)
        levels = levels_on(packed.device)[(1 << bits) + unpack_bits(packed, bits)]
        return mean.addcmul(levels @ back, from_bytes(packed[..., -2:], "float16"))


FORMATS = tuple(Fitted(bits) for bits in range(2, MOST_BITS + 1))

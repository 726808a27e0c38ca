"""Unsigned codes of 2 to 4 bits after a Hadamard rotation, in groups with a scale and an offset.

A row holds its codes, and then each group's scale and offset.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

from workers.cache.formats.base import (
    FLOAT16_MAX,
    FLOAT16_TINY,
    GROUP,
    CacheFormat,
    as_bytes,
    finite_half,
    from_bytes,
    grouped,
    hadamard_matrix,
)
from workers.cache.formats.bits import pack_bits, unpack_bits

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

LARGEST_ROTATION = 128
INT4_RANGE = 0.95


class SmallInts(CacheFormat):
    bits: ClassVar[int]
    covered: ClassVar[float]
    """The share of a group's range that its first codes span. Clipping lessens the other errors."""

    def row_bytes(self, width: int) -> int:
        return math.ceil(width * self.bits / 8) + 4 * math.ceil(width / GROUP)

    def basis(self, width: int) -> NDArray[np.float64]:
        """The rotation spreads a row's outliers over its numbers."""
        return hadamard_matrix(math.gcd(width, LARGEST_ROTATION))

    def encode(self, rows: Tensor) -> Tensor:
        import torch

        groups, width = grouped(rows), rows.shape[-1]
        scale, offset = self._scale_and_offset(groups)
        codes = ((groups - offset) / scale).round().clamp(0, 2**self.bits - 1).byte().flatten(-2)
        bits = torch.full((width,), self.bits, device=rows.device)
        packed = pack_bits(codes[..., :width], bits, math.ceil(width * self.bits / 8))
        return as_bytes(packed, torch.cat((scale, offset), dim=-1).flatten(-2))

    def decode(self, packed: Tensor, width: int) -> Tensor:
        import torch

        codes = unpack_bits(packed, torch.full((width,), self.bits, device=packed.device))
        scales = from_bytes(packed[..., math.ceil(width * self.bits / 8) :], "float16")
        groups = scales[..., 1::2, None].addcmul(grouped(codes), scales[..., 0::2, None])
        return groups.flatten(-2)[..., :width]

    def _scale_and_offset(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return those that fit a first choice of codes best, by least squares."""
        (low, high), top = groups.aminmax(dim=-1, keepdim=True), 2**self.bits - 1
        step = (self.covered * (high - low) / top).clamp(min=FLOAT16_TINY)
        codes = ((groups - (high + low) / 2) / step + top / 2).round().clamp(0, top)
        centred = codes - (mean_code := codes.mean(-1, keepdim=True))
        spread = centred.square().sum(-1, keepdim=True).clamp(min=1e-6)
        scale = finite_half((centred * groups).sum(-1, keepdim=True) / spread)
        return scale, finite_half(groups.mean(-1, keepdim=True) - scale * mean_code, -FLOAT16_MAX)


class Int4(SmallInts):
    name, bits, covered = "int4", 4, INT4_RANGE
    kernels = ("numba", "triton")


class Int3(SmallInts):
    name, bits, covered = "int3", 3, 0.9
    kernels = ("numba",)


class Int2(SmallInts):
    name, bits, covered = "int2", 2, 0.75
    kernels = ("numba",)

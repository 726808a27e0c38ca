"""Unsigned 4-bit codes after a Hadamard rotation, with a scale and an offset for each group.

A row holds two codes in each byte, the first in its low half, and then each scale and offset.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

LARGEST_ROTATION = 128
INT4_RANGE = 0.95  # Clipping a group's extremes a little makes its other errors smaller.


class Int4(CacheFormat):
    name = "int4"
    kernels = ("numba", "triton")

    def row_bytes(self, width: int) -> int:
        return math.ceil(width / 2) + 4 * math.ceil(width / GROUP)

    def basis(self, width: int) -> NDArray[np.float64]:
        """The rotation spreads a row's outliers over its numbers."""
        return hadamard_matrix(math.gcd(width, LARGEST_ROTATION))

    def encode(self, rows: Tensor) -> Tensor:
        import torch

        groups, width = grouped(rows), rows.shape[-1]
        scale, offset = _fitted(groups)
        codes = ((groups - offset) / scale).round().clamp(0, 15).byte().flatten(-2)
        pairs = torch.nn.functional.pad(codes[..., :width], (0, width % 2))
        scales = torch.cat((scale, offset), dim=-1).flatten(-2)
        return as_bytes(pairs[..., 0::2] | pairs[..., 1::2] << 4, scales)

    def decode(self, packed: Tensor, width: int) -> Tensor:
        import torch

        split = math.ceil(width / 2)
        pairs, scales = packed[..., :split], from_bytes(packed[..., split:], "float16")
        codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)[..., :width]
        groups = scales[..., 1::2, None].addcmul(grouped(codes), scales[..., 0::2, None])
        return groups.flatten(-2)[..., :width]


def _fitted(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and offset that fit a first choice of codes best, by least squares."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (INT4_RANGE * (high - low) / 15).clamp(min=FLOAT16_TINY)
    codes = ((groups - (high + low) / 2) / step + 7.5).round().clamp(0, 15)
    centred = codes - (mean_code := codes.mean(-1, keepdim=True))
    spread = centred.square().sum(-1, keepdim=True).clamp(min=1e-6)
    scale = finite_half((centred * groups).sum(-1, keepdim=True) / spread)
    return scale, finite_half(groups.mean(-1, keepdim=True) - scale * mean_code, -FLOAT16_MAX)

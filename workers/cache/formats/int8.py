"""Signed 8-bit codes, with a scale for each group. A row holds its codes, and then its scales."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from workers.cache.formats.base import (
    GROUP,
    CacheFormat,
    as_bytes,
    finite_half,
    from_bytes,
    grouped,
)

if TYPE_CHECKING:
    from torch import Tensor


class Int8(CacheFormat):
    name = "int8"
    kernels = ("numba", "triton")

    def row_bytes(self, width: int) -> int:
        return width + 2 * math.ceil(width / GROUP)

    def encode(self, rows: Tensor) -> Tensor:
        groups = grouped(rows)
        scales = finite_half(groups.abs().amax(-1, keepdim=True) / 127)
        codes = (groups / scales).round().clamp(-127, 127).char()
        return as_bytes(codes.flatten(-2)[..., : rows.shape[-1]], scales.flatten(-2))

    def decode(self, packed: Tensor, width: int) -> Tensor:
        codes = from_bytes(packed[..., :width], "int8")
        scales = from_bytes(packed[..., width:], "float16")
        return (grouped(codes) * scales[..., None]).flatten(-2)[..., :width]

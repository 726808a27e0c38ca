"""Numbers in e4m3, followed by one scale for the whole row."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workers.cache.formats.base import CacheFormat, as_bytes, finite_half, from_bytes

if TYPE_CHECKING:
    from torch import Tensor

FLOAT8_MAX = 448.0


class Float8(CacheFormat):
    name = "float8"
    kernels = ("numba", "triton")

    def row_bytes(self, width: int) -> int:
        return width + 2

    def encode(self, rows: Tensor) -> Tensor:
        import torch

        scale = finite_half(rows.abs().amax(-1, keepdim=True) / FLOAT8_MAX)
        codes = (rows / scale).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(torch.float8_e4m3fn)
        return as_bytes(codes, scale)

    def decode(self, packed: Tensor, width: int) -> Tensor:
        codes = from_bytes(packed[..., :width], "float8_e4m3fn")
        return codes * from_bytes(packed[..., width:], "float16")

"""Plain 16-bit numbers, beside weights of any precision."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from workers.cache.formats.base import FLOAT16_MAX, CacheFormat, as_bytes, finite_half

if TYPE_CHECKING:
    from torch import Tensor


class Float16(CacheFormat):
    name = "float16"
    kernels: ClassVar[tuple[str, ...]] = ("numba", "triton")

    def row_bytes(self, width: int) -> int:
        return 2 * width

    def encode(self, rows: Tensor) -> Tensor:
        return as_bytes(finite_half(rows, -FLOAT16_MAX))

    def decode(self, packed: Tensor, width: int) -> Tensor:
        import torch

        return packed.view(torch.float16).float()


class BFloat16(Float16):
    name = "bfloat16"
    kernels = ("numba", "triton")

    def encode(self, rows: Tensor) -> Tensor:
        return as_bytes(rows.bfloat16())

    def decode(self, packed: Tensor, width: int) -> Tensor:
        import torch

        return packed.view(torch.bfloat16).float()

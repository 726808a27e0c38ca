"""The cache dtypes of vLLM, after the source of its version 0.36 for NVIDIA GPUs.

A row of a `per_token_head` dtype holds its codes, and then one float32 scale.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from workers.cache.formats.base import (
    CacheFormat,
    OrderedFormat,
    as_bytes,
    from_bytes,
    hadamard_matrix,
)
from workers.cache.formats.float8 import FLOAT8_MAX

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

LEAST_SCALE = 1e-6
SIGNS_SEED = 0x9E3779B9


def _e4m3(x: Tensor) -> Tensor:
    import torch

    return x.clamp(-FLOAT8_MAX, FLOAT8_MAX).to(torch.float8_e4m3fn)


class Fp8(CacheFormat):
    """Its scale is 1, as it is for a checkpoint that holds none. So it cuts numbers off at 448."""

    name, engine = "fp8", "vllm"
    kernels = ("numba",)

    def row_bytes(self, width: int) -> int:
        return width

    @property
    def query_format(self) -> CacheFormat:
        return self

    def encode(self, rows: Tensor) -> Tensor:
        return as_bytes(_e4m3(rows))

    def decode(self, packed: Tensor, width: int) -> Tensor:
        return from_bytes(packed, "float8_e4m3fn")


class Int8PerTokenHead(CacheFormat):
    name, engine = "int8_per_token_head", "vllm"
    kernels = ("numba",)
    dtype, largest = "int8", 127.0

    def row_bytes(self, width: int) -> int:
        return width + 4

    def codes(self, scaled: Tensor) -> Tensor:
        return (scaled + 0.5 * scaled.sign()).char()

    def encode(self, rows: Tensor) -> Tensor:
        scale = (rows.abs().amax(-1, keepdim=True) / self.largest).clamp(min=LEAST_SCALE)
        return as_bytes(self.codes(rows * scale.reciprocal()), scale)

    def decode(self, packed: Tensor, width: int) -> Tensor:
        codes = from_bytes(packed[..., :width], self.dtype)
        return codes * from_bytes(packed[..., width:], "float32")


class Fp8PerTokenHead(Int8PerTokenHead):
    name = "fp8_per_token_head"
    kernels = ("numba",)
    dtype, largest = "float8_e4m3fn", FLOAT8_MAX

    def codes(self, scaled: Tensor) -> Tensor:
        return _e4m3(scaled)


class Int4PerTokenHead(OrderedFormat):
    """The scale's last four bits hold the code of 0."""

    name, engine, width_multiple = "int4_per_token_head", "vllm", 2
    kernels = ("numba",)

    def row_bytes(self, width: int) -> int:
        return width // 2 + 4

    def basis(self, width: int) -> NDArray[np.float64]:
        """Random signs, and then a Hadamard rotation in the largest blocks that divide the row."""
        import torch

        size, generator = width & -width, torch.Generator().manual_seed(SIGNS_SEED)
        halves = torch.full((size, 1), 0.5, dtype=torch.float32, device="cpu")
        signs = 2 * torch.bernoulli(halves, generator=generator).numpy() - 1
        return self.reordered(signs * hadamard_matrix(size), width, paired=False)

    def encode(self, rows: Tensor) -> Tensor:
        import torch

        rows = rows * _growth(rows.shape[-1])
        low, high = rows.aminmax(dim=-1, keepdim=True)
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = ((high - low) / 15).clamp(min=LEAST_SCALE)
        zero = (0.5 - low / scale).clamp(0, 15).int()
        codes = (rows * scale.reciprocal() + zero + 0.5).clamp(0, 15).byte()
        both = scale.view(torch.int32) & -16 | zero
        return as_bytes(codes[..., 0::2] | codes[..., 1::2] << 4, both)

    def decode(self, packed: Tensor, width: int) -> Tensor:
        import torch

        pairs, scale = packed[..., :-4], packed[..., -4:].clone()
        zero = scale[..., :1] & 15
        scale[..., :1] -= zero
        codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)
        return (codes.float() - zero) * from_bytes(scale, "float32") / _growth(width)


def _growth(width: int) -> float:
    """vLLM does not normalise its Hadamard matrix, so its rows grow by this factor."""
    return float((width & -width) ** 0.5)


FORMATS = Fp8(), Int8PerTokenHead(), Fp8PerTokenHead(), Int4PerTokenHead()

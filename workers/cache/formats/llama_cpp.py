"""The cache types of llama.cpp (b9222), byte for byte, with its rotation and its rounded query.

A row is cut into blocks of 32 numbers. Each block holds a 16-bit scale, in some types a 16-bit
minimum, and then its codes.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from workers.cache.formats.base import (
    FLOAT16_MAX,
    GROUP,
    CacheFormat,
    OrderedFormat,
    as_bytes,
    constant,
    finite_half,
    from_bytes,
    grouped,
    hadamard_matrix,
)
from workers.cache.formats.float16 import Float16

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

# Its converter moves the channels i and i + width / 2 of these families' keys side by side.
PAIRED_FAMILIES = """
    arcee bamba exaone granite granite_swa granitemoe granitemoe_swa granitemoehybrid
    granitemoeshared internlm3 iquestcoder llama ministral ministral3 mistral mixtral nemotron_h
    olmo smollm3
""".split()
SMALLEST_ROTATION = 64
IQ4_NL_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


class F16(Float16):
    name, engine = "f16", "llama.cpp"
    kernels = ("numba",)

    @property
    def query_format(self) -> CacheFormat:
        return self


class Blocks(OrderedFormat):
    engine, width_multiple = "llama.cpp", GROUP
    bits: ClassVar[int]
    has_minimum: ClassVar[bool] = False

    @abstractmethod
    def quantise(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Return each block's scale, then its minimum if it has one, and its codes."""

    @abstractmethod
    def levels(self, codes: Tensor) -> Tensor:
        """Return the numbers that the codes stand for, before the scale."""

    def row_bytes(self, width: int) -> int:
        return width // GROUP * ((4 if self.has_minimum else 2) + GROUP * self.bits // 8)

    def basis(self, width: int) -> NDArray[np.float64] | None:
        """A key is rotated in the largest blocks that divide it, and a value in blocks of 64."""
        size = {"key": width & -width, "value": SMALLEST_ROTATION}.get(self.slot, 1)
        rotation = hadamard_matrix(1 if width % SMALLEST_ROTATION else size)
        basis = self.reordered(rotation, width, self.order.model_type in PAIRED_FAMILIES)
        return basis if len(basis) > 1 else None

    @property
    def query_format(self) -> CacheFormat:
        return Q8Zero(self.slot, self.order)

    def encode(self, rows: Tensor) -> Tensor:
        import torch

        head, codes = self.quantise(grouped(rows))
        parts = [codes]
        if self.bits < 8:  # A byte holds the codes i and i + 16, after a mask of the fifth bits.
            low, high = (codes & 15).chunk(2, dim=-1)
            parts = [low | high << 4]
        if self.bits == 5:
            fifth = torch.unflatten(codes >> 4, -1, (4, 8)) << torch.arange(8, device=rows.device)
            parts.insert(0, fifth.sum(-1).byte())
        return as_bytes(finite_half(head, -FLOAT16_MAX), *parts).flatten(-2)

    def decode(self, packed: Tensor, width: int) -> Tensor:
        import torch

        blocks = torch.unflatten(packed, -1, (width // GROUP, -1))
        start = 4 if self.has_minimum else 2
        head, codes = from_bytes(blocks[..., :start], "float16"), blocks[..., start:]
        if self.bits < 8:
            codes = torch.cat((codes[..., -16:] & 15, codes[..., -16:] >> 4), dim=-1)
        if self.bits == 5:
            shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
            codes |= (blocks[..., start : start + 4, None] >> shifts & 1).flatten(-2) << 4
        rows = self.levels(codes) * head[..., :1]
        return (rows + head[..., 1:] if self.has_minimum else rows).flatten(-2)


def _inverse(scale: Tensor) -> Tensor:
    return scale.reciprocal().nan_to_num(posinf=0, neginf=0)


def _extreme(blocks: Tensor) -> Tensor:
    """Return each block's first number of the largest size, with its sign."""
    return blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))


class Q8Zero(Blocks):
    name, bits = "q8_0", 8
    kernels = ("numba",)

    def quantise(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        scale = blocks.abs().amax(-1, keepdim=True) / 127
        scaled = blocks * _inverse(scale)
        return scale, (scaled.trunc() + (2 * scaled.frac()).trunc()).char()  # halves round outwards

    def levels(self, codes: Tensor) -> Tensor:
        return codes.char().float()


class Q5Zero(Blocks):
    name, bits = "q5_0", 5
    kernels = ("numba",)

    def quantise(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        middle = 2 ** (self.bits - 1)
        scale = _extreme(blocks) / -middle
        return scale, (blocks * _inverse(scale) + (middle + 0.5)).clamp(max=2 * middle - 1).byte()

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float() - (1 << self.bits - 1)


class Q4Zero(Q5Zero):
    name, bits = "q4_0", 4
    kernels = ("numba",)


class Q5One(Blocks):
    name, bits, has_minimum = "q5_1", 5, True
    kernels = ("numba",)

    def quantise(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        import torch

        low, high = blocks.aminmax(dim=-1, keepdim=True)
        scale = (high - low) / (2**self.bits - 1)
        return torch.cat((scale, low), dim=-1), ((blocks - low) * _inverse(scale) + 0.5).byte()

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float()


class Q4One(Q5One):
    name, bits = "q4_1", 4
    kernels = ("numba",)


class NonLinear4(Blocks):
    """Its scale is fitted once, as in the engine's cache. Only weights get a search for it."""

    name, bits = "iq4_nl", 4
    kernels = ("numba",)

    def quantise(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        import torch

        table = constant(IQ4_NL_LEVELS, blocks.device)
        scaled = blocks * _inverse(_extreme(blocks) / IQ4_NL_LEVELS[0])
        codes = torch.bucketize(scaled.contiguous(), (table[1:] + table[:-1]) / 2, right=True)
        weighted = blocks.square() * table[codes]
        norm = (weighted * table[codes]).sum(-1, keepdim=True)
        return (weighted * blocks).sum(-1, keepdim=True) * _inverse(norm), codes.byte()

    def levels(self, codes: Tensor) -> Tensor:
        return constant(IQ4_NL_LEVELS, codes.device)[codes.long()]


FORMATS = F16(), Q8Zero(), Q5One(), Q5Zero(), Q4One(), Q4Zero(), NonLinear4()

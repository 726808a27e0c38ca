"""Lets a fast kernel read a cache in its stored form, while mixers go on passing tensors.

For a packed slot, `append` returns a *stand-in*: a tensor with the shape of the unpacked rows, but
only one row of NaN as its memory. The step's other methods find the stored rows from it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from workers.kernels import rope
from workers.kernels.step import Positions
from workers.spec.cache import FormatName
from workers.spec.rope import PLAIN_ROPE, Rope


class NoKernelError(Exception):
    """The step does something for which this device has no kernel, so plain torch must run it."""


@dataclass(frozen=True)
class Stored:
    """Rows as the cache holds them, with what a kernel must do to them as it reads."""

    rows: Tensor
    width: int
    form: FormatName | None = None
    rotated: int = 0
    """The leading dimensions to which RoPE has yet to be applied."""
    sinks: int = 0
    start: int = 0
    """The first of the columns that a mixer passed. A kernel reads all of them."""


class StaticPositions(Positions):
    """What the layers of a recorded step share: its position, constants and stand-ins."""

    def __init__(self, index: Tensor, rope: Rope = PLAIN_ROPE, capacity: int = 0) -> None:
        super().__init__(index, rope)
        self._capacity = capacity
        self._kept: dict[object, Tensor] = {}
        self.stand_ins: dict[int, Stored] = {}

    def again(self) -> "StaticPositions":
        """Return the positions for another run of the same step, which reuses the constants."""
        other = StaticPositions(self.index, self.rope, self._capacity)
        other._kept = self._kept
        return other

    def _unrecorded(self) -> AbstractContextManager[None]:
        return nullcontext()

    def kept(self, key: object, make: Callable[[], Tensor]) -> Tensor:
        """Return a constant, or a buffer that all layers use in turn."""
        if key not in self._kept:
            with self._unrecorded():
                self._kept[key] = make().to(self.index.device)
        return self._kept[key]

    def buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        make = partial(torch.zeros, shape, dtype=dtype, device=self.index.device)
        return self.kept((name, shape, dtype), make)

    def all_angles(self, rotated: int, width: int) -> Tensor:
        """Return every position's cosines and sines, as [capacity, width]. Later angles are 0."""

        def make() -> Tensor:
            table = torch.tensor([1.0, 0.0]).repeat(self._capacity, width)[:, :width].contiguous()
            angles = rope.cos_sin(torch.arange(self._capacity), rotated, self.rope)
            table[:, :rotated] = angles.flatten(1)
            return table

        return self.kept(("angles", rotated, width), make)

    def stand_in(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        make = partial(torch.full, (stored.width,), torch.nan, dtype=dtype)
        row = self.kept(("stand-in", len(self.stand_ins)), make)
        self.stand_ins[row.data_ptr()] = stored
        return row.expand(*stored.rows.shape[:3], -1)

    def stored(self, x: Tensor) -> Stored:
        """Return what `x` stands for. It may be cut to some of its columns, or repeat one head."""
        if (found := self.stand_ins.get(x.untyped_storage().data_ptr())) is None:
            return Stored(x, x.shape[-1])
        batch, heads, rows, _ = found.rows.shape
        is_whole = x.dim() == 4 and (len(x), x.shape[2]) == (batch, rows)
        if not is_whole or heads not in (1, x.shape[1]) or x.stride(3) > 1:
            raise NoKernelError
        if x.shape[1] > 1 and x.stride(1):  # The columns were split into heads.
            raise NoKernelError
        start = int(x.storage_offset())
        return replace(found, rows=found.rows.expand(*x.shape[:3], -1), start=start)

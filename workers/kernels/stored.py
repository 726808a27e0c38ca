"""Lets a fast kernel read a cache in its stored form, while mixers go on passing tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workers.cache.formats import CacheFormat
from workers.kernels import rope
from workers.kernels.layout import dense_rows, memory_of
from workers.kernels.step import Positions
from workers.spec.rope import PLAIN_ROPE, Rope

# These methods describe a tensor or may return a view of it. `__get__` is every property.
_READ_NO_NUMBERS = {
    *("__get__", "__len__", "size", "dim", "stride", "storage_offset", "untyped_storage"),
    *("__getitem__", "narrow", "split", "chunk", "expand", "expand_as", "to", "type_as"),
}


class NoKernelError(Exception):
    """The step does something for which this device has no kernel, so plain torch must run it."""


@dataclass
class Selection:
    """The rows that an indexer chose. They are copied only if no kernel reads them in place."""

    indices: Tensor
    gather: Callable[[], Tensor]
    gathered: Tensor | None = None


@dataclass(frozen=True)
class Stored:
    """Rows as the cache holds them, with what a kernel must do to them as it reads."""

    rows: Tensor
    width: int
    form: CacheFormat | None = None
    rotated: int = 0
    """The leading dimensions to which RoPE has yet to be applied."""
    sinks: int = 0
    start: int = 0
    """The first of the columns that a mixer passed. A kernel reads all of them."""
    selection: Selection | None = None
    """The rows that are meant, if not all of them."""
    exact: Tensor | None = None
    """In a layer with tiers, the rows that it holds in 16 bits beside these."""


class StandIn(Tensor):
    """Has the shape and dtype of some rows, but no numbers: a kernel reads them from `stored`.

    A mixer may take some of its columns, or repeat its only head. Any other use needs `numbers_of`.
    """

    stored: Stored

    @classmethod
    def of(cls, stored: Stored, shape: Sequence[int], dtype: torch.dtype) -> "StandIn":
        row = torch.empty(stored.width, dtype=dtype, device=stored.rows.device)
        stand_in = row.expand(*shape[:3], -1).as_subclass(cls)
        stand_in.stored = stored
        return stand_in

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in _READ_NO_NUMBERS and isinstance(source := args[0], cls):
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            parts = result if isinstance(result, tuple) else [result]
            views = [part for part in parts if isinstance(part, cls)]
            if all(source._has_view(view) for view in views):
                for view in views:
                    rows = source.stored.rows.expand(-1, view.shape[1], -1, -1)
                    start = int(view.storage_offset())
                    view.stored = replace(source.stored, rows=rows, start=start)
                return result
        named = {name: numbers_of(value) for name, value in (kwargs or {}).items()}
        return func(*numbers_of(args), **named)

    def _has_view(self, x: Tensor) -> bool:
        """Return whether `x` is some adjacent columns of all these rows."""
        batch, heads, rows, _ = self.shape
        if x.dim() != 4 or memory_of(x) != memory_of(self) or x.stride(3) != 1:
            return False
        return (len(x), x.shape[2]) == (batch, rows) and heads in (1, x.shape[1])


def numbers_of(x: Any) -> Any:
    """Replace each stand-in in a value by an ordinary tensor, which only a selection can give."""
    if isinstance(x, list | tuple):
        return type(x)([numbers_of(each) for each in x])
    if not isinstance(x, StandIn):
        return x
    if not (selection := x.stored.selection):
        raise NoKernelError
    if selection.gathered is None:
        selection.gathered = selection.gather()
    return selection.gathered.narrow(-1, x.stored.start, x.shape[-1]).expand(x.shape)


def stored_of(x: Tensor) -> Stored:
    """Return what a kernel must read for `x`, with a selection's rows gathered."""
    if isinstance(x, StandIn) and not x.stored.selection:
        return x.stored
    return Stored(dense_rows(numbers_of(x)), x.shape[-1])


def stored_pair(keys: Tensor, values: Tensor) -> tuple[Stored, Stored]:
    """Return what attention must read. A selection stays in place if it starts with the values."""
    if isinstance(keys, StandIn) and isinstance(values, StandIn):
        key, value = keys.stored, values.stored
        shared = key.selection is value.selection and key.width == keys.shape[-1]
        if key.selection and key.selection.gathered is None and shared and not value.start:
            return key, replace(value, width=values.shape[-1])
    return stored_of(keys), stored_of(values)


class StaticPositions(Positions):
    """What the layers of a recorded step share: its position, constants and buffers."""

    def __init__(self, index: Tensor, rope: Rope = PLAIN_ROPE, capacity: int = 0) -> None:
        super().__init__(index, rope)
        self._capacity = capacity
        self._kept: dict[object, Tensor] = {}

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

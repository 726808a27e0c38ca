"""A decode step whose shapes never change, so that it can be recorded once and replayed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workers.cache.formats import CacheFormat
from workers.kernels.layout import dense_rows
from workers.kernels.step import NO_RULES, SlotRules, Step
from workers.kernels.stored import (
    NoKernelError,
    StandIn,
    StaticPositions,
    Stored,
    numbers_of,
    stored_of,
    stored_pair,
)


class StaticStep(Step):
    """A step with one token for each sequence. Only kernels read its position, from a tensor.

    `append` returns the whole slot in ring-buffer order, and the kernels skip its unfilled rows.
    """

    kernels: ClassVar[str]
    """The name of its kernels, as formats list it and timings report it."""

    def __init__(
        self, positions: StaticPositions, cache: Mapping[str, Tensor], rules: SlotRules = NO_RULES
    ) -> None:
        super().__init__(positions, cache=cache, rules=rules)
        self.slots, self._common = cache, positions
        self.mixed = False
        """Whether a fast kernel computed the attention or the recurrence of this layer."""

    def _store(self, slot: str, rows: Tensor, sinks: int) -> Tensor:
        buffer = self.slots[slot]  # The kernels check no bounds, so the shape is checked here.
        require_shape(f'rows for the slot "{slot}"', rows, (*buffer.shape[:2], 1, buffer.shape[3]))
        self._append(rows, self._place(buffer, sinks), buffer)
        return buffer

    def _place(self, buffer: Tensor, sinks: int) -> Tensor:
        return self._positions.ring_rows(buffer.shape[2], sinks) if sinks else self.positions

    def _in_basis(self, x: Tensor, form: CacheFormat | None, inverse: bool = False) -> Tensor:
        """Rotate into the basis in which the format stores its rows, or back out of it."""
        width = x.shape[-1]
        if form is None or (basis := form.basis(width)) is None:
            return x
        inverse = inverse and not np.array_equal(basis, basis.T)  # Else one matrix does both.

        def weight() -> Tensor:  # A linear layer multiplies by the transpose, which is the inverse.
            return form.into_basis(torch.eye(width), not inverse).to(x.dtype)

        return F.linear(x, self._common.kept((form, width, inverse, x.dtype), weight))

    def _store_packed(self, slot: str, rows: Tensor, form: CacheFormat, sinks: int) -> Tensor:
        if self.kernels not in form.kernels:
            raise NoKernelError
        buffer, special = self.slots[slot], self._rules.special.get(slot)
        width, buffer = special.width if special else buffer.shape[3], buffer.view(torch.uint8)
        require_shape(f'rows for the slot "{slot}"', rows, (*buffer.shape[:2], 1, width))
        new = dense_rows(self._in_basis(rows, form))
        self._append_packed(new, form, self._place(buffer, sinks), buffer)
        return StandIn.of(Stored(buffer, width, form), buffer.shape, rows.dtype)

    def _whole(self, rows: Tensor) -> Stored:
        stored = stored_of(rows)
        if stored.rotated or stored.exact is not None or stored.width != rows.shape[-1]:
            raise NoKernelError
        return stored

    def _unpacked(self, rows: Tensor) -> tuple[Tensor, CacheFormat | None]:
        """Return all the rows as numbers, in the basis of the format that is returned with them."""
        stored = self._whole(rows)
        if not stored.form:
            return stored.rows, None
        if not stored.rows.is_contiguous():
            raise NoKernelError
        out = self._common.buffer("unpacked", rows.shape, rows.dtype)
        self._unpack(stored.rows.flatten(0, 2), stored.form, out.flatten(0, 2))
        return out, stored.form

    def rotate_history(self, rows: Tensor, width: int, sinks: int = 0) -> Tensor:
        if not width:
            return rows
        stored = self._whole(rows)
        if stored.form and stored.form.basis(stored.width) is not None:
            raise NoKernelError
        return StandIn.of(replace(stored, rotated=width, sinks=sinks), rows.shape, rows.dtype)

    def project_history(self, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """The result lies in a buffer that the next layer uses again."""
        inputs, form = self._unpacked(rows)
        key = "in basis", weight.data_ptr()
        own = self._common.kept(key, lambda: self._in_basis(weight, form))
        out = self._common.buffer("projected", (*rows.shape[:3], len(weight)), rows.dtype)
        torch.addmm(bias, inputs.flatten(0, 2), own.T, out=out.flatten(0, 2))
        return out

    def select(
        self, query: Tensor, weights: Tensor, keys: Tensor, entries: Tensor, count: int
    ) -> Tensor:
        (keys, form), stored = self._unpacked(keys), self._whole(entries)
        chosen = self._select(self._in_basis(query, form), weights, keys, stored.rows, count)
        if not stored.form:
            return chosen
        return StandIn.of(replace(stored, rows=numbers_of(chosen)), chosen.shape, entries.dtype)

    def positions_of(self, rows: Tensor, sinks: int = 0) -> Tensor:
        raise RuntimeError("positions_of cannot be replayed; set `replayable = False`")

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None = None,
        scale: float | None = None,
        *,
        sinks: int = 0,
        mask: Tensor | None = None,
    ) -> Tensor:
        if mask is not None:
            raise RuntimeError("a mask cannot be replayed; set `replayable = False`")
        if window is not None and window < keys.shape[2]:
            raise RuntimeError(f"a window of {window} needs a slot whose `limit` is {window}")
        require_shape("the query", query, (len(keys), query.shape[1], 1, keys.shape[3]))
        require_shape("the values", values, (*keys.shape[:3], values.shape[3]))
        self.mixed = True
        scale = scale or query.shape[-1] ** -0.5
        (key, value), rounding = stored_pair(keys, values), self._query_format(query)
        if value.rotated:
            raise NoKernelError
        if unused := key.width - keys.shape[-1]:
            query = F.pad(query, (key.start, unused - key.start))
        if rounding and (unused or key.form != self._rules.forms["key"]):
            raise NoKernelError  # The query would be rounded in another basis than the keys'.
        out = self._attend_stored(query, key, value, scale, rounding)
        return out.narrow(-1, value.start, values.shape[-1])

    def _attend_stored(
        self, query: Tensor, key: Stored, value: Stored, scale: float, rounding: CacheFormat | None
    ) -> Tensor:
        out = self._attend(self._for_keys(query, key, rounding), key, value, scale)
        return self._in_basis(out, value.form, inverse=True)

    def _for_keys(self, query: Tensor, key: Stored, rounding: CacheFormat | None) -> Tensor:
        query = dense_rows(self._in_basis(query, key.form))
        return self._through(query, rounding) if rounding else query

    def _through(self, x: Tensor, form: CacheFormat) -> Tensor:
        """Pack new rows that are in a format's basis, and unpack them again."""
        packed = x.new_empty(*x.shape[:3], form.row_bytes(x.shape[3]), dtype=torch.uint8)
        self._append_packed(x, form, self.positions, packed)
        self._unpack(packed.flatten(0, 2), form, (out := x.new_empty(x.shape)).flatten(0, 2))
        return out

    def recur(
        self,
        slot: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None = None,
    ) -> Tensor:
        self.mixed = True
        heads = value.shape[:2]
        require_shape(
            f'the slot "{slot}"', self.slots[slot], (*heads, key.shape[3], value.shape[3])
        )
        query, key = (x.expand(*heads, 1, key.shape[3]) for x in (query, key))
        query, key, value = (dense_rows(x[:, :, 0]) for x in (query, key, value))
        log_decay = log_decay[:, :, 0].expand(*heads, key.shape[-1])
        beta = None if beta is None else beta[:, :, 0].expand(*heads, 1)
        return self._recur(self.slots[slot], query, key, value, log_decay, beta)[:, :, None]

    def _append(self, rows: Tensor, position: Tensor, buffer: Tensor) -> None:
        """Write one row for each head, at `position` modulo the buffer's rows."""
        raise NotImplementedError

    def _append_packed(
        self, rows: Tensor, form: CacheFormat, position: Tensor, buffer: Tensor
    ) -> None:
        raise NotImplementedError

    def _unpack(self, packed: Tensor, form: CacheFormat, out: Tensor) -> None:
        raise NotImplementedError

    def _attend(self, query: Tensor, key: Stored, value: Stored, scale: float) -> Tensor:
        raise NotImplementedError

    def _select(
        self, query: Tensor, weights: Tensor, keys: Tensor, entries: Tensor, count: int
    ) -> Tensor:
        return super().select(query, weights, keys, entries, count)

    def _recur(
        self,
        state: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        """Update the state in place. The inputs and the output are [batch, heads, dim]."""
        raise NotImplementedError


def require_shape(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(x.shape)}")

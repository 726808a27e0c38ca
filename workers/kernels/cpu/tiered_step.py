"""The Numba step of a layer that keeps some tokens exact beside a format, or evicts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from workers.cache.formats import CacheFormat
from workers.cache.formats.fitted import Fitted
from workers.cache.stepping import Stepping
from workers.kernels.cpu import exact
from workers.kernels.cpu.step import NumbaPositions, NumbaStep
from workers.kernels.cpu.tape import Tape
from workers.kernels.layout import dense_rows
from workers.kernels.softmax import fold_groups
from workers.kernels.static import require_shape
from workers.kernels.step import SlotRules
from workers.kernels.stored import NoKernelError, StandIn, Stored, stored_of


class TieredNumbaStep(NumbaStep):
    """The usual kernel attends to the packed rows, and a small one then adds the exact ones."""

    def __init__(
        self,
        positions: NumbaPositions,
        cache: Mapping[str, Tensor],
        tape: Tape,
        rules: SlotRules,
        stepping: Stepping,
        borrows: bool,
    ) -> None:
        held = stepping.held
        super().__init__(positions, {**cache, **held.tensors}, tape, rules)
        # A window would have to move all its rows at each step, to keep them in order.
        if any(
            slot.limit or slot.exact_rows != held.tiers.exact_rows or not self.slots[name].numel()
            for name, slot in held.slots.items()
        ):
            raise NoKernelError
        self._stepping, self._half = stepping, str(held.exact_dtype).removeprefix("torch.")
        self._has_attended = False
        self._observes = bool(held.rule and held.rule.observes and not borrows)

    def _place(self, buffer: Tensor, sinks: int) -> Tensor:
        return self._stepping.last

    def _seen(self, slot: str, rows: Tensor) -> Tensor:
        if self._has_attended:
            raise NoKernelError
        held = self.slots[f"{slot}.exact"]
        require_shape(f'rows for the slot "{slot}"', rows, (*held.shape[:2], 1, held.shape[3]))
        if held.numel():
            new, rows = dense_rows(rows[:, :, 0]), self._common.buffer(slot, rows.shape, rows.dtype)
            places = held.view(torch.uint8), self._stepping.last, self._stepping.sinks
            self._tape.launch(exact.admitter(self._half), new, *places, rows[:, :, 0])
        seen = super()._seen(slot, rows)
        return StandIn.of(replace(stored_of(seen), exact=held), seen.shape, rows.dtype)

    def _attend_stored(
        self, query: Tensor, key: Stored, value: Stored, scale: float, rounding: CacheFormat | None
    ) -> Tensor:
        if key.exact is None or value.exact is None or key.exact.shape[1] != value.exact.shape[1]:
            raise NoKernelError
        key, value = (replace(e, rows=e.rows[:, : key.exact.shape[1]]) for e in (key, value))
        assert key.exact is not None
        assert value.exact is not None
        asked, heads = self._for_keys(query, key, rounding), key.rows.shape[1]
        scaled = self._in_basis(asked, key.form, inverse=True) if rounding else query
        scaled = fold_groups(scaled * scale, heads).contiguous()
        rows = key.rows.shape[2] + key.exact.shape[2] if self._observes else 0
        weights = self._common.buffer("weights", (*scaled.shape[:3], rows), torch.float32)
        last, packed = self._stepping.last, weights[..., self._stepping.sinks :]
        out, scratch = self._attend_up_to(last, asked, key, value, scale, packed)
        out = self._in_basis(out, value.form, inverse=True).contiguous()
        if key.exact.numel() or self._observes:
            offsets = self._common.buffer("offsets", scaled.shape[:3], torch.float32)
            if isinstance(key.form, Fitted):
                offsets = (scaled * self._transform(key).mean).sum(-1, keepdim=True)[..., 0]
            self._tape.launch(
                exact.joiner(self._half),
                *(scaled, key.exact.view(torch.uint8), value.exact.view(torch.uint8)),
                *(last, self._stepping.sinks, scratch, offsets, fold_groups(out, heads), weights),
            )
        if self._observes:
            self._tape.call(partial(self._stepping.observe, scaled, weights))
            self.mixed = not self._stepping.unpacks
        self._has_attended = True
        return out

    def finish(self) -> None:
        if not self._has_attended:  # Plain torch says what is wrong with such a mixer.
            raise NoKernelError

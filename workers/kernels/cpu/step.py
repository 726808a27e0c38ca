"""The decode step that runs on the Numba kernels.

Importing a kernel compiles or loads it, so the rarely used ones are imported only when needed.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from workers.cache.formats import FORMATS, CacheFormat
from workers.cache.formats.fitted import Fitted, Transform, spread_of
from workers.kernels import rope
from workers.kernels.cpu import attention, fitted, rowwise, writers
from workers.kernels.cpu.tape import Tape
from workers.kernels.layout import as_matrix, dense_rows, shares_rows
from workers.kernels.softmax import fold_groups
from workers.kernels.static import StaticStep, require_shape
from workers.kernels.step import NO_RULES, SlotRules
from workers.kernels.stored import NoKernelError, Selection, StandIn, StaticPositions, Stored
from workers.spec.rope import PLAIN_ROPE, Rope

# The types in which one kernel reads a cache's plain numbers, by the name of their format.
KINDS = {None: "f4", "bfloat16": "i2", "float16": "u2", "f16": "u2"}
DTYPES = {"f4": torch.float32, "i2": torch.int16, "u2": torch.uint16}


def _plain_kind(key: Stored, value: Stored) -> str | None:
    kind, other = (KINDS.get(each.form.name if each.form else None) for each in (key, value))
    return kind if kind == other and not key.rotated else None


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply [batch, heads, rows, width] by each head's matrix."""
    out = torch.bmm(x.transpose(0, 1).flatten(1, 2), matrices)
    return torch.unflatten(out, 1, (len(x), -1)).transpose(0, 1)


class NumbaPositions(StaticPositions):
    def __init__(
        self, index: Tensor, tape: Tape, rope: Rope = PLAIN_ROPE, capacity: int = 0
    ) -> None:
        super().__init__(index, rope, capacity)
        self._tape = tape

    def _unrecorded(self) -> AbstractContextManager[None]:
        return self._tape.constants()

    def _compute_cos_sin(self, width: int) -> Tensor:
        with self._tape.constants():
            frequencies = rope.frequencies(width, self.index.device, self.rope)
        out = torch.empty(1, width // 2, 2)
        self._tape.launch(rowwise.cos_sin, self.index, frequencies, out[0])
        return out


class NumbaStep(StaticStep):
    kernels = "numba"

    def __init__(
        self,
        positions: NumbaPositions,
        cache: Mapping[str, Tensor],
        tape: Tape,
        rules: SlotRules = NO_RULES,
    ) -> None:
        super().__init__(positions, cache, rules)
        self._tape = tape

    def rotate(self, x: Tensor, width: int, inverse: bool = False) -> Tensor:
        if not width:
            return x
        out, angles = torch.empty(x.shape), self._positions.cos_sin(width)[0]
        direction = -1.0 if inverse else 1.0
        self._tape.launch(rowwise.rotate, dense_rows(x[:, :, 0]), angles, direction, out[:, :, 0])
        return out

    def _store(self, slot: str, rows: Tensor, sinks: int) -> Tensor:
        if self.slots[slot].dtype == torch.bfloat16:
            return self._store_packed(slot, rows, FORMATS["bfloat16"], sinks)
        return super()._store(slot, rows, sinks)

    def _append(self, rows: Tensor, position: Tensor, buffer: Tensor) -> None:
        self._tape.launch(rowwise.append, dense_rows(rows[:, :, 0]), position, buffer)

    def _append_packed(
        self, rows: Tensor, form: CacheFormat, position: Tensor, buffer: Tensor
    ) -> None:
        if not isinstance(form, Fitted):
            self._tape.launch(writers.appender(form.name), rows[:, :, 0], position, buffer)
            return
        own = self._transform(Stored(buffer, rows.shape[3], form))
        with self._tape.constants():
            tables = own.bits[:, 0], spread_of(own.bits[:, 0]), own.importance[:, 0]
        numbers = _by_head(rows - own.mean, own.forward)[:, :, 0]
        self._tape.launch(fitted.appender(), numbers, *tables, position, buffer)

    def _transform(self, stored: Stored) -> Transform:
        assert isinstance(stored.form, Fitted)
        if stored.width % 8 or stored.rotated or not stored.rows.stride(1):
            raise NoKernelError
        with self._tape.constants():
            return stored.form.for_rows(stored.rows, stored.width)

    def _unpack(self, packed: Tensor, form: CacheFormat, out: Tensor) -> None:
        from workers.kernels.cpu.unpacking import unpacker

        if isinstance(form, Fitted):
            raise NoKernelError
        self._tape.launch(unpacker(form.name), packed, out)

    def _attend(self, query: Tensor, key: Stored, value: Stored, scale: float) -> Tensor:
        return self._attend_up_to(self.positions, query, key, value, scale)[0]

    def _attend_up_to(
        self,
        last: Tensor,
        query: Tensor,
        key: Stored,
        value: Stored,
        scale: float,
        weights: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the kernel's scratch rows. It fills in any `weights`."""
        kind = _plain_kind(key, value) if weights is None else None
        if not (kind or value.rows.stride(1)):  # All heads have the same values.
            value = replace(value, rows=value.rows[:, :1])
        keys, values = key.rows, value.rows
        heads, groups = values.shape[:2], values.shape[:2].numel()
        rows, shared = query.shape[:2].numel() // groups, shares_rows(keys, values)
        weights = torch.empty(*heads, rows, 0) if weights is None else weights
        length = key.selection.indices.shape[1] if key.selection else keys.shape[2]
        threads = self._tape.threads_for(query.numel() * length)
        is_uneven = groups % threads and groups < 8 * threads and not weights.numel()
        splits = threads if is_uneven else 1
        scratch = torch.empty(*heads, splits, rows, value.width + attention.EXTRA)
        out, folded = torch.empty(*heads, rows, value.width), fold_groups(query, keys.shape[1])
        rest = last, scale, scratch, out, threads
        if not kind:
            shared = shared and key.width == value.width and not key.rotated
            out = self._attend_packed(folded, key, value, shared, weights, rest)
        elif key.selection:
            from workers.kernels.cpu import selection

            entries, chosen = keys.view(torch.uint8), key.selection.indices
            self._tape.launch(selection.attend, folded, entries, chosen, *rest)
        else:
            cached = (each.view(DTYPES[kind]) for each in (keys, values))
            self._tape.launch(attention.attender(kind), folded, *cached, shared, *rest)
        return out.view(*query.shape[:-1], value.width), scratch

    def _attend_packed(
        self,
        query: Tensor,
        key: Stored,
        value: Stored,
        shared: bool,
        weights: Tensor,
        rest: tuple[Tensor, float, Tensor, Tensor, int],
    ) -> Tensor:
        """A fitted basis goes onto the query and the output. Softmax ignores the keys' mean."""
        from workers.kernels.cpu.stored_attention import attender

        of_keys, of_values = (
            self._transform(each) if isinstance(each.form, Fitted) else None
            for each in (key, value)
        )
        bits = (
            own.bits[:, 0] if own else torch.empty(key.rows.shape[1], 0, dtype=torch.int32)
            for own in (of_keys, of_values)
        )
        self._tape.launch(
            attender(key.form, value.form),
            _by_head(query, of_keys.back.mT) if of_keys else query,
            *(key.rows.view(torch.uint8), value.rows.view(torch.uint8), *bits, shared),
            self._common.all_angles(key.rotated, key.width) if key.rotated else torch.empty(0, 0),
            *(key.sinks, weights, *rest),
        )
        out = rest[3]
        return (_by_head(out, of_values.back) + of_values.mean).contiguous() if of_values else out

    def _select(
        self, query: Tensor, weights: Tensor, keys: Tensor, entries: Tensor, count: int
    ) -> Tensor:
        from workers.kernels.cpu import selection

        batch, heads, rows, width = entries.shape
        chosen = torch.empty(batch, min(count, rows), dtype=torch.int64)
        self._tape.launch(
            selection.choose,
            dense_rows(query[:, :, 0]),
            weights[:, :, 0],
            dense_rows(keys[:, 0]),
            self.positions,
            self._tape.threads_for(keys.numel()),
            self._common.buffer("scores", (batch, rows), torch.float32),
            chosen,
        )
        shape = batch, heads, chosen.shape[1], width

        def gather() -> Tensor:
            out = self._common.buffer("chosen", shape, entries.dtype)
            source, target = entries.view(torch.uint8), out.view(torch.uint8)
            self._tape.launch(selection.gather, source, chosen, self.positions, target)
            return out

        stored = Stored(entries, width, selection=Selection(chosen, gather))
        return StandIn.of(stored, shape, entries.dtype)

    def convolve(self, slot: str, x: Tensor, weight: Tensor) -> Tensor:
        from workers.kernels.cpu.recurrence import convolve

        history, (taps, width) = self.slots[slot], weight.shape
        require_shape(f'the slot "{slot}"', history, (len(x), 1, taps - 1, width))
        require_shape("the input of a convolution", x, (len(x), 1, width))
        out, rows = torch.empty(x.shape), dense_rows(x[:, 0])
        wide = history.float()
        self._tape.launch(convolve, rows, weight.contiguous(), wide[:, 0], out[:, 0])
        if wide.dtype != history.dtype:
            history.copy_(wide)
        return out

    def _recur(
        self,
        state: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        from workers.kernels.cpu import recurrence

        beta = value[..., :0] if beta is None else beta
        out = torch.empty(value.shape)
        threads = self._tape.threads_for(state.numel())
        self._tape.launch(recurrence.recur, state, query, key, value, log_decay, beta, out, threads)
        return out

    def swiglu(self, gate: Tensor, x: Tensor) -> Tensor:
        gate, x = torch.broadcast_tensors(gate, x)
        out = torch.empty(x.shape)
        self._tape.launch(rowwise.swiglu, as_matrix(gate), as_matrix(x), as_matrix(out))
        return out

"""`Step` gives a mixer its tokens' positions, its cache, and the operations that use them.

A mixer written against `Step` runs the same code for training, prefill and decoding. `Step` itself
uses plain torch and takes any number of tokens. Its subclasses in `cpu` and `cuda` decode one token
with fast kernels, and are tested against it. A slot is one named tensor of a layer's cache.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.cache.formats.base import PLAIN_ORDER, CacheFormat, KeyOrder, Matrices
from workers.kernels import fused, recurrence, rope, selection, softmax
from workers.spec.cache import CacheLayout, Slot
from workers.spec.rope import PLAIN_ROPE, Rope


class Positions:
    """The positions of a forward pass's tokens. All layers share it and its RoPE tables."""

    def __init__(self, index: Tensor, rope: Rope = PLAIN_ROPE) -> None:
        self.index, self.rope = index, rope
        self._tables: dict[int, Tensor] = {}
        self._ring_rows: dict[tuple[int, int], Tensor] = {}
        self.shared_rows: dict[int, dict[str, Tensor]] = defaultdict(dict)
        """What `append` returned for the slots that later layers read, by layer and name."""

    def copy(self) -> Self:
        other = copy.copy(self)
        other._tables, other._ring_rows = dict(self._tables), dict(self._ring_rows)
        return other

    def ring_rows(self, size: int, sinks: int) -> Tensor:
        """Return each token's row in a ring of `size` rows, whose first `sinks` rows stay."""
        if (size, sinks) not in self._ring_rows:
            in_ring = sinks + (self.index - sinks) % max(1, size - sinks)
            self._ring_rows[size, sinks] = torch.where(self.index < sinks, self.index, in_ring)
        return self._ring_rows[size, sinks]

    def cos_sin(self, width: int) -> Tensor:
        if width not in self._tables:
            self._tables[width] = self._compute_cos_sin(width)
        return self._tables[width]

    def _compute_cos_sin(self, width: int) -> Tensor:
        return rope.cos_sin(self.index, width, self.rope)


class SlotRules:
    """What sets some of a layer's slots apart from plain ones. Most layers have no such rules."""

    def __init__(
        self,
        special: Mapping[str, Slot] | None = None,
        shared: Mapping[str, int] | None = None,
        order: KeyOrder = PLAIN_ORDER,
        layer: int = 0,
        matrices: Matrices | None = None,
    ) -> None:
        self.special = special or {}
        """The slots with a format, a dtype, sinks or a budget."""
        self.shared = shared or {}
        """The layer that stores each slot which several layers read."""
        self.source = min(self.shared.values(), default=layer)
        """The layer whose tiers it reads, which is itself unless it borrows rows."""
        self.forms = {
            name: form.for_layer(layer - slot.layers_back, {} if matrices is None else matrices)
            for name, slot in self.special.items()
            if (form := slot.form(order))
        }
        """What packs each slot that has a format."""

    @classmethod
    def of_layers(
        cls, layout: CacheLayout, order: KeyOrder = PLAIN_ORDER, matrices: Matrices | None = None
    ) -> list["SlotRules"]:
        shared: list[dict[str, int]] = [{} for _ in layout.layers]
        for reader, source, name in layout.borrowings():
            shared[reader][name] = shared[source][name] = source
        special = [
            {s.name: s for s in own if s.format or s.dtype or s.sinks or s.budget}
            for own in layout.layers
        ]
        return [cls(own, shared[n], order, n, matrices) for n, own in enumerate(special)]


NO_RULES = SlotRules()


class Step:
    """What one layer needs for one forward pass. Heads are [batch, heads, time, dim]."""

    def __init__(
        self,
        positions: Positions,
        start: int = 0,
        cache: Mapping[str, Tensor] | None = None,
        rules: SlotRules = NO_RULES,
    ) -> None:
        self._positions, self._rules = positions, rules
        self._start = start
        # Layer numbers are resolved here, or `torch.compile` would compile each block anew.
        self._shared = {name: positions.shared_rows[layer] for name, layer in rules.shared.items()}
        self.cache = cache
        """The layer's slots by name. It is None during training and evaluation."""
        self.auxiliary = False
        """Whether the mixer should compute its auxiliary losses."""
        self.losses: list[Tensor] = []
        """Auxiliary losses, which training minimises with the task's loss but never reports."""

    def copy(self) -> Self:
        """Return a step as this one is now, with which its layer can run again to no effect."""
        other = copy.copy(self)
        other._positions, other.losses = self._positions.copy(), []
        other._shared = {name: dict(rows) for name, rows in self._shared.items()}
        return other

    @property
    def positions(self) -> Tensor:
        """The position of each new token in its sequence, as [time]."""
        return self._positions.index

    @property
    def decoding(self) -> bool:
        return self.cache is not None and len(self.positions) == 1

    def rotate(self, x: Tensor, width: int, inverse: bool = False) -> Tensor:
        """Apply RoPE to the first `width` dimensions of the new tokens' heads."""
        return rope.rotate(x, self._positions.cos_sin(width), inverse) if width else x

    def positions_of(self, rows: Tensor, sinks: int = 0) -> Tensor:
        """Return the position of each row that `append` returned. A replayed step has no such."""
        end, count = self._start + len(self.positions), rows.shape[2]
        index = torch.arange(count, device=rows.device)
        return torch.where(index < sinks, index, index + (end - count))

    def rotate_history(self, rows: Tensor, width: int, sinks: int = 0) -> Tensor:
        """Apply RoPE to what `append` or `project_history` returned, for `attend`."""
        if not width:
            return rows
        return rope.rotate(
            rows, rope.cos_sin(self.positions_of(rows, sinks), width, self._positions.rope)
        )

    def project_history(self, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Apply a linear map to what `append` returned. Use the result before the next call."""
        return F.linear(rows, weight, bias)

    def append(self, slot: str, rows: Tensor) -> Tensor:
        """Store the new tokens' rows, and return all rows that they can see, oldest first.

        The rows come back as the slot holds them, also in a pass that keeps no cache.
        """
        seen = self._seen(slot, rows)
        if slot in self._shared:
            self._shared[slot][slot] = seen
        return seen

    def _seen(self, slot: str, rows: Tensor) -> Tensor:
        if not (special := self._rules.special.get(slot)):
            return self._store(slot, rows, 0)
        if form := self._rules.forms.get(slot):
            return self._store_packed(slot, rows, form, special.sinks)
        typed = rows.to(getattr(torch, special.dtype)) if special.dtype else rows
        return self._store(slot, typed, special.sinks)

    def finish(self) -> None:
        """End the layer's pass. The model calls this, and no mixer does."""

    def read(self, slot: str) -> Tensor:
        """Return what `append` returned in the earlier layer that stores this slot."""
        return self._shared[slot][slot]

    def _store_packed(self, slot: str, rows: Tensor, form: CacheFormat, sinks: int) -> Tensor:
        packed = self._store(slot, form.pack(rows), sinks)
        return form.unpack(packed, rows.shape[-1]).to(rows.dtype)

    def _store(self, slot: str, rows: Tensor, sinks: int) -> Tensor:
        if self.cache is None:
            return rows
        buffer = self.cache[slot]
        size, start, end = buffer.shape[2], self._start, self._start + rows.shape[2]
        if end <= size:
            buffer[:, :, start:end] = rows
            return buffer[:, :, :end]
        # A window is a ring buffer. The first new tokens need rows that the last ones overwrite.
        past = [buffer[:, :, :start]]
        if start >= size:
            past = [buffer[:, :, :sinks], buffer[:, :, sinks:].roll(sinks - start, 2)[:, :, 1:]]
        seen, ring = torch.cat((*past, rows), dim=2), size - sinks
        buffer[:, :, start:sinks] = rows[:, :, : max(0, sinks - start)]
        buffer.index_copy_(2, self._positions.ring_rows(size, sinks)[-ring:], rows[:, :, -ring:])
        return seen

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
        """Return causal softmax attention over keys and values that `append` returned.

        They may have fewer heads than the query. `values` may be `keys`, or its leading columns.
        `mask` [..., time, rows] is false where a query must not see a row that it otherwise would.
        """
        query, scale = self._rounded(query), scale or query.shape[-1] ** -0.5
        if sinks or mask is not None:
            return softmax.attend(query, keys, values, window, scale, sinks, mask)
        return fused.attend(query, keys, values, window, scale)

    def _rounded(self, query: Tensor) -> Tensor:
        """Return the query as the engine of the keys' format multiplies it."""
        form = self._query_format(query)
        return form.rounded(query).to(query.dtype) if form else query

    def _query_format(self, query: Tensor) -> CacheFormat | None:
        form = self._rules.forms.get("key")
        fits = form and self._rules.special["key"].width == query.shape[-1]
        return form.query_format if form and fits else None

    def select(
        self, query: Tensor, weights: Tensor, keys: Tensor, entries: Tensor, count: int
    ) -> Tensor:
        """Return the `count` rows of `entries` that an indexer scores highest, when decoding.

        Use the result before the next call.
        """
        scores = selection.index_scores(query, weights, keys)[:, 0]
        rows = selection.top_rows(scores, self._filled(keys), count)
        return selection.gather_rows(entries, rows)

    def _filled(self, rows: Tensor) -> Tensor:
        """Return a mask of the slot's rows that hold a token, when decoding."""
        return torch.arange(rows.shape[2], device=rows.device) <= self.positions

    def convolve(self, slot: str, x: Tensor, weight: Tensor) -> Tensor:
        """Convolve [batch, time, channels] with [taps, channels], and cache taps - 1 rows."""
        kept = len(weight) - 1
        if self.cache is None:
            return recurrence.convolve(F.pad(x, (0, 0, kept, 0)), weight)
        history = torch.cat((self.cache[slot][:, 0], x), dim=1)
        self.cache[slot][:, 0].copy_(history[:, -kept:])
        return recurrence.convolve(history, weight)

    def recur(
        self,
        slot: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None = None,
    ) -> Tensor:
        """Run the recurrence of `workers.kernels.recurrence` in float32, with a slot as state."""
        run = self._recur_eagerly
        # The compiler would unroll the loop over chunks. `disable` is not used as a decorator,
        # because it imports the compiler, which takes seconds.
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(run)
        return run(slot, query, key, value, log_decay, beta)

    def _recur_eagerly(
        self,
        slot: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        if self.cache is None:
            state = query.new_zeros(*value.shape[:2], key.shape[-1], value.shape[-1]).float()
        else:
            state = self.cache[slot]
        method = recurrence.recur_token if value.shape[2] == 1 else recurrence.recur_chunks
        beta = None if beta is None else beta.float()
        with torch.autocast("cuda" if value.is_cuda else "cpu", enabled=False):
            out, final = method(
                state, query.float(), key.float(), value.float(), log_decay.float(), beta
            )
        if self.cache is not None:
            state.copy_(final)
        return out.to(value.dtype)

    def swiglu(self, gate: Tensor, x: Tensor) -> Tensor:
        """Return SiLU(gate)·x."""
        return F.silu(gate) * x

    def swiglu_halves(self, joined: Tensor) -> Tensor:
        """Return `swiglu` of the two halves of the last dimension, which training can fuse."""
        if fused.applies_to(joined) and not joined.shape[-1] % (2 * fused.LANES):
            from workers.kernels.cpu import training

            return training.swiglu(joined)
        return self.swiglu(*joined.chunk(2, dim=-1))


class WholeStep(Step):
    """A step without a causal mask, for an encoder or for cross-attention."""

    def __init__(
        self,
        positions: Positions,
        visible: Tensor | None = None,
        source: Tensor | None = None,
        cache: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(positions, 0, cache)
        self._visible = visible
        """A mask [batch, rows] that is false on padding."""
        self.source = source
        """The input for the keys and values of cross-attention, unless they are cached."""

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None = None,
        scale: float | None = None,
        bias: Tensor | None = None,
        *,
        sinks: int = 0,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Return attention over all rows. `bias` [time, rows] is added to the scores."""
        assert window is None
        assert bias is None or (self._visible is None and mask is None)
        if self._visible is not None:
            visible = self._visible[:, None, None]
            mask = visible if mask is None else mask & visible
        mask = bias if mask is None else mask
        return softmax.attend_masked(query, keys, values, mask, scale or query.shape[-1] ** -0.5)

"""What a replayed decode step does with a layer's tiers, apart from its kernels' work.

The rows lie as a `Reading` leaves them, so passes and such steps may follow each other.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from workers.cache.eviction import HeldRows, Queries
from workers.cache.formats import CacheFormat
from workers.cache.tiers import TieredRows


class Stepping:
    """Call `begin` before a step, `observe` after the layer has attended, and `end` at its end."""

    def __init__(self, held: TieredRows, forms: Mapping[str, CacheFormat]) -> None:
        self.held, self.forms = held, forms
        self.sinks = min(held.tiers.exact_sinks, held.tiers.exact_rows)
        """How many rows come before the packed ones. Without a format, none does."""
        self.last = torch.zeros(1, dtype=torch.int64)
        """The last packed row, which this step writes. It is negative while all rows are exact."""
        self.unpacks = False
        """Whether its rule reads all keys or values, in plain torch, at each step."""

    def begin(self) -> None:
        held = self.held
        self.last.fill_(held.count - held.tiers.exact_rows)
        if held.rule:
            held.tensors["kept.positions"][:, :, held.count] = held.length
            held.tensors["kept.row_state"][:, :, held.count] = 0

    def observe(self, query: Tensor, weights: Tensor) -> None:
        """Show the rule the scaled query and its weights, as [batch, heads, group, ...]."""
        held, rows = self.held, _Shown(self)
        assert held.rule
        assert held.budget
        attention, position = weights[:, :, :, None, : rows.count], torch.tensor([held.length])
        queries = Queries(query[:, :, :, None], attention, position, held.budget.every)
        held.rule.observe(cast(HeldRows, rows), queries)
        self.unpacks |= not {"keys", "values"}.isdisjoint(vars(rows))

    def end(self) -> None:
        held = self.held
        if held.evicts(held.length + 1, held.count + 1):
            self._evict()
        held.advance(1)

    def _evict(self) -> None:
        held = self.held
        kept = held.kept(cast(HeldRows, _Shown(self)), held.length + 1)
        recent = held.tiers.exact_rows - self.sinks
        packed = kept[:, :, self.sinks : kept.shape[2] - recent] - self.sinks
        for name in held.slots:
            _keep(held.tensors[name], packed)
        for name in ("kept.positions", "kept.row_state"):
            _keep(held.tensors[name], kept)


def _keep(rows: Tensor, index: Tensor) -> None:
    """Move some rows of each head to its front."""
    batch, heads, size, _ = rows.shape
    firsts = size * torch.arange(batch * heads).view(batch, heads, 1)
    taken = rows.flatten(0, 2).index_select(0, (firsts + index).flatten())
    rows[:, :, : index.shape[2]] = taken.unflatten(0, (batch, heads, -1))


class _Shown:
    """The `HeldRows` of a step. It unpacks keys and values only for a rule that asks for them."""

    def __init__(self, stepping: Stepping) -> None:
        self._held, self._forms = (held := stepping.held), stepping.forms
        self.count, self.layer = held.count + 1, held.layer
        self.row_state = held.tensors["kept.row_state"][:, :, : self.count]
        self.head_state = held.tensors["kept.head_state"][:, :, 0]

    @cached_property
    def positions(self) -> Tensor:
        return self._held.tensors["kept.positions"][:, :, : self.count, 0].long()

    @cached_property
    def keys(self) -> Tensor:
        return self._numbers("key")

    @cached_property
    def values(self) -> Tensor:
        return self._numbers("value")

    def _numbers(self, name: str) -> Tensor:
        held = self._held
        slot = held.slots.get(name, held.tiers)
        exact = held.tensors[f"{slot.name}.exact"][:, :, : self.count].float()
        rows = held.tensors[slot.name][:, :, : self.count - exact.shape[2]]
        if not (form := self._forms.get(slot.name)):
            return rows.float()
        sinks, recent = exact[:, :, : slot.exact_sinks], exact[:, :, slot.exact_sinks :]
        codes = torch.cat((rows, form.pack(recent)), 2)
        return torch.cat((sinks, form.unpack(codes, slot.width)), 2)

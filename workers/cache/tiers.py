"""One layer's rows for tokens, as every backend holds them between passes."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from workers.cache.eviction import HeldRows
from workers.cache.formats import format_named
from workers.spec.cache import Slot


class TieredRows:
    """A layer's slots, which hold the same tokens in the order of their positions.

    Each tensor is [batch, heads, rows, width], and is filled from row 0. The one that has a slot's
    name holds its rows as its format packs them. "NAME.exact" holds its sinks and then its recent
    rows, in 16 bits. A layer that evicts also has "kept.positions" and its rule's "kept.row_state"
    and "kept.head_state". Without a `capacity`, the tensors grow and shrink as they must.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        layer: int,
        batch: int,
        dtype: torch.dtype,
        device: torch.device | str,
        capacity: int | None = None,
    ) -> None:
        self.slots, self.layer = {slot.name: slot for slot in slots}, layer
        self.batch, self.dtype, self.device, self.capacity = batch, dtype, device, capacity
        self.tiers = slots[0]
        """It gives the window and the exact tokens of all the slots."""
        self.budget = slots[0].budget
        self.rule = self.budget.eviction() if self.budget else None
        self.exact_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
        self.length = 0
        """How many tokens it has been given."""
        self.tensors = self._allocated(self.tiers.rows(capacity or 0))

    def _allocated(self, rows: int) -> dict[str, Tensor]:
        def zeros(heads: int, rows: int, width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(self.batch, heads, rows, width, dtype=dtype, device=self.device)

        tensors = {}
        for name, slot in self.slots.items():
            exact = min(rows, slot.exact_rows)
            width, dtype = slot.width, getattr(torch, slot.own_dtype or "", self.dtype)
            if slot.format:
                width, dtype = format_named(slot.format).row_bytes(width), torch.uint8
            tensors[name] = zeros(slot.heads, rows - exact, width, dtype)
            tensors[f"{name}.exact"] = zeros(slot.heads, exact, slot.width, self.exact_dtype)
        if budget := self.budget:
            heads = self.tiers.heads
            tensors["kept.positions"] = zeros(heads, rows, 1, torch.int32)
            tensors["kept.row_state"] = zeros(heads, rows, budget.row_state, torch.float32)
            tensors["kept.head_state"] = zeros(heads, 1, budget.head_state, torch.float32)
        return tensors

    @property
    def count(self) -> int:
        """How many rows each head holds. Only the number of tokens decides that."""
        if not self.budget:
            return self.tiers.rows(self.length)
        since = self.length % self.budget.every
        return min(self.length - since, self.budget.survivors) + since

    @property
    def front(self) -> int:
        """How many of the first tokens a window stores for good."""
        return max(self.tiers.sinks, self.tiers.exact_sinks)

    def positions(self) -> Tensor:
        """Return each row's position, as [batch or 1, heads or 1, rows]."""
        if self.budget:
            return self.tensors["kept.positions"][:, :, : self.count, 0].long()
        index = torch.arange(self.count, device=self.device)[None, None]
        return torch.where(index < self.front, index, index + (self.length - self.count))

    def split(self, name: str) -> tuple[int, int, int]:
        """Return how many of a slot's rows are exact sinks, packed and recent."""
        exact = min(self.count, self.slots[name].exact_rows)
        sinks = min(exact, self.tiers.exact_sinks)
        return sinks, self.count - exact, exact - sinks

    def evicts(self, length: int, count: int) -> bool:
        """Return whether some of `count` rows must go, once `length` tokens are read."""
        budget = self.budget
        return bool(budget and length % budget.every == 0 and count > budget.survivors)

    def kept(self, rows: HeldRows, length: int, expired: Tensor | None = None) -> Tensor:
        """Return the indices of the rows that an eviction leaves."""
        budget, positions = self.budget, rows.positions
        assert budget
        assert self.rule
        protected = (positions < budget.sinks) | (positions >= length - budget.spare)
        with torch.no_grad(), torch.autocast(positions.device.type, enabled=False):
            return self.rule.kept(rows, budget.survivors, protected, expired)

    def advance(self, tokens: int) -> None:
        """Count more tokens. The caller then writes all the rows that stay."""
        self.length += tokens
        if self.capacity is None:
            frees = self.budget and self.budget.compresses
            self.tensors = self._allocated(self.count if frees else self.tiers.rows(self.length))

    def write(self, name: str, rows: Tensor) -> None:
        self.tensors[name][:, :, : rows.shape[2]] = rows.detach()

    def select(self, sequences: Tensor | slice) -> Self:
        """Return some of the sequences: a copy for their indices, and a view for a slice."""
        part = copy.copy(self)
        part.tensors = {name: tensor[sequences] for name, tensor in self.tensors.items()}
        part.batch = len(next(iter(part.tensors.values())))
        return part

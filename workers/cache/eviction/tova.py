"""TOVA (Oren et al., 2024) keeps the rows that the last query attended to most.

As in the paper, the attention is averaged over a layer's heads, so they all keep the same tokens.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from workers.cache.eviction.base import Eviction, HeldRows, Queries

if TYPE_CHECKING:
    from torch import Tensor


class Tova(Eviction):
    name = "tova"
    row_state = 1

    def observe(self, rows: HeldRows, queries: Queries) -> None:
        rows.row_state[..., 0] = queries.attention[..., -1, :].mean(dim=2)

    def score(self, rows: HeldRows) -> Tensor:
        attention = rows.row_state[..., 0]
        return attention.mean(dim=1, keepdim=True).expand_as(attention)

"""H2O (Zhang et al., 2023) keeps the rows that have received the most attention in all."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workers.cache.eviction.base import Eviction, HeldRows, Queries

if TYPE_CHECKING:
    from torch import Tensor


class H2O(Eviction):
    name = "h2o"
    row_state = 1

    def observe(self, rows: HeldRows, queries: Queries) -> None:
        rows.row_state[..., 0] += queries.attention.sum(dim=(2, 3))

    def score(self, rows: HeldRows) -> Tensor:
        return rows.row_state[..., 0]

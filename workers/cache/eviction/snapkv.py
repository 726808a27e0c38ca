"""SnapKV (Li et al., 2024) keeps the rows that the last queries attended to, and their neighbours.

The last queries are the `window` before an eviction, or all since the previous one, if fewer.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import PositiveInt

from workers.cache.eviction.base import Eviction, HeldRows, Queries

if TYPE_CHECKING:
    from torch import Tensor


class SnapKV(Eviction):
    name = "snapkv"
    row_state = 1
    window: PositiveInt = 32
    pooling: PositiveInt = 5

    def observe(self, rows: HeldRows, queries: Queries) -> None:
        since_eviction = queries.positions % queries.every
        rows.row_state.masked_fill_(since_eviction[0] == 0, 0)  # An `if` would wait for a GPU.
        last = since_eviction >= queries.every - self.window
        rows.row_state[..., 0] += (queries.attention.sum(dim=2) * last[:, None]).sum(dim=2)

    def score(self, rows: HeldRows) -> Tensor:
        from torch.nn.functional import avg_pool1d

        # The window's own rows get the most attention, and must not lend it to their neighbours.
        in_window = rows.positions > rows.positions[..., -1:] - self.window
        attention = rows.row_state[..., 0].masked_fill(in_window, 0)
        pooled = avg_pool1d(attention, self.pooling, stride=1, padding=self.pooling // 2)
        return pooled[..., : in_window.shape[-1]].masked_fill(in_window, float("inf"))

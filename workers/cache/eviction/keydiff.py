"""KeyDiff (Park et al., 2025) keeps the keys that point furthest from their mean direction."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workers.cache.eviction.base import Eviction, HeldRows

if TYPE_CHECKING:
    from torch import Tensor


class KeyDiff(Eviction):
    name = "keydiff"

    def score(self, rows: HeldRows) -> Tensor:
        from torch.nn.functional import normalize

        directions = normalize(rows.keys, dim=-1)
        return -(directions * directions.mean(dim=2, keepdim=True)).sum(dim=-1)

"""What one layer's attention is given in one pass: its columns of keys and values, and a mask."""

from collections.abc import Mapping

import torch
from torch import Tensor

from workers.cache.formats import CacheFormat
from workers.cache.reading import Reading
from workers.cache.tiers import TieredRows


def _by_query_head(x: Tensor, group: int) -> Tensor:
    return x.repeat_interleave(group, 1) if x.shape[1] > 1 else x


class View:
    """A `Reading` of one block. Its columns come as they are held, unless they are rearranged."""

    def __init__(self, held: TieredRows, time: int, forms: Mapping[str, CacheFormat]) -> None:
        self.reading, self.end = Reading(held, time, forms), held.length + time
        self.forms = {name: forms[name] for name, slot in held.slots.items() if slot.format}
        self._blocks = self.reading.blocks(time)
        self._block = next(self._blocks)
        assert self._block.queries.stop == time  # The backend ends a pass at each eviction.
        self._columns: Tensor | None = None
        self.positions = self._block.positions
        """[batch or 1, key heads or 1, columns]"""
        self.visible = self._block.visible
        """[batch or 1, key heads or 1, time, columns]"""

    def _arrange(self, columns: Tensor) -> None:
        self._columns = columns
        self.positions = self.positions.take_along_dim(columns, 2)
        self.visible = self.visible.take_along_dim(columns[:, :, None], 3)

    def align(self) -> None:
        """Put each row in the column of its position, for a model that counts the columns.

        A hidden row fills each gap. The queries must agree on each token's tier.
        """
        positions = self.positions
        places = positions.where(self.visible.any(2), self.end)
        own = torch.arange(positions.shape[2], device=positions.device).expand_as(places)
        columns = own.new_full((*places.shape[:2], self.end + 1), -1).scatter(2, places, own)
        self._arrange(columns[..., :-1].clamp(min=0))
        self.visible &= columns[:, :, None, :-1] >= 0
        self.positions = torch.arange(self.end, device=positions.device)[None, None]

    def shuffle(self, heads: int) -> None:
        """Give each head its own order, with a hidden copy of each row. It tests a model."""
        count, random = self.positions.shape[2], torch.Generator().manual_seed(0)
        order = torch.rand(1, heads, 2 * count, generator=random).argsort().to(self.visible.device)
        self._arrange(order % count)
        self.visible &= order[:, :, None] < count

    def append(self, name: str, new: Tensor) -> Tensor:
        rows = self.reading.append(name, new)
        return rows if self._columns is None else rows.take_along_dim(self._columns[..., None], 2)

    def narrowed(self, mask: Tensor | None, group: int, dtype: torch.dtype) -> Tensor:
        """Return the model's mask for these columns. Sinks stay in sight, even in a window layer.

        `mask` has a column for each position, and `group` query heads share a key head.
        """
        visible = _by_query_head(self.visible, group)
        if mask is None:  # Plain causal attention needs none in `sdpa`.
            return torch.zeros_like(visible, dtype=dtype).where(visible, -torch.inf)
        positions = _by_query_head(self.positions, group)[:, :, None]
        own = mask.take_along_dim(positions, 3)
        sinks = visible & (positions < self.reading.held.tiers.sinks)
        if mask.dtype == torch.bool:
            true_hides = ~mask[..., -1:, -1:]  # as in MPT. A token always sees itself.
            return ((own ^ true_hides) & visible | sinks) ^ true_hides
        hidden = torch.finfo(mask.dtype).min
        return own.where(~sinks | (own > hidden), 0).where(visible, hidden)

    def observe(self, query: Tensor, weights: Tensor) -> None:
        """Show the eviction rule the attention [batch, query heads, time, columns]."""
        if self._columns is not None:  # They were aligned.
            block, group = self._block, weights.shape[1] // self.reading.held.tiers.heads
            weights = weights.take_along_dim(_by_query_head(block.positions, group)[:, :, None], 3)
            weights = weights * _by_query_head(block.visible, group)
        self.reading.observe(self._block, query, weights)

    def finish(self) -> None:
        """Evict if that is due, and store the rows that stay."""
        next(self._blocks, None)
        self.reading.finish()

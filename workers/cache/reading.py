"""One pass of any number of tokens through a layer's tiers, with the evictions that fall in it.

A pass has a *column* for every row that the layer held and for every new token. After those comes
a second, 16-bit column for each token that is recent for some query. Queries go in blocks, and each
sees one column of a token, or none. So any split of a text into passes gives the same result.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.cache.eviction import HeldRows, Queries
from workers.cache.formats import CacheFormat
from workers.cache.tiers import TieredRows

QUERY_BLOCK = 256  # It bounds the masks and the attention weights that exist at once.


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """Index [batch, heads, rows, ...] with ascending rows [batch or 1, key heads or 1, count]."""
    if index.shape[2] == rows.shape[2]:
        return rows
    if index.shape[:2] == (1, 1):
        return rows.index_select(2, index[0, 0])
    if 1 < index.shape[1] < rows.shape[1]:
        index = index.repeat_interleave(rows.shape[1] // index.shape[1], 1)
    batch, heads = (torch.arange(size, device=rows.device) for size in rows.shape[:2])
    return rows[batch[:, None, None], heads[:, None], index]


def _joined(*rows: Tensor) -> Tensor:
    with torch.autocast(rows[0].device.type, enabled=False):  # On a CPU it cannot join float16.
        return torch.cat(rows, 2)


def in_window(queries: Tensor, positions: Tensor, window: int, sinks: int) -> Tensor:
    """Return whether each query [time] has each position [..., rows] in its window."""
    positions = positions[..., None, :]
    return (queries[:, None] - positions < window - sinks) | (positions < sinks)


@dataclass(frozen=True)
class Block:
    """Some consecutive queries of a pass, and the columns that any of them sees."""

    queries: slice
    columns: Tensor
    """[batch or 1, heads or 1, taken]. A query's visible ones are in the order of position."""
    positions: Tensor
    """The position of each of those columns."""
    visible: Tensor
    """[batch or 1, heads or 1, queries, taken]"""

    def take(self, rows: Tensor) -> Tensor:
        """Return its columns of what `append` returned, or of any map of each of those rows."""
        return _take(rows, self.columns)


class Reading:
    """Call `append` for each slot, attend in each of the `blocks`, and then `finish`."""

    def __init__(self, held: TieredRows, time: int, forms: Mapping[str, CacheFormat]) -> None:
        self.held, self._forms, self._start, self._time = held, forms, held.length, time
        self.queries = torch.arange(held.length, held.length + time, device=held.device)
        """The new tokens' positions."""
        old, tiers = held.positions(), held.tiers
        self._rows = old.shape[2] + time
        copies = min(self._rows - tiers.exact_sinks, tiers.recent + time - 1)
        self._copies = max(0, copies) if tiers.recent else 0
        own = torch.cat((old, self.queries.expand(*old.shape[:2], -1)), 2)
        self.positions = torch.cat((own, own[:, :, self._rows - self._copies :]), 2)
        """The position of each column, as [batch or 1, heads or 1, columns]."""
        self.read: dict[str, Tensor] = {}
        """What `append` returned, which is what a rule is shown."""
        self._stored: dict[str, tuple[Tensor, Tensor]] = {}
        self._alive = torch.arange(old.shape[2], device=held.device).expand_as(old)
        self._blocks: list[tuple[slice, Tensor]] = []
        self.is_read = False
        """Whether the blocks have been gone through, which decides the rows that stay."""
        if held.rule:
            self._row_state = held.tensors["kept.row_state"][:, :, : held.count]
            self._head_state = held.tensors["kept.head_state"][:, :, 0].clone()

    def append(self, name: str, new: Tensor) -> Tensor:
        """Take a slot's new rows, and return all its columns: [batch, heads, columns, width]."""
        held, slot = self.held, self.held.slots[name]
        form = self._forms[name] if slot.format else None
        (sinks, packed, recent), buffer = held.split(name), held.tensors[name]
        exact = new
        if slot.exact_rows:  # These are packed later, from their 16-bit copies.
            old = held.tensors[f"{name}.exact"][:, :, : sinks + recent]
            largest = torch.finfo(old.dtype).max
            exact = _joined(old, new.float().clamp(-largest, largest).to(old.dtype))
        codes = form.pack(exact) if form else exact.to(buffer.dtype)
        codes = _joined(codes[:, :, :sinks], buffer[:, :, :packed], codes[:, :, sinks:])
        rows = form.unpack(codes, slot.width) if form else codes
        rows = rows if slot.dtype else rows.to(new.dtype)
        if slot.exact_sinks or self._copies:
            first, source = slot.exact_sinks, exact.to(rows.dtype) if form else rows
            copies = source[:, :, source.shape[2] - self._copies :]
            rows = _joined(source[:, :, :first], rows[:, :, first:], copies)
        self._stored[name], self.read[name] = (codes, exact), rows
        return rows

    def blocks(self, size: int = QUERY_BLOCK) -> Iterator[Block]:
        """Yield blocks of up to `size` queries, and evict between them.

        A later call, such as that of a layer which borrows these rows, yields the same blocks.
        """
        if self.is_read:
            yield from (self._block(*each) for each in self._blocks)
            return
        budget, done = self.held.budget, 0
        while done < self._time:
            room = budget.every - (self._start + done) % budget.every if budget else size
            queries = slice(done, done := min(done + size, done + room, self._time))
            self._admit(queries)
            self._blocks.append((queries, self._alive))
            yield self._block(queries, self._alive)
            self._drop(self._start + done)
        self.is_read = True

    def _admit(self, queries: slice) -> None:
        new = self.queries[queries] + (self._rows - self._time - self._start)
        self._alive = torch.cat((self._alive, new.expand(*self._alive.shape[:2], -1)), 2)
        if self.held.rule:
            self._row_state = torch.nn.functional.pad(self._row_state, (0, 0, 0, len(new)))

    def _block(self, queries: slice, alive: Tensor) -> Block:
        tiers, own = self.held.tiers, self.queries[queries]
        last = self._copies - (self._time - queries.stop)
        first = max(0, last - len(own) - tiers.recent + 1)
        copies = self._rows + torch.arange(first, max(0, last), device=alive.device)
        columns = torch.cat((alive, copies.expand(*alive.shape[:2], -1)), 2)
        positions = self.positions.gather(2, columns)
        # Heads differ only in their older rows, which nothing but a window hides.
        compared = positions if tiers.limit else positions[:1, :1]
        distance = own[:, None] - compared[:, :, None]
        is_recent = (distance < tiers.recent) & (compared[:, :, None] >= tiers.exact_sinks)
        visible = (distance >= 0) & (is_recent == (columns[0, 0] >= self._rows))
        if tiers.limit:
            visible &= in_window(own, compared, tiers.limit, tiers.sinks)
        return Block(queries, columns, positions, visible)

    @property
    def observes(self) -> bool:
        """Whether the rule must be shown the attention of each block that `blocks` yields."""
        return bool(self.held.rule and self.held.rule.observes and not self.is_read)

    def observe(self, block: Block, query: Tensor, weights: Tensor) -> None:
        """Show the rule a block's scaled queries and their weights [batch, heads, time, taken]."""
        rule, budget, count = self.held.rule, self.held.budget, self._alive.shape[2]
        assert rule
        assert budget
        attention = weights[..., :count].to(torch.float32, copy=True)
        attention[..., 2 * count - weights.shape[-1] :] += weights[..., count:]
        groups = self.held.tiers.heads, -1
        vectors, attention = (torch.unflatten(x, 1, groups) for x in (query.float(), attention))
        queries = Queries(vectors, attention, self.queries[block.queries], budget.every)
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            rule.observe(self._shown(), queries)

    def _shown(self) -> HeldRows:
        """Recent rows are shown packed, since their tier differs from query to query."""
        first = next(iter(self.read.values()))
        keys, values = (
            _take(self.read.get(name, first), self._alive).float() for name in ("key", "value")
        )
        positions = self.positions.gather(2, self._alive)
        return HeldRows(keys, values, positions, self._row_state, self._head_state, self.held.layer)

    def _drop(self, length: int) -> None:
        """Let go of the rows that no later query sees, once `length` tokens are read."""
        held, alive = self.held, self._alive
        tiers, count = held.tiers, alive.shape[2]
        if not held.rule:
            if surplus := count - tiers.rows(length):
                self._alive = torch.cat(
                    (alive[..., : held.front], alive[..., held.front + surplus :]), 2
                )
        elif held.evicts(length, count):
            rows, expired = self._shown(), None
            if tiers.limit:
                following = alive.new_full((1,), length)
                expired = ~in_window(following, rows.positions, tiers.limit, tiers.sinks)[:, :, 0]
            kept = held.kept(rows, length, expired)
            self._alive, self._row_state = alive.gather(2, kept), _take(self._row_state, kept)

    def finish(self, store: bool = True) -> None:
        """Store the rows that stay, unless the pass keeps no cache, and let go of the others."""
        assert self.is_read
        held, stored = self.held, self._stored
        self._stored, self.read = {}, {}
        if not store:
            return
        held.advance(self._time)
        for name, (codes, exact) in stored.items():
            sinks, packed, recent = held.split(name)
            held.write(name, _take(codes, self._alive[:, :, sinks : sinks + packed]))
            ends = exact[:, :, :sinks], exact[:, :, exact.shape[2] - recent :]
            held.write(f"{name}.exact", _joined(*ends))
        if held.rule:
            held.write("kept.positions", self.positions.gather(2, self._alive)[..., None])
            held.write("kept.row_state", self._row_state)
            held.write("kept.head_state", self._head_state[:, :, None])

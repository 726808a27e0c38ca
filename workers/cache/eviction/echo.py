"""Echo keeps the rows that are being read, and those that would be read if their text came again.

KVzip (Kim et al., 2025) finds the second kind by having the model repeat its context. A row is
then read by queries like its own token's and the previous token's. Those two are at hand when the
row is written, so this rule needs no second pass, and never holds the whole context.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat

from workers.cache.eviction.base import Eviction, HeldRows, Queries

if TYPE_CHECKING:
    from torch import Tensor

DECAY = 0.5 ** (1 / 128)  # of the attention that a row has received, for each token
NEAR = 16  # Nearer queries read a row for its place, which says nothing about later ones.
HEADS = 4  # So many of a group's query heads are remembered.
SINKS = 4  # These rows are outliers, and would set every scale.
REACH = 2  # A row's echo is averaged with that of so many tokens on each side.
LEAD = 4  # So many tokens before a passage stay with it, since a question finds it by them.


class Echo(Eviction):
    name = "echo"
    row_state = 3
    reads_queries = True
    spared = 1 / 8
    weight: NonNegativeFloat = 0.02
    """The attention that one standard deviation of the echo is worth."""

    def head_state(self, width: int) -> int:
        """The last queries, each with the logarithm of its softmax's denominator."""
        return HEADS * (width + 1)

    def observe(self, rows: HeldRows, queries: Queries) -> None:
        import torch

        received, from_itself, from_previous = rows.row_state.unbind(-1)
        age = queries.positions[:, None] - rows.positions[:, :, None]  # [batch, heads, time, rows]
        attention, is_own = queries.attention.mean(2), (age == 0).float()
        shares = (1 - DECAY) * DECAY ** (queries.positions[-1] - queries.positions)
        received.mul_(DECAY ** len(shares)).add_(shares @ (attention * (age >= NEAR)))
        from_itself += (is_own * attention.clamp_min(1e-12).log()).sum(2)

        heads = torch.arange(HEADS, device=age.device) * queries.vectors.shape[2] // HEADS
        vectors = queries.vectors[:, :, heads]
        logits = (vectors @ rows.keys[:, :, None].mT).masked_fill(age[:, :, None] < 0, -torch.inf)
        asked = torch.cat((vectors, logits.logsumexp(-1, keepdim=True)), -1)
        last = torch.unflatten(rows.head_state, -1, (HEADS, 1, -1))
        previous = torch.cat((last, asked[..., :-1, :]), -2)
        foreseen = (previous[..., :-1] * (is_own @ rows.keys)[:, :, None]).sum(-1)
        from_previous += (is_own * (foreseen - previous[..., -1]).amax(2)[..., None]).sum(2)
        last.copy_(asked[..., -1:, :])

    def score(self, rows: HeldRows) -> Tensor:
        from torch.nn.functional import pad

        received, from_itself, from_previous = rows.row_state.unbind(-1)
        counted = (rows.positions >= SINKS).float()

        def standardised(x: Tensor) -> Tensor:
            count = counted.sum(-1, keepdim=True).clamp_min(1)
            centred = counted * (x - (counted * x).sum(-1, keepdim=True) / count)
            return centred * (centred.square().sum(-1, keepdim=True) / count + 1e-6).rsqrt()

        def around(x: Tensor, before: int, after: int) -> Tensor:
            """Return each row's neighbours in the text, with NaN for those that are gone."""
            near, places = (
                pad(each, (before, after), value=beyond).unfold(-1, before + after + 1, 1)
                for each, beyond in ((x, 0), (rows.positions, -2 * LEAD))
            )
            distance = places - rows.positions[..., None]
            return near.masked_fill((distance < -before) | (distance > after), float("nan"))

        echo = standardised(from_itself) + standardised(from_previous)
        for each in (rows.keys, rows.values):  # A query singles out an unusual row most easily.
            echo += standardised((each - each.mean(2, keepdim=True)).norm(dim=-1)) / 2
        echo = 0.1 * echo + 0.9 * around(echo, REACH, REACH).nanmean(-1)
        echo = 0.1 * echo + around(echo, 1, LEAD).nan_to_num(float("-inf")).amax(-1)
        readers = (rows.positions[..., -1:] - rows.positions - NEAR + 1).clamp_min(1)
        return received / (1 - DECAY**readers) + self.weight * echo

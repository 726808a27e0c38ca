"""Choosing the tokens that sparse attention reads, in plain torch."""

import torch
from torch import Tensor


def index_scores(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """Return the indexer's scores I_ts = Σ_j w_tj·ReLU(q_tj·k_s), in float32.

    query [batch, heads, time, dim], weights [batch, heads, time], keys [batch, 1, rows, dim]
    -> [batch, time, rows]
    """
    products = (query.flatten(1, 2) @ keys[:, 0].mT).view(*weights.shape, -1)
    return (products.relu().float() * weights[..., None].float()).sum(1)


def top_rows(scores: Tensor, visible: Tensor, count: int, ordered: bool = True) -> Tensor:
    """Return the `count` rows that score highest. Rows that are not visible come last.

    ReLU produces exact ties, which the later row must win. So each score's bits are packed into one
    integer with its row number, and no two of these integers are equal.
    """
    bits = (scores + 0.0).masked_fill(~visible, -torch.inf).view(torch.int32)  # -0.0 becomes 0.0
    ascending = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # The bits of negative floats sort in reverse.
    ranks = (ascending.long() << 32) + torch.arange(scores.shape[-1], device=scores.device)
    return ranks.topk(min(count, scores.shape[-1]), sorted=ordered).indices


def top_mask(scores: Tensor, visible: Tensor, count: int) -> Tensor:
    """Return the rows that `top_rows` chooses, as a mask."""
    if count >= scores.shape[-1]:
        return visible.expand_as(scores)
    rows = top_rows(scores, visible, count, ordered=False)
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, rows, True) & visible


def gather_rows(entries: Tensor, rows: Tensor) -> Tensor:
    """Take rows [batch, count] from entries [batch, heads, all rows, dim]."""
    index = rows[:, None, :, None].expand(-1, entries.shape[1], -1, entries.shape[-1])
    return entries.gather(2, index)

"""The baseline: each head keeps a uniform sample of the tokens so far.

A row's score is a hash of its layer, head and position, so it is the same in any pass or batch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from workers.cache.eviction.base import Eviction, HeldRows

if TYPE_CHECKING:
    from torch import Tensor


class Random(Eviction):
    name = "random"

    def score(self, rows: HeldRows) -> Tensor:
        import torch

        heads = torch.arange(rows.positions.shape[1], device=rows.positions.device)[:, None]
        return _hash(_hash(heads + (rows.layer << 16)) + rows.positions) >> 8  # exact in float32


def _hash(x: Tensor) -> Tensor:
    """Mix the low 32 bits of int64 numbers."""
    for _ in range(3):
        x = (x ^ (x >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return x

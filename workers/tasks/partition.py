"""Assigns each generated example to one split, where so few are possible that draws repeat."""

import hashlib
from collections.abc import Callable

import torch

from workers.tasks.base import Batch

_TENTHS = ("test", "validation", *["train"] * 8)


def _split_of(example: bytes) -> str:
    return _TENTHS[int.from_bytes(hashlib.sha256(example).digest()[:8]) % len(_TENTHS)]


def draw_from(split: str, draw: Callable[[], Batch]) -> Batch:
    """Return as many examples as one draw gives, whose inputs all belong to the split."""
    parts: list[Batch] = []
    while True:
        batch = draw()
        own = torch.tensor([_split_of(row.tobytes()) == split for row in batch[0].numpy()])
        parts.append(tuple(part[own] for part in batch))
        if sum(len(each[0]) for each in parts) >= len(own):
            return tuple(torch.cat(each)[: len(own)] for each in zip(*parts, strict=True))

"""The decode cache. Its tensors are allocated once, and each token writes its own rows."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from workers.cache.formats import format_named
from workers.cache.tiers import TieredRows
from workers.kernels.pages import zeros_on_huge_pages
from workers.spec.cache import CacheLayout, Slot


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the bytes behind some tensors. A view counts for its whole storage, but once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Cache:
    def __init__(
        self,
        layout: CacheLayout,
        batch: int,
        capacity: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        source_length: int = 0,
    ) -> None:
        self.layout, self.batch = layout, batch
        self.capacity = capacity
        self.length = 0

        def allocate(slot: Slot) -> Tensor:
            rows = source_length if slot.growth == "source" else slot.rows(capacity)
            width, kind = slot.width, getattr(torch, slot.own_dtype) if slot.own_dtype else dtype
            if slot.format:
                width, kind = format_named(slot.format).row_bytes(width), torch.uint8
            shape = batch, slot.heads, rows, width
            if str(device) == "cpu":
                return zeros_on_huge_pages(shape, kind)
            return torch.zeros(shape, dtype=kind, device=device)

        self.tiers = {
            number: TieredRows(slots, number, batch, dtype, device, capacity)
            for number, slots in layout.tiered().items()
        }
        """The rows of each layer that has exact tokens or evicts. `layers` has the other slots."""
        self.layers = [
            {
                slot.name: allocate(slot)
                for slot in layer
                if not (slot.layers_back or (number in self.tiers and slot.holds_tokens))
            }
            for number, layer in enumerate(layout.layers)
        ]

    @property
    def tensors(self) -> list[Tensor]:
        layers = [*self.layers, *(held.tensors for held in self.tiers.values())]
        return [tensor for layer in layers for tensor in layer.values()]

    def measured_bytes(self) -> int:
        return storage_bytes(self.tensors)

    def split(self, size: int) -> list["Cache"]:
        """Return views of up to `size` sequences each. Each keeps its own count of the length."""
        parts = []
        for start in range(0, self.batch, size):
            parts.append(part := copy.copy(self))
            part.batch = min(size, self.batch - start)
            part.layers = [
                {name: tensor[start : start + size] for name, tensor in layer.items()}
                for layer in self.layers
            ]
            part.tiers = {n: e.select(slice(start, start + size)) for n, e in self.tiers.items()}
        return parts

    def advance(self, tokens: int) -> int:
        """Claim the next positions, and return the first."""
        start = self.length
        if start + tokens > self.capacity:
            raise ValueError(f"{start + tokens} tokens do not fit a cache for {self.capacity}")
        self.length += tokens
        for held in self.tiers.values():
            held.length = start
        return start

    def clear(self) -> None:
        self.length = 0
        for tensor in self.tensors:
            tensor.zero_()

"""The cache that a `transformers` model is given in a pass. It holds what a layout says."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from workers.backends.view import View
from workers.cache.formats import KeyOrder
from workers.cache.tiers import TieredRows
from workers.errors import InputError
from workers.model.cache import storage_bytes
from workers.spec.cache import CacheLayout, Slot

Watch = Callable[[int, str, Tensor], Tensor]


class OutOfReachError(InputError):
    """A model does not use its cache in the way that a layout or a method needs."""


def tensors_in(holder: object) -> Iterator[Tensor]:
    """Yield the tensors in a cache of any class, apart from its counters."""
    if isinstance(holder, Tensor):
        yield from [holder] if holder.dim() else []
    elif isinstance(holder, dict | list | tuple):
        for each in holder.values() if isinstance(holder, dict) else holder:
            yield from tensors_in(each)
    elif hasattr(holder, "__dict__") and not callable(holder):
        yield from tensors_in(vars(holder))


def stores_tokens(slot: Slot) -> bool:
    """An index that pools tokens has a type of its own, and stays in the model's own cache."""
    return slot.can_be_packed and not slot.layers_back


class PackedCache(DynamicCache):
    """Takes the rows of tokens. Recurrent states stay in the layers of the model's own cache."""

    def __init__(
        self, own: DynamicCache, layout: CacheLayout, order: KeyOrder, capacity: int
    ) -> None:
        vars(self).update(vars(own))
        self.layout, self.order, self.capacity = layout, order, capacity
        self._lengths = {n: 0 for n, e in enumerate(layout.layers) if any(map(stores_tokens, e))}
        self.rows: dict[int, TieredRows] = {}
        """Each layer's rows, from its first pass on. They grow with the text."""
        self.views: dict[int, View] = {}
        """Those of the present pass that some layer will still read."""
        self.text: Tensor | None = None
        """The tokens so far, if the model must read them again for each pass."""
        self.frequencies: list[list[float]] | None = None
        """Those of RoPE with which its keys were rotated, if they depend on the text's length."""
        self.watch: Watch = lambda _layer, _slot, rows: rows
        """It is given what attention is about to read from a layer's slot, and may replace it."""
        self.keys_from_values: Callable[[Tensor], Tensor] | None = None

    def measured_bytes(self) -> int:
        return storage_bytes(tensors_in(self))

    def select(self, sequences: list[int]) -> None:
        """Keep these sequences, in this order."""
        index, rows, self.rows = torch.tensor(sequences), self.rows, {}
        for state in {id(each): each for each in tensors_in(self)}.values():
            state.data = state[index]
        self.rows = {layer: rows.pop(layer).select(index) for layer in list(rows)}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if not self._lengths:
            return int(super().get_seq_length(layer_idx))
        return self._lengths.get(layer_idx, self._lengths[min(self._lengths)])

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Have the model make its masks with a column for each position."""
        return self.get_seq_length(layer_idx) + query_length, 0

    def reordered(self, keys: Tensor, inverse: bool = False) -> Tensor:
        """Put the channels of keys or queries in the order in which they are cached, or back."""
        if not self.order.paired:
            return keys
        return torch.unflatten(keys, -1, (-1, 2) if inverse else (2, -1)).mT.flatten(-2)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx not in self.views:
            raise OutOfReachError(f"layer {layer_idx} does not use its cache as was planned")
        names, self._lengths[layer_idx] = self.rows[layer_idx].slots, self.views[layer_idx].end
        if "latent" in names and key_states.shape[:3] == value_states.shape[:3]:
            joined = torch.cat((key_states, value_states), -1)  # the latent and the rotary key
            rows = self._append(layer_idx, "latent", joined)
            return rows[..., : key_states.shape[-1]], rows[..., key_states.shape[-1] :]
        if self.keys_from_values and "value" not in names:
            values = self._append(layer_idx, "key", value_states)
            return self.keys_from_values(values), values
        keys = self._append(layer_idx, "key", self.reordered(key_states))
        return self.reordered(keys, inverse=True), self._append(layer_idx, "value", value_states)

    def update_compressed_states(self, states: Tensor, layer_idx: int, *a: Any, **k: Any) -> Tensor:
        if any(slot.name == "index" and slot.dtype for slot in self.layout.layers[layer_idx]):
            return super().update_compressed_states(states, layer_idx, *a, **k)
        return self._append(layer_idx, "index", states[:, None])[:, 0]

    def _append(self, layer: int, name: str, new: Tensor) -> Tensor:
        slot = self.rows[layer].slots.get(name)
        if slot is None or new.shape[1::2] != (slot.heads, slot.width):
            raise OutOfReachError(
                f"layer {layer} caches a {name} of shape {[*new.shape[1::2]]} for each token, "
                "which is not what was planned for it"
            )
        return self.watch(layer, name, self.views[layer].append(name, new))

    def resize_convolutions(self, spare: bool) -> None:
        """Add or drop the oldest column of each convolution, which is stored but never read."""
        for layer, slots in zip(self.layers, self.layout.layers, strict=False):
            states = getattr(layer, "conv_states", {})
            needed = sum(slot.width * slot.rows(0) for slot in slots if slot.name == "conv")
            held = {index: state for index, state in states.items() if state is not None}
            has_spare = needed and needed == sum(e[0, :, 1:].numel() for e in held.values())
            for index, state in held.items():
                if spare:
                    missing = vars(layer)["conv_kernel_size"][index] - state.shape[-1]
                    states[index] = F.pad(state, (missing, 0))
                elif has_spare:
                    states[index] = state[..., 1:].clone()

"""A `transformers` cache that holds what a layout says: packed rows, and only those of a window.

Attention gets each row back at its own position, with zeros for those that were dropped. So masks,
ALiBi and other relative biases stay the model's own, and `attention.py` only hides the zeros.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from workers.cache.formats import CacheFormat, KeyOrder
from workers.errors import InputError
from workers.model.cache import storage_bytes
from workers.spec.cache import CacheLayout, Slot

# Our own backend loads these families too, with each key's rotated pairs side by side.
PAIRED_FAMILIES = "llama", "ministral", "mistral", "qwen2", "qwen3"
Forms = dict[tuple[int, str], CacheFormat]  # by layer and slot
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


@dataclass
class Rows:
    """One slot's rows as they are stored: [batch, heads, rows, bytes or width], oldest first."""

    slot: Slot
    order: KeyOrder
    form: CacheFormat | None
    held: Tensor | None = None
    length: int = 0
    """How many tokens it has been given."""

    def reordered(self, rows: Tensor, inverse: bool = False) -> Tensor:
        """Put channels in the order in which the format rounds them, or back."""
        if self.slot.name != "key" or not self.order.paired:
            return rows
        return torch.unflatten(rows, -1, (-1, 2) if inverse else (2, -1)).mT.flatten(-2)

    def append(self, new: Tensor, first: int) -> Tensor:
        """Store new rows, and return a row for each position from `first` on."""
        form, limit, sinks = self.form, self.slot.limit, self.slot.sinks
        stored = form.pack(self.reordered(new)) if form else self.reordered(new)
        self.held = rows = torch.cat([stored] if self.held is None else [self.held, stored], 2)
        self.length += new.shape[2]
        if limit and rows.shape[2] > limit:
            self.held = torch.cat((rows[:, :, :sinks], rows[:, :, sinks - limit :]), 2)
        if form:
            rows = form.unpack(rows, self.slot.width).to(new.dtype)
        gap = self.length - rows.shape[2] - first
        if gap <= 0:
            return rows[:, :, -gap:]
        return torch.cat((rows[:, :, :sinks], F.pad(rows[:, :, sinks:], (0, 0, gap, 0))), 2)


class PackedCache(DynamicCache):
    """Takes the rows of tokens. Recurrent states stay in the layers of the model's own cache."""

    def __init__(
        self, own: DynamicCache, layout: CacheLayout, order: KeyOrder, forms: Forms, capacity: int
    ) -> None:
        vars(self).update(vars(own))
        self.layout, self.capacity = layout, capacity
        self.rows = {
            number: rows
            for number, slots in enumerate(layout.layers)
            if (
                rows := {
                    s.name: Rows(s, order, forms.get((number, s.name)))
                    for s in slots
                    if stores_tokens(s)
                }
            )
        }
        self.text: Tensor | None = None
        """The tokens so far, if the model must read them again for each pass."""
        self.watch: Watch = lambda _layer, _slot, rows: rows
        """It is given what attention is about to read from a layer's slot, and may replace it."""
        self.keys_from_values: Callable[[Tensor], Tensor] | None = None
        # A window layer reads only its last rows, unless sinks make it see the start as well.
        sliding = [number for number, is_sliding in enumerate(own.is_sliding) if is_sliding]
        windows: dict[int, int] = {n: vars(self.layers[n])["sliding_window"] for n in sliding}
        fits = len(self.layers) >= len(layout.layers) and all(
            slot.limit and slot.limit <= windows[number] and not slot.sinks
            for number, slots in enumerate(layout.layers)
            for slot in slots
            if number in windows and slot.growth != "fixed"
        )
        self._spans = windows if fits else {}

    def measured_bytes(self) -> int:
        return storage_bytes(tensors_in(self))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if not self.rows:
            return int(super().get_seq_length(layer_idx))
        rows = self.rows.get(layer_idx) or self.rows[min(self.rows)]
        return next(iter(rows.values())).length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Return how many rows a layer will read, and the position of the first."""
        length = self.get_seq_length(layer_idx)
        first = max(0, length + 1 - self._spans.get(layer_idx, length + 1))
        return length + query_length - first, first

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        names, first = self.rows.get(layer_idx, {}), self.get_mask_sizes(0, layer_idx)[1]
        if "latent" in names and key_states.shape[:3] == value_states.shape[:3]:
            joined = torch.cat((key_states, value_states), -1)  # the latent and the rotary key
            rows = self._append(layer_idx, "latent", joined, first)
            return rows[..., : key_states.shape[-1]], rows[..., key_states.shape[-1] :]
        if self.keys_from_values and "value" not in names:
            values = self._append(layer_idx, "key", value_states, first)
            return self.keys_from_values(values), values
        keys = self._append(layer_idx, "key", key_states, first)
        return keys, self._append(layer_idx, "value", value_states, first)

    def update_compressed_states(self, states: Tensor, layer_idx: int, *a: Any, **k: Any) -> Tensor:
        if (index := self.rows[layer_idx].get("index")) and index.slot.dtype:  # it pools tokens
            return super().update_compressed_states(states, layer_idx, *a, **k)
        return self._append(layer_idx, "index", states[:, None], 0)[:, 0]

    def _append(self, layer: int, name: str, new: Tensor, first: int) -> Tensor:
        rows = self.rows.get(layer, {}).get(name)
        if rows is None or new.shape[1::2] != (rows.slot.heads, rows.slot.width):
            raise OutOfReachError(
                f"layer {layer} caches a {name} of shape {[*new.shape[1::2]]} for each token, "
                "which is not what was planned for it"
            )
        return rows.reordered(self.watch(layer, name, rows.append(new, first)), inverse=True)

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


def stores_tokens(slot: Slot) -> bool:
    return slot.growth != "fixed" and not slot.layers_back

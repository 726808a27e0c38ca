"""Takes nothing about a family on trust, but runs a few short passes before anything is scored.

They show that the model is causal, that attention reads the rows that each layer's cache returns,
and that it sees none that a window, a tier or an eviction hides. They also find how many tokens a
pass may take, and whether the rows may come in any order.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from workers.backends.packed_cache import OutOfReachError, PackedCache, stores_tokens, tensors_in
from workers.backends.tracing import TOKENS
from workers.devices.hardware import is_out_of_memory
from workers.errors import InputError, headline
from workers.spec.cache import Budget, CacheLayout, Slot

if TYPE_CHECKING:
    from workers.backends.transformers import TransformersBackend


def _plain(slot: Slot) -> Slot:
    names = {"name", "width", "heads", "reads", "float32", "dtype", "layers_back"}
    return Slot(**slot.model_dump(include=names))


def _narrow(slot: Slot) -> Slot:
    """Return a slot that drops or packs most rows of the sample."""
    window = {"limit": min(slot.limit, 3), "sinks": min(slot.sinks, 1)} if slot.limit else {}
    # The heads must keep different rows, or one could read another's unnoticed.
    budget = slot.budget and Budget(keep=6, every=2, sinks=1, spare=1, rule="random")
    exact = {"recent": min(slot.recent, 1), "exact_sinks": min(slot.exact_sinks, 1)}
    return slot.replace(**window, **exact, budget=budget)


class Proofs:
    def __init__(self, backend: "TransformersBackend", tokens: Tensor) -> None:
        self._backend, self._tokens = backend, tokens
        self._is_coarse = any(each.itemsize < 4 for each in backend.module.parameters())

    def run(self, logits: Tensor) -> None:
        """Set the backend up, or raise an `InputError`. `logits` are the model's own."""
        backend, slots = self._backend, self._backend.layout.slots
        whole = backend.one_pass(self._tokens, None)
        if not self._agree(backend.logits(whole[0]), logits[0]):
            raise OutOfReachError("its logits do not come from its output layer alone")
        self._find_step(whole)
        hides = any(slot.growth == "window" or slot.is_tiered for slot in slots)
        if hides:
            backend.attention.aligns = not self._takes_any_order(whole)
        needs_parts = (e.budget or (e.recent and backend.attention.aligns) for e in slots)
        if not backend.step and any(needs_parts):
            raise OutOfReachError(
                "this method needs passes that go on from a cache, and it has none"
            )
        try:
            self._prove_rows()
            if hides:
                self._prove_hiding()
        except Exception as error:  # A model's class or a plug-in may raise anything.
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            cause = headline(f"{type(error).__name__}: {error}")
            raise OutOfReachError(f"it fails with this cache ({cause})") from error

    def _new_cache(self, changed: Callable[[Slot], Slot]) -> PackedCache:
        layers = self._backend.layout.layers
        slots = tuple(tuple(changed(e) if e.holds_tokens else e for e in each) for each in layers)
        return self._backend.new_cache(1, TOKENS, CacheLayout(layers=slots))

    def _read(self, tokens: Tensor, cache: PackedCache) -> Tensor:
        """Go on from the cache, even where the backend would read the whole text again."""
        backend = self._backend
        return backend.features(tokens, cache) if backend.step else backend.one_pass(tokens, cache)

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        """Compare a typical token, since rounding may send a single one to other experts."""
        errors = (found - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
        # Rounding alone moves Pythia's features by 2e-5 of their size, and in bfloat16 by 0.04.
        return bool(errors.median() < (0.2 if self._is_coarse else 1e-3))

    def _find_step(self, whole: Tensor) -> None:
        """Find the longest step with which a text in parts gives what the model gives at once."""
        backend = self._backend
        # Mamba goes on from its state only one token at a time, and RWKV takes no cache.
        for step in backend.step, 1, None:
            backend.step = step
            with suppress(Exception) if step else nullcontext():
                if self._goes_on(whole):
                    return
        raise OutOfReachError("it is not causal, since later tokens change its predictions")

    def _goes_on(self, whole: Tensor) -> bool:
        backend, cache = self._backend, self._new_cache(_plain)
        for part in slice(0, -6), slice(-6, -1), slice(-1, None):
            if not self._agree(backend.features(self._tokens[:, part], cache), whole[:, part]):
                return False
        if not backend.step or all(slot.name != "state" for slot in backend.layout.slots):
            return True
        # In 16 bits a lost state could pass for rounding, but a spoilt one must spoil the result.
        states = [getattr(layer, "recurrent_states", ()) for layer in cache.layers]
        for state in tensors_in([states, getattr(cache, "linear_cache", ())]):
            state.fill_(torch.nan)
        return not backend.features(self._tokens[:, :2], cache).isfinite().all()

    def _takes_any_order(self, whole: Tensor) -> bool:
        """Shuffle each layer's rows, and compare its output at once, before rounding builds up."""
        attention, slots = self._backend.attention, self._backend.layout.slots
        attention.shuffled_heads = max(slot.heads if slot.budget else 1 for slot in slots)
        try:
            found = self._backend.one_pass(self._tokens, self._new_cache(_plain))
        except Exception:  # ALiBi, for one, has only as many columns as the text has tokens.
            return False
        finally:
            attention.shuffled_heads = 0
        tolerance = 0.01 if self._is_coarse else 1e-4
        return attention.shuffled_error < tolerance and self._agree(found, whole)

    def _prove_rows(self) -> None:
        """Spoil the rows of one layer at a time. That must spoil the result."""

        def spoil(target: int, layer: int, name: str, rows: Tensor) -> Tensor:
            slot = cache.rows[layer].slots[name]
            is_changed = layer == target and name != "index" and (slot.format or slot.budget)
            return rows * torch.nan if is_changed else rows

        for layer, slots in enumerate(self._backend.layout.layers):
            if any((slot.format or slot.budget) and stores_tokens(slot) for slot in slots):
                cache = self._backend.new_cache(1, TOKENS)
                cache.watch = partial(spoil, layer)
                if self._read(self._tokens[:, :2], cache).isfinite().all():
                    raise OutOfReachError(f"the method has no effect on layer {layer}")

    def _prove_hiding(self) -> None:
        """Narrow the method to a few rows, and put noise in the hidden columns. None may show."""

        def fill(loudness: float, layer: int, name: str, rows: Tensor) -> Tensor:
            noise = torch.arange(rows.numel()).sin().view(rows.shape).to(rows)
            noise *= 0.01 if rows.dtype == torch.float16 else 1  # whose scores would overflow
            return rows.where(cache.views[layer].visible.any(2)[..., None], loudness * noise)

        found = []
        for loudness in 0, 1000:
            self._read(self._tokens[:, :-2], cache := self._new_cache(_narrow))
            cache.watch = partial(fill, loudness)
            found.append(self._read(self._tokens[:, -2:], cache))
        if not self._agree(*found):
            raise OutOfReachError("some of its layers see the tokens that the method hides")

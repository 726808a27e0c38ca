"""The backend for any causal language model of `transformers`, with our cache inside it.

It takes nothing about a family on trust. A few short passes show that the model is causal, that
attention reads each layer's rounded rows, and that it sees nothing outside a window.
"""

from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from workers.backends.attention import Attention, parameters_of
from workers.backends.packed_cache import (
    PAIRED_FAMILIES,
    OutOfReachError,
    PackedCache,
    Watch,
    stores_tokens,
    tensors_in,
)
from workers.backends.protocol import Backend
from workers.backends.tracing import TOKENS, Trace, empty_cache, sample_tokens
from workers.backends.wrapping import Forward, Intercepted, wrapped
from workers.cache.formats.base import KeyOrder, Matrices
from workers.errors import located
from workers.model.decoder import WIDENED_WEIGHTS
from workers.spec.cache import CacheLayout

PASS_TOKENS = 512  # A pass holds attention scores of this many tokens by the context.
_UNCHANGED = {"format": None, "growth": "token", "limit": None, "sinks": 0}


class _ReachedOutputError(Exception):
    """Ends a pass before the output layer, whose input is its argument."""


def _stop(_: nn.Module, __: Forward, features: Tensor) -> None:
    raise _ReachedOutputError(features)


def _in_float32(linear: Forward, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype == torch.float32:
        return F.linear(x.float(), weight, bias)
    parts = weight.split(WIDENED_WEIGHTS // weight.shape[1])
    product = torch.cat([linear(x.float(), part.float()) for part in parts], dim=-1)
    return product if bias is None else product + bias


class TransformersBackend(Backend):
    """Runs `model` with the cache that `layout` describes, or raises an `InputError`.

    The model has `eager` or `sdpa` attention, and may lie on several devices.
    """

    module: PreTrainedModel

    def __init__(
        self, model: PreTrainedModel, layout: CacheLayout, matrices: Matrices | None = None
    ) -> None:
        self.module, self.layout = model.eval(), layout
        family = model.config.get_text_config(decoder=True).model_type
        self._order = KeyOrder(family, paired=family in PAIRED_FAMILIES)
        self._forms = {
            (number, slot.name): form.for_layer(number, {} if matrices is None else matrices)
            for number, slots in enumerate(layout.layers)
            for slot in filter(stores_tokens, slots)
            if (form := slot.form(self._order))
        }
        self.embedding = model.get_input_embeddings()
        # Rounding alone moves Pythia's features by 2e-5 of their size, and in bfloat16 by 0.04.
        self._tolerance = 0.2 if any(e.itemsize < 4 for e in model.parameters()) else 1e-3
        tokens = sample_tokens(model)
        self.device = tokens.device
        with located(f"{model.config.model_type} cannot be scored"), torch.no_grad():
            self._trace = trace = Trace(model, tokens)
            self.vocab = trace.logits.shape[-1]
            self._attention = Attention(model, trace.attention_kinds, self._order_of_layers())
            self._cache_kind = type("PackedCache", (PackedCache, trace.cache_kind), {})
            self._step: int | None = PASS_TOKENS
            """The most tokens with which the model can go on from a cache, if it can at all."""
            self._check_as_released(tokens)
            self._prove_formats(tokens[:, :2])
            self._prove_windows(tokens)

    def new_cache(self, batch: int, capacity: int) -> PackedCache:
        """Frequencies of RoPE that depend on a text's length are those for `capacity` tokens."""
        return self._new_cache(self.layout, capacity)

    @torch.no_grad()
    def features(self, tokens: Tensor, cache: PackedCache | None = None) -> Tensor:
        if cache is None:
            cache = self.new_cache(*tokens.shape)
        if self._step:
            is_whole = self._step == 1 and not cache.get_seq_length()
            parts = [tokens] if is_whole else tokens.split(self._step, 1)
            return torch.cat([self._pass(part, cache) for part in parts], 1)
        text = tokens if cache.text is None else torch.cat((cache.text, tokens), 1)
        vars(cache).update(vars(self._new_cache(cache.layout, cache.capacity)), text=text)
        return self._pass(text, cache if cache.rows else None)[:, -tokens.shape[1] :]

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        """Run the model without its layers, so that it scales or caps the logits itself."""

        def output_layer(_: nn.Module, forward: Forward, x: Tensor) -> Any:
            with Intercepted(["linear"], _in_float32):
                return forward(features[None].to(x.device, torch.float32))

        trace = self._trace
        with (
            wrapped(trace.outputs, lambda body, *_, **__: trace.outputs[body]),
            wrapped([trace.head], output_layer),
        ):
            logits: Tensor = self.module(input_ids=trace.tokens, use_cache=False).logits
        return logits[0].to(self.device, torch.float32)

    def watched(self, tokens: Tensor, positions: Tensor, watch: Watch) -> Tensor:
        """Return the logits [time, vocab] of one pass with gradients, from an empty cache.

        Attention reads what `watch` makes of each slot's rows.
        """
        cache = self.new_cache(1, int(positions[-1]) + 1)
        cache.watch, given = watch, {"input_ids": tokens.to(self.device)}
        if "position_ids" in parameters_of(type(self.module).forward):
            given["position_ids"] = positions[None].to(self.device)
        with torch.enable_grad(), self._attention.reading(cache, tokens.shape[1]):
            logits: Tensor = self.module(**given, cache=cache, use_cache=bool(self._step)).logits
            return logits[0].float()

    def _new_cache(self, layout: CacheLayout, capacity: int) -> PackedCache:
        own: DynamicCache = empty_cache(self.module, self._trace.cache_kind)
        forms = self._forms if any(slot.format for slot in layout.slots) else {}
        cache: PackedCache = self._cache_kind(own, layout, self._order, forms, capacity)
        return cache

    def _pass(self, tokens: Tensor, cache: PackedCache | None) -> Tensor:
        tokens = tokens.to(self.device)
        given: dict[str, Any] = {"use_cache": False}
        with ExitStack() as stack:
            stack.enter_context(wrapped([self._trace.head], _stop))
            if cache is not None:
                positions = stack.enter_context(self._attention.reading(cache, tokens.shape[1]))
                given = {"use_cache": bool(self._step), "cache": cache}
                if self.module.config.model_type == "bamba":  # It would start each pass at 0.
                    given["position_ids"] = positions[None].to(self.device)
            try:
                self.module(input_ids=tokens, **given)
            except _ReachedOutputError as reached:
                if reached.args[0].shape[:-1] == tokens.shape:
                    return torch.as_tensor(reached.args[0], device=self.device)
        raise OutOfReachError("its output layer does not take one row for each token")

    def _order_of_layers(self) -> list[int]:
        layers, order = list(enumerate(self.layout.layers)), [*self._trace.rows]
        planned = {number for number, slots in layers if any(map(stores_tokens, slots))}
        if differing := planned ^ {*order}:
            raise OutOfReachError(f"layer {min(differing)} does not use its cache as was planned")
        borrowing = [number for number, slots in layers if any(e.layers_back for e in slots)]
        return sorted({*order, *borrowing}) if borrowing else order

    def _with_slots(self, changes: Forward) -> CacheLayout:
        layers = tuple(tuple(e.replace(**changes(e)) for e in each) for each in self.layout.layers)
        return CacheLayout(layers=layers)

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        """Compare a typical token, since rounding may send a single one to other experts."""
        errors = (found - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
        return bool(errors.median() < self._tolerance)

    def _check_as_released(self, tokens: Tensor) -> None:
        """Find the longest step with which a text in parts gives what the model gives at once."""
        whole = self._pass(tokens, None)
        if not self._agree(self.logits(whole[0]), self._trace.logits[0]):
            raise OutOfReachError("its logits do not come from its output layer alone")
        plain = self._with_slots(lambda slot: _UNCHANGED if slot.growth != "fixed" else {})
        # Mamba goes on from its state only one token at a time, and RWKV takes no cache.
        for self._step in PASS_TOKENS, 1, None:
            with suppress(Exception) if self._step else nullcontext():
                if self._goes_on(tokens, whole, self._new_cache(plain, TOKENS)):
                    return
        raise OutOfReachError("it is not causal, since later tokens change its predictions")

    def _goes_on(self, tokens: Tensor, whole: Tensor, cache: PackedCache) -> bool:
        for part in slice(0, -6), slice(-6, -1), slice(-1, None):
            if not self._agree(self.features(tokens[:, part], cache), whole[:, part]):
                return False
        if not self._step or all(slot.name != "state" for slot in self.layout.slots):
            return True
        # In 16 bits a lost state could pass for rounding, but a spoilt one must spoil the result.
        states = [getattr(layer, "recurrent_states", ()) for layer in cache.layers]
        for state in tensors_in([states, getattr(cache, "linear_cache", ())]):
            state.fill_(torch.nan)
        return not self.features(tokens[:, :2], cache).isfinite().all()

    def _prove_formats(self, tokens: Tensor) -> None:
        """Spoil the packed rows of one layer at a time. That must spoil the result."""

        def spoil(target: int, layer: int, name: str, rows: Tensor) -> Tensor:
            is_packed = layer == target and name != "index" and cache.rows[layer][name].form
            return rows * torch.nan if is_packed else rows

        for layer, slots in enumerate(self.layout.layers):
            if any(slot.format and stores_tokens(slot) for slot in slots):
                cache = self.new_cache(*tokens.shape)
                cache.watch = partial(spoil, layer)
                if self._pass(tokens, cache).isfinite().all():
                    raise OutOfReachError(f"a format has no effect on layer {layer}")

    def _prove_windows(self, tokens: Tensor) -> None:
        """Narrow each window to two rows, and put noise where rows were dropped. None may show."""
        if not any(slot.growth == "window" for slot in self.layout.slots):
            return
        narrow = self._with_slots(
            lambda slot: (
                {"limit": min(slot.rows(2), 2), "sinks": min(slot.sinks, 1)}
                if slot.growth == "window"
                else {}
            )
        )

        def fill(loudness: float, layer: int, name: str, rows: Tensor) -> Tensor:
            if cache.rows[layer][name].slot.limit:
                dropped = rows[:, :, 1 - TOKENS : -4]
                noise = torch.arange(dropped.numel()).sin().view(dropped.shape)
                dropped.copy_(loudness * noise)
            return rows

        found = []
        for loudness in 0, 1000:
            self._pass(tokens[:, :-2], cache := self._new_cache(narrow, TOKENS))
            cache.watch = partial(fill, loudness)
            found.append(self._pass(tokens[:, -2:], cache))
        if not self._agree(*found):
            raise OutOfReachError("a window has no effect on some of its layers")

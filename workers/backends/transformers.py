"""The backend for any causal language model of `transformers`, with our cache inside it."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from workers.backends.attention import Attention, parameters_of
from workers.backends.packed_cache import OutOfReachError, PackedCache, Watch, stores_tokens
from workers.backends.proofs import Proofs
from workers.backends.protocol import Backend
from workers.backends.tracing import Trace, empty_cache, sample_tokens
from workers.backends.wrapping import Forward, Intercepted, wrapped
from workers.cache.formats.base import KeyOrder, Matrices
from workers.errors import located
from workers.model.decoder import WIDENED_WEIGHTS
from workers.spec.cache import CacheLayout

# With a window, the first pass of Mamba's hybrids still holds a mask of context × context.
PASS_TOKENS = 512  # A pass holds attention scores of this many tokens by the context.
# Our own backend loads these families too, with each key's rotated pairs side by side.
PAIRED_FAMILIES = "llama", "ministral", "mistral", "qwen2", "qwen3"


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


def _order_of_layers(layout: CacheLayout, trace: Trace) -> list[int]:
    layers, order = list(enumerate(layout.layers)), [*trace.rows]
    planned = {number for number, slots in layers if any(map(stores_tokens, slots))}
    if differing := planned ^ {*order}:
        raise OutOfReachError(f"layer {min(differing)} does not use its cache as was planned")
    borrowing = [number for number, slots in layers if any(e.layers_back for e in slots)]
    return sorted({*order, *borrowing}) if borrowing else order


class TransformersBackend(Backend):
    """Runs `model` with the cache that `layout` describes, or raises an `InputError`.

    The model has `eager` or `sdpa` attention, and may lie on several devices.
    """

    module: PreTrainedModel

    def __init__(
        self, model: PreTrainedModel, layout: CacheLayout, matrices: Matrices | None = None
    ) -> None:
        self.module, self.layout = model.eval(), layout
        self.embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        family = model.config.get_text_config(decoder=True).model_type
        self._order = KeyOrder(family, paired=family in PAIRED_FAMILIES)
        forms = {
            number: {
                slot.name: form.for_layer(number, {} if matrices is None else matrices)
                for slot in filter(stores_tokens, slots)
                if (form := slot.form(self._order))
            }
            for number, slots in enumerate(layout.layers)
        }
        self._sample = sample_tokens(model)
        self.device = self._sample.device
        self.step: int | None = PASS_TOKENS
        """The most tokens with which the model can go on from a cache, if it can at all."""
        with located(f"{model.config.model_type} cannot be scored"), torch.no_grad():
            trace = Trace(model, self._sample)
            order, self.vocab = _order_of_layers(layout, trace), trace.logits.shape[-1]
            self.attention = Attention(model, trace.attention_kinds, order, forms)
            self._own_kind = trace.cache_kind
            self._cache_kind = type("PackedCache", (PackedCache, trace.cache_kind), {})
            self._bodies = self._outputs_of_bodies()
            Proofs(self, self._sample).run(trace.logits)

    def _outputs_of_bodies(self) -> dict[nn.Module, Any]:
        """Return what each model inside it gives, apart from those that hold the output layer."""
        outputs = {}

        def record(body: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            outputs[body] = forward(*args, **kwargs)
            return outputs[body]

        inner = (each for each in self.module.modules() if isinstance(each, PreTrainedModel))
        with wrapped([each for each in inner if self._head not in each.modules()], record):
            self.module(input_ids=self._sample, use_cache=False)
        return outputs

    def new_cache(
        self, batch: int, capacity: int, layout: CacheLayout | None = None
    ) -> PackedCache:
        """Frequencies of RoPE that depend on a text's length are those for `capacity` tokens."""
        own = empty_cache(self.module, self._own_kind)
        cache: PackedCache = self._cache_kind(own, layout or self.layout, self._order, capacity)
        return cache

    @torch.no_grad()
    def features(self, tokens: Tensor, cache: PackedCache | None = None) -> Tensor:
        if cache is None:
            cache = self.new_cache(*tokens.shape)
        if not self.step:
            text = tokens if cache.text is None else torch.cat((cache.text, tokens), 1)
            vars(cache).update(vars(self.new_cache(1, cache.capacity, cache.layout)), text=text)
            has_rows = any(map(stores_tokens, cache.layout.slots))
            return self.one_pass(text, cache if has_rows else None)[:, -tokens.shape[1] :]
        parts = []
        while tokens.shape[1]:
            size = self._next_pass(cache, tokens.shape[1])
            parts.append(self.one_pass(tokens[:, :size], cache))
            tokens = tokens[:, size:]
        return torch.cat(parts, 1)

    def _next_pass(self, cache: PackedCache, tokens: int) -> int:
        """Return how many tokens the next pass takes. It ends where rows are evicted."""
        slots, length = cache.layout.slots, cache.get_seq_length()
        if self.attention.aligns and any(slot.recent for slot in slots):
            return 1  # A position has one column, which cannot hold both tiers.
        rooms = (slot.budget.every - length % slot.budget.every for slot in slots if slot.budget)
        return min([tokens if self.step == 1 and not length else self.step or tokens, *rooms])

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        """Run the model without its layers, so that it scales or caps the logits itself."""

        def output_layer(_: nn.Module, forward: Forward, x: Tensor) -> Any:
            with Intercepted(["linear"], _in_float32):
                return forward(features[None].to(x.device, torch.float32))

        with (
            wrapped(self._bodies, lambda body, *_, **__: self._bodies[body]),
            wrapped([self._head], output_layer),
        ):
            logits: Tensor = self.module(input_ids=self._sample, use_cache=False).logits
        return logits[0].to(self.device, torch.float32)

    def watched(self, tokens: Tensor, positions: Tensor, watch: Watch) -> Tensor:
        """Return the logits [time, vocab] of one pass with gradients, from an empty cache.

        Attention reads what `watch` makes of each slot's rows.
        """
        cache = self.new_cache(1, int(positions[-1]) + 1)
        cache.watch, given = watch, {"input_ids": tokens.to(self.device)}
        if "position_ids" in parameters_of(type(self.module).forward):
            given["position_ids"] = positions[None].to(self.device)
        with torch.enable_grad(), self.attention.reading(cache, tokens.shape[1]):
            logits: Tensor = self.module(**given, cache=cache, use_cache=bool(self.step)).logits
            return logits[0].float()

    def one_pass(self, tokens: Tensor, cache: PackedCache | None) -> Tensor:
        """Run the model once, up to its output layer."""
        tokens = tokens.to(self.device)
        given: dict[str, Any] = {"use_cache": False}
        with ExitStack() as stack:
            stack.enter_context(wrapped([self._head], _stop))
            if cache is not None:
                given = {"use_cache": bool(self.step), "cache": cache}
                if self.module.config.model_type == "bamba":  # It would start each pass at 0.
                    positions = torch.arange(tokens.shape[1]) + cache.get_seq_length()
                    given["position_ids"] = positions[None].to(self.device)
                stack.enter_context(self.attention.reading(cache, tokens.shape[1]))
            try:
                self.module(input_ids=tokens, **given)
            except _ReachedOutputError as reached:
                if reached.args[0].shape[:-1] == tokens.shape:
                    return torch.as_tensor(reached.args[0], device=self.device)
        raise OutOfReachError("its output layer does not take one row for each token")

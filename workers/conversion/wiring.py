"""Finds which parameters of a `transformers` model scale each channel of its attention.

It needs no table of families. A probe is added to the output of every projection and norm in an
attention module. A gradient of NaN is then sent back from one channel or one head, and shows on the
probes that feed it, through any fusing, interleaving or rotation on the way.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workers.backends.products import SDPA
from workers.backends.tracing import Trace, empty_cache, sample_tokens
from workers.backends.wrapping import Forward, Intercepted, wrapped
from workers.conversion.calibration import Watch
from workers.devices.hardware import is_out_of_memory
from workers.errors import InputError, headline


def output_axis(module: nn.Module) -> int | None:
    """Return the axis of a projection's weight along which its outputs lie, or None for a norm."""
    return 0 if isinstance(module, nn.Linear) else 1 if hasattr(module, "nf") else None  # Conv1D


@dataclass(frozen=True)
class Source:
    """The last module with weights before a query, a key or a value."""

    module: Any
    heads: Tensor
    """Which key heads each of its outputs serves: [kv_heads, outputs]."""
    channels: Tensor
    """Which channels of those heads each output reaches: [head_dim, outputs]."""
    offset: float
    """One for a norm whose gain is 1 + w, and otherwise zero."""

    def spread(self, table: Tensor, neutral: float) -> Tensor:
        """Give each output its entry of a table of [kv_heads, head_dim]."""
        entries = table[self.heads.argmax(0), self.channels.argmax(0)]
        return entries.where(self.heads.any(0), neutral)


@dataclass(frozen=True)
class Wiring:
    queries: list[Source]
    keys: list[Source]
    values: list[Source]
    output: Any
    """The first projection after the attention."""
    group: int
    """The number of query heads that read one key head."""


def run_watched(model: PreTrainedModel, trace: Trace, tokens: Tensor, watch: Watch) -> Tensor:
    """Return the logits. `watch` gets each layer's keys and values as they are cached."""
    cache = empty_cache(model, trace.cache_kind)

    def update(keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        keys, values = watch(layer, "key", keys), watch(layer, "value", values)
        return trace.cache_kind.update(cache, keys, values, layer, *args, **kwargs)

    vars(cache)["update"] = update
    try:
        logits: Tensor = model(input_ids=tokens, cache=cache, use_cache=True).logits
    finally:
        del cache.update
    return logits


class _Prober:
    def __init__(self) -> None:
        self.layers: dict[int, Wiring] = {}
        self._start()

    def _start(self) -> None:
        self.probes: dict[nn.Module, tuple[Tensor, float]] = {}
        self.layer, self.cached = 0, dict[str, Tensor]()
        self.query: Tensor | None = None
        self.output: nn.Module | None = None

    def watch(self, layer: int, name: str, rows: Tensor) -> Tensor:
        self.layer, self.cached[name] = layer, rows
        return rows

    def probe(self, module: Any, forward: Forward, /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        output, is_norm = forward(x, *args, **kwargs), output_axis(module) is None
        if self.query is not None:
            self.output = self.output or (None if is_norm else module)
            return output.detach()
        offset = 0.0
        if is_norm:
            gain, module.weight.data = module.weight.data, torch.zeros_like(module.weight)
            offset = float(not forward(x).equal(forward(-x)))
            module.weight.data = gain
        probe = output.new_zeros(module.weight.shape if is_norm else output.shape[-1:])
        self.probes[module] = probe.requires_grad_(), offset
        return output.detach() + probe

    def _product(self, multiply: Forward, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        query = kwargs.get("batch1", first)  # BLOOM adds the product to its ALiBi.
        keys = self.cached.get("key")
        if keys is not None and self.query is None and query.shape[-2:] == keys.shape[-2:]:
            self.query = query
        return multiply(first, *args, **kwargs)

    def attend(self, _: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._start()
        with Intercepted([SDPA, "matmul", "baddbmm"], self._product):
            result = forward(*args, **kwargs)
        if self.cached:
            layer, (keys, values) = self.layer, self.cached.values()
            if self.query is None or self.output is None:
                raise InputError(
                    f"layer {layer} does not multiply its queries by the keys that it caches"
                )
            q, k, v = (self._sources(rows, keys.shape[1]) for rows in (self.query, keys, values))
            self.layers[layer] = Wiring(q, k, v, self.output, self.query.numel() // keys.numel())
        return result

    def _sources(self, rows: Tensor, heads: int) -> list[Source]:
        if not rows.requires_grad:
            return []
        rows = rows.reshape(heads, -1, rows.shape[-1])
        marks = rows.new_zeros(heads + rows.shape[-1], *rows.shape)
        marks[:heads].diagonal(0, 0, 1).fill_(torch.nan)
        marks[heads:].diagonal(0, 0, 3).fill_(torch.nan)
        probes, offsets = zip(*self.probes.values(), strict=True)
        found = torch.autograd.grad(
            rows, probes, marks, retain_graph=True, allow_unused=True, is_grads_batched=True
        )
        sources = []
        for module, offset, gradient in zip(self.probes, offsets, found, strict=True):
            if gradient is not None and gradient.isnan().any():
                reached = gradient.flatten(1).isnan().cpu().double()
                sources.append(Source(module, reached[:heads], reached[heads:], offset))
        return sources


@torch.enable_grad()
def find_wiring(model: PreTrainedModel, trace: Trace) -> dict[int, Wiring]:
    """Return the wiring of each layer that caches keys and values."""
    attentions = [each for each in model.modules() if type(each) in trace.attention_kinds]
    weighted = {e for each in attentions for e in each.modules() if "weight" in e._parameters}
    prober = _Prober()
    try:
        with wrapped(attentions, prober.attend), wrapped(weighted, prober.probe):
            run_watched(model, trace, sample_tokens(model)[:, :3], prober.watch)
    except Exception as error:  # Probes in an unknown module may raise anything.
        if is_out_of_memory(error):
            raise
        cause = headline(str(error))
        raise InputError(f"the layout of its attention is not understood ({cause})") from None
    if not prober.layers:
        raise InputError("it caches no keys or values")
    return prober.layers

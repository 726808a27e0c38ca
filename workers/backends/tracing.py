"""Watches a `transformers` model read a few tokens, to learn what it caches and where."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from workers.backends.attention import MASK, parameters_of
from workers.backends.packed_cache import OutOfReachError, tensors_in
from workers.backends.wrapping import Forward, wrapped
from workers.errors import located
from workers.spec.cache import Slot
from workers.spec.layer_plan import LayerPlan

TOKENS = 12


def sample_tokens(model: PreTrainedModel) -> Tensor:
    """Return ordinary tokens, on the device that takes the model's input."""
    table = model.get_input_embeddings().get_parameter("weight")
    tokens = len(table) // 4 + torch.arange(TOKENS)[None] * 7 % (len(table) // 2)
    return tokens if table.is_meta else tokens.to(table.device)


def empty_cache(model: PreTrainedModel, kind: type[DynamicCache]) -> DynamicCache:
    return kind(config=model.config) if "config" in inspect.signature(kind).parameters else kind()


class Trace:
    """What one pass showed. `rows` has each layer's keys and values, in the order of the calls."""

    def __init__(self, model: PreTrainedModel, tokens: Tensor) -> None:
        self.tokens = tokens
        if model.get_output_embeddings() is None:
            raise OutOfReachError("it has no output layer for text")
        self.rows: dict[int, tuple[Tensor, Tensor]] = {}
        self.attention_kinds: set[type] = set()
        running: list[nn.Module] = []

        def enter(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            running.append(module)
            output = forward(*args, **kwargs)
            running.pop()
            return output

        def update(keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
            if isinstance(running[-1], PreTrainedModel):
                raise OutOfReachError(f"the attention of layer {layer} takes no {MASK}")
            self.rows[layer] = keys, values
            self.attention_kinds.add(type(running[-1]))
            return self.cache_kind.update(self.cache, keys, values, layer, *args, **kwargs)

        output = model(input_ids=tokens, use_cache=True)
        own, self.logits = output.get("cache"), output.logits
        self.state = [*tensors_in([output.get("state"), own])]
        """Everything that the model returned for its next pass."""
        self.cache_kind = type(own) if isinstance(own, DynamicCache) else DynamicCache
        self.cache = empty_cache(model, self.cache_kind)
        vars(self.cache)["update"] = update
        has_other_state = self.state and not hasattr(own, "update")
        with wrapped([e for e in model.modules() if MASK in parameters_of(type(e).forward)], enter):
            given = {} if has_other_state else {"cache": self.cache}
            model(input_ids=tokens, use_cache=True, **given)
        del self.cache.update


def _state(name: str, tensor: Tensor) -> Slot:
    """Count a convolution as sizing does, without the column that is never read."""
    rows, width = (
        (tensor.shape[-1] - 1, tensor.shape[-2]) if name == "conv" else (1, tensor.numel())
    )
    return Slot(name=name, width=width, growth="fixed", limit=rows, float32=name == "state")


def _layer(model: PreTrainedModel, trace: Trace, number: int) -> LayerPlan:
    own = trace.cache.layers[number]
    states = [_state("state", each) for each in tensors_in(getattr(own, "recurrent_states", ()))]
    states += [_state("conv", each) for each in tensors_in(getattr(own, "conv_states", ()))]
    recurrent = LayerPlan("state" if states else "no cache", tuple(states))
    if number not in trace.rows:
        return recurrent
    keys, values = trace.rows[number]
    if keys.shape[2] != TOKENS or keys is values:
        raise OutOfReachError(f"layer {number} does not cache a key and a value for each token")
    config = model.config.get_text_config(decoder=True)
    window, (_, heads, _, width) = getattr(own, "sliding_window", None), keys.shape
    label, widths, rope_dim = "full", {"key": width, "value": values.shape[3]}, 0
    if heads == 1 and width == getattr(config, "kv_lora_rank", None):
        label, widths, rope_dim = "mla", {"latent": width + values.shape[3]}, values.shape[3]
    kept: dict[str, Any] = {"growth": "window", "limit": window} if window else {}
    index = [*tensors_in(getattr(own, "compressed_states", ()))]
    if index:
        kept["reads"] = vars(config).get("index_topk") or vars(config).get("indexer_budget")
    slots = [Slot(name=name, heads=heads, width=size, **kept) for name, size in widths.items()]
    for each in index:  # An index that pools tokens stays as it is, and counts by their share.
        group = getattr(config, "index_group_size", 1)
        dtype: Any = "bfloat16" if group > 1 else None
        slots.append(Slot(name="index", width=math.ceil(each.shape[2] / group), dtype=dtype))
    label = f"window {window}" if window else label
    plan = LayerPlan(label, tuple(slots), head_dim=width, rope_dim=rope_dim)
    return plan + recurrent if states else plan


@torch.no_grad()
def find_layers(model: PreTrainedModel) -> list[LayerPlan]:
    """Return the layer plans of a family that sizing does not know. Any weights will do."""
    with located(f"{model.config.model_type} cannot be scored"):
        trace = Trace(model.eval(), sample_tokens(model))
        layers = [_layer(model, trace, number) for number in range(len(trace.cache.layers))]
        if any(layer.slots for layer in layers):
            return layers
        if not trace.state:
            raise OutOfReachError("it keeps no cache that transformers can describe")
        share = torch.empty(sum(each.numel() for each in trace.state) // len(layers))
        return [LayerPlan("state", (_state("state", share),))] * len(layers)

"""Makes a `transformers` model's own attention read a `PackedCache`, one pass at a time."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from workers.backends.packed_cache import OutOfReachError, PackedCache, stores_tokens
from workers.backends.products import Products
from workers.backends.view import View
from workers.backends.wrapping import Forward, Intercepted, wrapped
from workers.cache.formats import CacheFormat
from workers.cache.tiers import TieredRows
from workers.errors import InputError
from workers.kernels.torch_internals import tree_map_only

MASK = "attention_mask"
Forms = Mapping[int, Mapping[str, CacheFormat]]
"""What packs each layer's slots."""


@cache
def parameters_of(forward: Forward) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _select(view: View, topk: Forward, scores: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Let an indexer choose only among the rows of the window."""
    if scores.shape[-2:] != view.visible.shape[2:]:
        raise OutOfReachError("a window cannot reach an indexer that chooses blocks of tokens")
    return topk(scores.masked_fill(~view.visible[0, 0], -torch.inf), *args, **kwargs)


def _keys_from_values(attention: Any, rotary: nn.Module, view: View, values: Tensor) -> Tensor:
    """In Gemma 4's K=V layers, a key is its value times the gain of the norm, and then rotated."""
    tables = rotary(values, view.positions.flatten(0, 1), attention.layer_type)
    cos, sin = (e.unflatten(0, view.positions.shape[:2]).to(values.device) for e in tables)
    keys: Tensor = values * attention.k_norm(values.new_ones(values.shape[-1]))
    low, high = keys.chunk(2, -1)
    return torch.addcmul(keys * cos, torch.cat((-high, low), -1), sin)


def _rotate(
    length: int, _: nn.Module, forward: Forward, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Give each pass the frequencies that the whole text has, where they depend on its length."""
    positions, *rest = args or [kwargs.pop("position_ids")]
    start = torch.zeros_like(positions[..., :1])
    forward(x, start, *rest, **kwargs)  # so that dynamic RoPE forgets any longer text
    tables = forward(x, torch.cat((positions, start + length - 1), -1), *rest, **kwargs)
    return tree_map_only(Tensor, lambda table: table[..., :-1, :], tables)


def _show_rule(cache: PackedCache, view: View, products: Products) -> None:
    held, weights = view.reading.held, products.weights()
    query = weights[..., :0]  # A rule that reads no queries gets none.
    if held.rule and held.rule.reads_queries:
        if products.query is None or not products.scale or "value" not in held.slots:
            raise OutOfReachError("the rule needs its queries, and they cannot be reached")
        query = cache.reordered(products.query.reshape(*weights.shape[:3], -1)).float()
        query = query * products.scale
    view.observe(query, weights)


class Attention:
    """A model's attention modules. `order` has the layer that each call of one of them serves."""

    def __init__(
        self, model: nn.Module, kinds: set[type], order: Sequence[int], forms: Forms
    ) -> None:
        self._modules = [each for each in model.modules() if type(each) in kinds]
        self._order, self._forms = order, forms
        self._rotaries = [each for each in model.modules() if hasattr(each, "rope_type")]
        self._stretching = [
            each
            for each in self._rotaries
            if any(kind in str(each.rope_type) for kind in ("dynamic", "longrope"))
        ]
        self.aligns = True
        """Whether each row must stand in the column of its position, as it must under ALiBi."""
        self.shuffled_heads = 0
        """If it is set, each layer runs a second time, in an order for each of so many heads."""
        self.shuffled_error = 0.0
        """The largest share by which that has changed a layer's output."""

    @contextmanager
    def reading(self, cache: PackedCache, tokens: int) -> Iterator[None]:
        """Prepare a pass over so many more tokens."""
        cache.resize_convolutions(spare=True)
        with (
            wrapped(self._modules, partial(self._attend, cache, tokens, cycle(self._order))),
            wrapped(self._stretching, partial(_rotate, cache.capacity)),
        ):
            try:
                yield
            finally:
                cache.keys_from_values, cache.views = None, {}
                cache.resize_convolutions(spare=False)
            frequencies = [e.tolist() for each in self._stretching for e in each.buffers()]
        if cache.frequencies not in (None, frequencies):
            raise InputError(
                f"the model changes its frequencies of RoPE at {cache.capacity:,} tokens, so the "
                "cached keys no longer fit; give the whole text to a new cache"
            )
        cache.frequencies = frequencies

    def _attend(
        self,
        cache: PackedCache,
        tokens: int,
        layers: Iterator[int],
        module: Any,
        forward: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        layer, names = next(layers), parameters_of(type(module).forward)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        slots = cache.layout.layers[layer]
        if not any(map(stores_tokens, slots)):
            source = layer - max(slot.layers_back for slot in slots)
            return self._call(cache, cache.views[source], module, forward, arguments)
        if layer not in cache.rows:
            x, own = arguments[names[0]], [*filter(stores_tokens, slots)]
            cache.rows[layer] = TieredRows(own, layer, len(x), x.dtype, x.device)
        held = cache.rows[layer]
        view = cache.views[layer] = View(held, tokens, self._forms[layer])
        if self.aligns and (held.tiers.limit or held.tiers.is_tiered):
            view.align()
        output = self._call(cache, view, module, forward, arguments)
        if self.shuffled_heads:
            view.shuffle(min(self.shuffled_heads, held.tiers.heads))
            expected, output = output[0], self._call(cache, view, module, forward, arguments)
            error = (output[0] - expected).float().norm() / expected.float().norm()
            self.shuffled_error = max(self.shuffled_error, float(error.nan_to_num(1)))
        view.finish()
        if not any(slot.layers_back for later in cache.layout.layers[layer:] for slot in later):
            del cache.views[layer]
        return output

    def _call(
        self, cache: PackedCache, view: View, module: Any, forward: Forward, given: dict[str, Any]
    ) -> Any:
        """Run the module on the view's columns."""
        held, given = view.reading.held, dict(given)
        slot, masks, name = held.tiers, given, MASK
        if isinstance(given.get(MASK), dict):  # Zaya passes its convolution's mask too.
            masks = given[MASK] = dict(given[MASK])
            name = "causal"
        mask = masks.get(name)
        form = view.forms.get("key")
        rounds = form is not None and form.query_format is not None

        def rounded(query: Tensor) -> Tensor:
            if not (form and rounds):
                return query
            exact = cache.reordered(query).float()
            return cache.reordered(form.round_query(exact), inverse=True).to(query.dtype)

        if getattr(module, "use_alternative_attention", False):
            cache.keys_from_values = partial(_keys_from_values, module, self._rotaries[-1], view)
        products = Products(view, rounded)
        with ExitStack() as stack:
            if rounds or view.reading.observes:
                stack.enter_context(products)
            if slot.sinks and getattr(module, "attention_type", None) == "local":
                # GPT-Neo applies its own window after the mask, which would hide the sinks.
                stack.callback(setattr, module, "bias", module.bias)
                module.bias = module.bias.new_ones(()).expand_as(module.bias)
            if mask is not None and mask.dim() < 4:  # an indexer makes the mask
                if slot.budget or self.shuffled_heads:
                    raise OutOfReachError("eviction cannot reach an indexer")
                if slot.limit:
                    stack.enter_context(Intercepted(["topk"], partial(_select, view)))
            elif slot.limit or slot.is_tiered or self.shuffled_heads:
                group = getattr(module, "num_key_value_groups", 1)
                masks[name] = view.narrowed(mask, group, held.dtype)
            output = forward(**given)
        if form and rounds and products.query is None:
            raise OutOfReachError(f"{form.name} rounds the queries too, and they cannot be reached")
        if view.reading.observes:
            _show_rule(cache, view, products)
        return output

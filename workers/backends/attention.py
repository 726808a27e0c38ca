"""Makes a `transformers` model's own attention read a `PackedCache`, one pass at a time."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from workers.backends.packed_cache import OutOfReachError, PackedCache, Rows
from workers.backends.wrapping import Forward, Intercepted, wrapped
from workers.cache.formats import CacheFormat
from workers.kernels.torch_internals import tree_map_only
from workers.spec.cache import Slot

MASK = "attention_mask"
SDPA = "scaled_dot_product_attention"


@cache
def parameters_of(forward: Forward) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _window(slot: Slot, queries: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return which columns of `scores` each query sees, and which of those are sinks."""
    assert slot.limit
    queries = queries.to(scores.device)[:, None]
    positions = queries[-1] + torch.arange(1 - scores.shape[-1], 1, device=scores.device)
    past = positions <= queries
    sinks = past & (positions < slot.sinks)
    return sinks | past & (positions > queries - (slot.limit - slot.sinks)), sinks


def _narrowed(mask: Tensor, slot: Slot, queries: Tensor) -> Tensor:
    """Return a mask within the slot's window. Sinks stay in sight, even in a window layer."""
    seen, sinks = _window(slot, queries, mask)
    if mask.dtype == torch.bool:
        true_hides = ~mask[..., -1:, -1:]  # as in MPT. A token always sees itself.
        return ((mask ^ true_hides) & seen | sinks) ^ true_hides
    hidden = torch.finfo(mask.dtype).min
    return mask.masked_fill(sinks & (mask <= hidden), 0).masked_fill(~seen, hidden)


def _select(slot: Slot, queries: Tensor, topk: Forward, scores: Tensor, *a: Any, **k: Any) -> Any:
    """Let an indexer choose only among the rows of the window."""
    if scores.shape[-2:] != (len(queries), queries[-1] + 1):
        raise OutOfReachError("a window cannot reach an indexer that chooses blocks of tokens")
    return topk(scores.masked_fill(~_window(slot, queries, scores)[0], -torch.inf), *a, **k)


@contextmanager
def _rounding_query(keys: Rows, form: CacheFormat) -> Iterator[None]:
    """Round the query as the format's engine does. Its product with the keys is the first."""
    products = 0

    def rounded(query: Tensor) -> Tensor:
        nonlocal products
        products += 1
        exact = keys.reordered(query).float()
        return keys.reordered(form.round_query(exact), inverse=True).to(query.dtype)

    def product(multiply: Forward, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "batch1" in kwargs:  # BLOOM adds the product to its ALiBi.
            kwargs["batch1"] = rounded(kwargs["batch1"])
        elif multiply.__name__ == SDPA or (not products and args[0].dim() > 2):
            first = rounded(first)
        return multiply(first, *args, **kwargs)

    # An indexer's products would come before that of eager attention.
    with Intercepted([SDPA] if keys.slot.reads else [SDPA, "matmul", "bmm", "baddbmm"], product):
        yield
    if not products:
        raise OutOfReachError(f"{form.name} rounds the queries too, and they cannot be reached")


def _keys_from_values(attention: Any, rotary: nn.Module, values: Tensor) -> Tensor:
    """In Gemma 4's K=V layers, a key is its value times the gain of the norm, and then rotated."""
    positions = torch.arange(values.shape[2], device=values.device)[None]
    cos, sin = (e.to(values.device) for e in rotary(values, positions, attention.layer_type))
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


class Attention:
    """A model's attention modules. `order` has the layer that each call of one of them serves."""

    def __init__(self, model: nn.Module, kinds: set[type], order: Sequence[int]) -> None:
        self._modules, self._order = [e for e in model.modules() if type(e) in kinds], order
        self._rotaries = [each for each in model.modules() if hasattr(each, "rope_type")]
        self._stretching = [
            each
            for each in self._rotaries
            if any(kind in str(each.rope_type) for kind in ("dynamic", "longrope"))
        ]

    @contextmanager
    def reading(self, cache: PackedCache, tokens: int) -> Iterator[Tensor]:
        """Prepare a pass over so many more tokens, and yield their positions."""
        queries = torch.arange(tokens) + cache.get_seq_length()
        cache.resize_convolutions(spare=True)
        with (
            wrapped(self._modules, partial(self._attend, cache, queries, cycle(self._order))),
            wrapped(self._stretching, partial(_rotate, cache.capacity)),
        ):
            try:
                yield queries
            finally:
                cache.keys_from_values = None
                cache.resize_convolutions(spare=False)

    def _attend(
        self,
        cache: PackedCache,
        queries: Tensor,
        layers: Iterator[int],
        module: Any,
        forward: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        layer, names = next(layers), parameters_of(type(module).forward)
        slot = next(each for each in cache.layout.layers[layer] if each.growth != "fixed")
        by_position = dict(zip(names, args, strict=False))
        given, name = by_position if MASK in by_position else kwargs, MASK
        if isinstance(given.get(MASK), dict):  # Zaya passes its convolution's mask too.
            given[MASK] = dict(given[MASK])
            given, name = given[MASK], "causal"
        mask, keys = given.get(name), cache.rows[layer - slot.layers_back].get("key")
        if getattr(module, "use_alternative_attention", False):
            cache.keys_from_values = partial(_keys_from_values, module, self._rotaries[-1])
        with ExitStack() as stack:
            if keys and (form := keys.form) and type(form).round_query != CacheFormat.round_query:
                stack.enter_context(_rounding_query(keys, form))
            if slot.sinks and getattr(module, "attention_type", None) == "local":
                # GPT-Neo applies its own window after the mask, which would hide the sinks.
                stack.callback(setattr, module, "bias", module.bias)
                module.bias = module.bias.new_ones(()).expand_as(module.bias)
            if slot.limit and mask is not None and mask.dim() < 4:  # an indexer makes the mask
                stack.enter_context(Intercepted(["topk"], partial(_select, slot, queries)))
            elif slot.limit:
                if mask is None:  # Plain causal attention needs none in `sdpa`.
                    x = args[0] if args else kwargs[names[0]]
                    mask = x.new_zeros(1, 1, len(queries), int(queries[-1]) + 1)
                given[name] = _narrowed(mask, slot, queries)
            return forward(*by_position.values(), **kwargs)

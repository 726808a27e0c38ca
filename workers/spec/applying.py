"""Applies a design to a model. Sizing and runs both read the layer plans that this gives."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import cycle

from workers.errors import InputError, UnsuitedError, located
from workers.spec.attention import AttentionSpec
from workers.spec.cache import Budget, Slot
from workers.spec.design import RELEASED, Change, Design
from workers.spec.io_layers import IOLayers
from workers.spec.layer_plan import LayerPlan
from workers.spec.method import CacheFormats, CacheMethod, in_formats
from workers.spec.model import for_task
from workers.spec.released_layers import ReleasedLayers, describe_rows
from workers.spec.shape import Shape


def plan_new_layers(design: Design, shape: Shape, ends: IOLayers | None = None) -> list[LayerPlan]:
    """Return the layers of a model that is trained from scratch."""

    @cache
    def built(change: Change) -> LayerPlan:
        if change.kind == RELEASED:
            raise UnsuitedError("the scale names no released `model`")
        with change.located():
            mixer = for_task(change.mixer(shape), ends).sized(shape)
        return LayerPlan(change.label, () if ends else mixer.slots(shape), conversion=mixer)

    layers = list(map(built, _repeated(design, shape.layers, "the scale only")))
    if design.cache and ends:
        what = "eviction" if getattr(design.cache, "budget", None) else "a cache format"
        raise UnsuitedError(f"{what} is defined for decoders only")
    _require_shareable(design, shape, ends)
    return _with_method(design, _with_shared_caches(layers, design.cla, lambda e: e.conversion))


def with_own_windows(design: Design, own: Sequence[LayerPlan]) -> Design:
    """Give `sinks` to the windows of a model that has one in every layer, as beside `window`."""
    method, windows = design.cache, [layer.window for layer in own if layer.token_slots]
    if not (isinstance(method, CacheMethod) and windows and all(windows)):
        return design
    change, *others = design.pattern
    if method.recent or method.budget or others or "window" in change.settings:
        return design
    change = replace(change, settings={**change.settings, "sinks": method.sinks})
    return replace(design, pattern=(change,), cache=method.formats)


def plan_released_layers(design: Design, shape: Shape, own: Sequence[LayerPlan]) -> list[LayerPlan]:
    """Return the layers of a released model, whose `own` layers the design changes."""
    changed, layers = cache(ReleasedLayers(tuple(own), shape).changed), list(own)
    for number, change in _changes(design, own).items():
        with change.located():
            layers[number] = changed(own[number], change)
    _require_shareable(design, shape)
    layers = _with_shared_caches(layers, design.cla, lambda each: each.token_slots)
    for number, layer in enumerate(own):
        if layer.borrowed and layers[number - layer.layers_back] != own[number - layer.layers_back]:
            layers[number] = _following(layers, number)
    return _with_method(design, layers)


def _repeated(design: Design, depth: int, only: str) -> list[Change]:
    """Return a change for each layer. A preset shortens its ratio to keep its full layer."""
    pattern = design.pattern[-max(2, depth) :] if design.adapts else design.pattern
    if len(pattern) > depth:
        raise InputError(
            f"the pattern has {len(pattern)} layers, but {only} {depth}; shorten the pattern"
        )
    return [change for change, _ in zip(cycle(pattern), range(depth))]


def _changes(design: Design, own: Sequence[LayerPlan]) -> dict[int, Change]:
    """Return the change of each layer that has attention, or a state where the design names one."""
    recurrent = any(change.is_recurrent for change in design.pattern)
    layers = {
        number: layer
        for number, layer in enumerate(own)
        if not layer.borrowed and (layer.slots if recurrent else layer.token_slots)
    }
    cheap = {n for n, e in layers.items() if (not e.token_slots if recurrent else e.window)}
    if design.adapts and 0 < len(cheap) < len(layers):  # the model keeps its own mix
        return {number: design.pattern[0 if number in cheap else -1] for number in layers}
    changes = _repeated(design, len(layers), "the layers that it could change are only")
    return dict(zip(layers, changes, strict=True))


def _require_shareable(design: Design, shape: Shape, ends: IOLayers | None = None) -> None:
    for change in design.pattern if design.cla > 1 else ():
        if change.spec is not AttentionSpec:
            raise InputError(
                f"cla: only softmax attention shares keys and values, and {change.label} is none"
            )
        for_task(change.mixer(shape, layers_back=1), ends).replace(sinks=None).sized(shape)


def _with_shared_caches(
    layers: Sequence[LayerPlan], run: int, kind: Callable[[LayerPlan], object]
) -> list[LayerPlan]:
    """Let each run of layers of one kind use the cache of its first (cross-layer attention).

    Kinds never mix: a full layer that borrowed a window's cache would lose all earlier tokens.
    """
    shared, alike = list(layers), defaultdict[object, list[int]](list)
    for number, layer in enumerate(layers):
        if run > 1 and layer.token_slots and not layer.borrowed:
            (same := alike[kind(layer)]).append(number)
            if back := number - same[(len(same) - 1) // run * run]:
                rows = f" {describe_rows(layer.token_slots)}" if layer.head_dim else ""
                shared[number] = replace(
                    layer,
                    label=f"shared{rows}",
                    slots=layer.state_slots,
                    borrowed=tuple(slot.replace(layers_back=back) for slot in layer.token_slots),
                    conversion=(layer.conversion or AttentionSpec()).replace(layers_back=back),
                )
    if run > 1 and run > (most := max(map(len, alike.values()), default=0)):
        raise InputError(
            f"cla: {run} layers cannot share a cache in a model with {most} of one kind; lower it"
        )
    return shared


def _following(layers: Sequence[LayerPlan], number: int) -> LayerPlan:
    """Return a layer that was released to reuse another's cache, now that the other has changed."""
    layer = layers[number]
    source = layers[number - layer.layers_back]
    back = layer.layers_back + source.layers_back
    rows = [slot for slot in source.borrowed or source.token_slots if slot.name != "index"]
    if not rows:
        return source
    return replace(
        layer,
        label=f"shared {describe_rows(rows)}",
        slots=layer.slots if rows[0].reads else (),  # its own index
        borrowed=tuple(slot.replace(layers_back=back) for slot in rows),
    )


def _with_method(design: Design, layers: list[LayerPlan]) -> list[LayerPlan]:
    """Give the layers the design's formats, exact tokens and budget, none of which may be idle."""
    if not (method := design.cache):
        return layers
    layers = [
        replace(
            layer,
            slots=in_formats(layer.slots, method, number),
            borrowed=in_formats(layer.borrowed, method, number),
        )
        for number, layer in enumerate(layers)
    ]
    slots = [slot for layer in layers for slot in layer.token_slots]
    if formats := method.formats if isinstance(method, CacheMethod) else method:
        with located("cache"):
            _require_packing(formats, slots, len(layers))
    if isinstance(method, CacheMethod) and method.budget:
        with located("keep"):
            _require_eviction(method.budget, slots)
    for number, layer in enumerate(layers):
        if any(slot.is_tiered for slot in layer.slots + layer.borrowed):
            _require_alike(number, (*layer.token_slots, *layer.borrowed))
    return layers


def _require_packing(formats: str | CacheFormats, slots: list[Slot], depth: int) -> None:
    names = {slot.name for slot in slots if slot.can_be_packed}
    if not names:
        raise InputError("it keeps only a fixed state, with no rows to pack; drop this key")
    if isinstance(formats, CacheFormats):
        keys, values = formats.keys, formats.values
        if keys != values and "value" not in names:
            raise InputError("it keeps no values apart from its keys; name one format for both")
        if any(isinstance(each, tuple) and len(each) > depth for each in (keys, values)):
            raise InputError(f"the list is longer than the model's {depth} layers")
    if not (packed := [slot for slot in slots if slot.format]):
        raise InputError("no layer that the list gives a format stores any rows to pack")
    if reason := next(filter(None, (slot.misfit for slot in packed)), None):
        raise InputError(f"{reason}; int8 and int4 take rows of any width")
    if all(slot.exact_rows == slot.most_rows for slot in packed):
        raise InputError("every token of the window is exact, so none is packed; lower `recent`")


def _require_eviction(asked: Budget, slots: list[Slot]) -> None:
    if not slots:
        raise InputError("it keeps only a fixed state, with no rows to evict; drop this key")
    if not (budgets := {slot.budget for slot in slots if slot.budget}):
        most = max(slot.most_rows or 0 for slot in slots)
        raise InputError(f"its windows already hold only {most} tokens, so lower keep or drop it")
    budget = max(budgets, key=lambda each: each.sinks)
    if budget.survivors <= budget.sinks + budget.spare:
        block = "" if asked.compresses else f" and the {asked.every} that come between evictions"
        raise InputError(
            f"{asked.keep} leaves the rule nothing to choose beside the first {budget.sinks} "
            f"tokens, the last {budget.spare}{block}; raise keep, or lower sinks, recent or every"
        )
    is_latent = any(slot.budget and slot.name in ("latent", "tied") for slot in slots)
    if is_latent and budget.eviction().reads_queries:
        raise InputError(
            f"{budget.rule} multiplies queries with the cached keys, but this model caches one row "
            "from which all heads take their keys; choose another rule"
        )


def _require_alike(number: int, slots: Sequence[Slot]) -> None:
    """Exact tokens and eviction treat a token's rows in all of a layer's slots together."""
    kinds = {(e.limit, e.sinks, e.layers_back, e.budget and e.heads) for e in slots}
    if len(kinds) > 1:
        raise InputError(
            f"`recent`, `sinks` and `keep` need a layer's slots to hold the same tokens, but those "
            f"of layer {number} differ in their windows, heads or the layer that stores them "
            f"({', '.join(slot.name for slot in slots)}); use a format alone"
        )

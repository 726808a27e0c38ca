"""Applies a design to a model. Sizing and runs both read the layer plans that this gives."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import cycle

from workers.errors import InputError, UnsuitedError
from workers.spec.attention import AttentionSpec
from workers.spec.design import RELEASED, Change, Design
from workers.spec.io_layers import IOLayers
from workers.spec.layer_plan import CacheFormats, LayerPlan, in_formats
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
        raise UnsuitedError("a cache format is defined for decoders only")
    _require_shareable(design, shape, ends)
    return _packed(design, _with_shared_caches(layers, design.cla, lambda e: e.conversion))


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
    return _packed(design, layers)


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


def _packed(design: Design, layers: list[LayerPlan]) -> list[LayerPlan]:
    if not design.cache:
        return layers
    names = {slot.name for layer in layers for slot in layer.slots if slot.can_be_packed}
    if not names:
        raise InputError("cache: it keeps only a fixed state, with no rows to pack; drop this key")
    if isinstance(design.cache, CacheFormats):
        keys, values = design.cache.keys, design.cache.values
        if keys != values and "value" not in names:
            raise InputError(
                "cache: it keeps no values apart from its keys; name one format for both"
            )
        if any(isinstance(each, tuple) and len(each) > len(layers) for each in (keys, values)):
            raise InputError(f"cache: the list is longer than the model's {len(layers)} layers")
    packed = [
        replace(
            layer,
            slots=in_formats(layer.slots, design.cache, number),
            borrowed=in_formats(layer.borrowed, design.cache, number),
        )
        for number, layer in enumerate(layers)
    ]
    slots = [slot for layer in packed for slot in layer.slots if slot.format]
    if not slots:
        raise InputError("cache: no layer that the list gives a format stores any rows to pack")
    if reason := next(filter(None, (slot.misfit for slot in slots)), None):
        raise InputError(f"cache: {reason}; int8 and int4 take rows of any width")
    return packed

"""Gives the spec that runs a variant of a released model, if the conversions can reach it."""

from dataclasses import replace

from workers.conversion.registry import CONVERSIONS
from workers.errors import InputError, located
from workers.spec.applying import plan_released_layers, with_own_windows
from workers.spec.attention import AttentionSpec
from workers.spec.design import RELEASED, Design
from workers.spec.layer_plan import LayerPlan, count_in_words
from workers.spec.mixer import MixerSpec
from workers.spec.model import ModelSpec
from workers.spec.released_layers import own_layers
from workers.spec.shape import Shape
from workers.spec.variants import Variant

CONVERTED = [key for each in CONVERSIONS for key in each.keys]
WAY_OUT = "it can only be trained from scratch, so keep it to other scales with their `variants`"


def _planned_mixer(own: MixerSpec, plan: LayerPlan, shape: Shape) -> MixerSpec:
    assert isinstance(own, AttentionSpec)
    change = plan.conversion or AttentionSpec()
    if not isinstance(change, AttentionSpec) or change.layers_back or change.share in ("qk", "qkv"):
        design = "Q=K" if change.kind == "attention" else getattr(change, "name", change.kind)
        design = "cross-layer sharing" if getattr(change, "layers_back", None) else design
        raise InputError(f"a released model cannot be converted to {design}; {WAY_OUT}")
    named = change.model_dump(exclude_unset=True)
    for key in sorted(named.keys() - CONVERTED):
        if named[key] != getattr(own, key):
            raise InputError(f"{key}: a released model cannot be converted to this; {WAY_OUT}")
    before = own.kv_heads or shape.heads
    if before % (after := named.get("kv_heads", before)) and after % before:
        raise InputError(
            f"kv_heads: the model's {before} key heads cannot be merged into {after}; use a divisor"
        )
    if change.share and shape.rotary and not named.setdefault("unrotated_value", True):
        raise InputError(
            "unrotated_value: a released model's values are not rotated; drop this key"
        )
    return own.replace(**named, window=plan.window, sinks=plan.sinks or None)


def _hosted_layers(design: Design, released: ModelSpec) -> list[LayerPlan]:
    """Return the layers without their formats. Only the tokens that they keep may change."""
    own, shape = own_layers(released), released.shape
    if not any(layer.token_slots for layer in own):
        changes = [(each.kind, each.settings.keys() - {"kind"}) for each in design.pattern]
        if design.cache or design.balance or changes != [(RELEASED, set())]:
            raise InputError("the model keeps only a fixed state, with no keys or values to change")
        return own
    for before, after in zip(own, plan_released_layers(design, shape, own), strict=True):
        heads = next((slot.heads for slot in before.token_slots if slot.name == "key"), None)
        if after.conversion not in (None, AttentionSpec(kv_heads=heads)):
            raise InputError(
                "it needs other weights, and only the native backend converts and recovers a "
                "model, but this one runs on `transformers`; use a cache format or a window"
            )
    return plan_released_layers(replace(design, cache=None), shape, own)


def released_variant(design: Design, released: ModelSpec) -> Variant:
    """Return a released model with only those changes that the design names."""
    shape, design = released.shape, with_own_windows(design, own_layers(released))
    with located(design.name):
        if released.hosted:
            layers = _hosted_layers(design, released)
            model = ModelSpec.of_plans(shape, layers, released.hosted)
        else:
            layers = plan_released_layers(design, shape, own_layers(released))
            pairs = zip(released.mixers, layers, strict=True)
            model = ModelSpec.of(shape, [_planned_mixer(own, plan, shape) for own, plan in pairs])
        if design.balance and weights_of(model, released) != released:
            raise InputError(
                "balance: a conversion replaces the weights that would be balanced; drop one"
            )
    words = count_in_words(each.label for each in layers) + (", balanced" if design.balance else "")
    variant = Variant.of(design, model.replace(balanced=design.balance), words)
    if design.balance and variant.model.cache_layout().shared_bytes():
        raise InputError(f"{design.name}: balance: a fitted format already balances; drop this key")
    return variant


def weights_of(model: ModelSpec, released: ModelSpec) -> ModelSpec:
    """Return the released model with only those of a variant's changes that need other weights."""
    if released.hosted or model.balanced:
        return released.replace(balanced=model.balanced)
    layers = zip(released.mixers, model.mixers, strict=True)
    mixers = [own.replace(**{key: getattr(new, key) for key in CONVERTED}) for own, new in layers]
    return ModelSpec.of(released.shape, mixers)

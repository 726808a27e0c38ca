"""Turns a released model's spec into layer plans, and changed plans back into a spec to run."""

from collections.abc import Sequence

from workers.errors import InputError
from workers.spec.attention import AttentionSpec
from workers.spec.layer_plan import LayerPlan
from workers.spec.mixer import MixerSpec
from workers.spec.model import ModelSpec
from workers.spec.shape import Shape

CONVERTED = ("kv_heads", "share", "rank", "unrotated_value")
WAY_OUT = "it can only be trained from scratch, so keep it to other scales with their `variants`"


def own_layers(released: ModelSpec) -> list[LayerPlan]:
    shape, layers = released.shape, []
    for mixer in released.mixers:
        assert isinstance(mixer, AttentionSpec)
        label = f"window {mixer.window}" if mixer.window else "full"
        layers.append(LayerPlan(label, mixer.slots(shape), head_dim=shape.head_dim))
    return layers


def _planned_mixer(own: MixerSpec, plan: LayerPlan, shape: Shape) -> MixerSpec:
    assert isinstance(own, AttentionSpec)
    change = plan.conversion or AttentionSpec()
    if not isinstance(change, AttentionSpec) or change.layers_back or change.share in ("qk", "qkv"):
        design = "cross-layer sharing" if getattr(change, "layers_back", None) else "this design"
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


def planned_model(released: ModelSpec, layers: Sequence[LayerPlan]) -> ModelSpec:
    """Return the model that runs these plans, or refuse those that no conversion reaches."""
    shape, pairs = released.shape, zip(released.mixers, layers, strict=True)
    return ModelSpec.of(shape, [_planned_mixer(own, plan, shape) for own, plan in pairs])


def weights_of(model: ModelSpec, released: ModelSpec) -> ModelSpec:
    """Return the released model with only those of a variant's changes that need other weights."""
    layers = zip(released.mixers, model.mixers, strict=True)
    mixers = [own.replace(**{key: getattr(new, key) for key in CONVERTED}) for own, new in layers]
    return ModelSpec.of(released.shape, mixers)

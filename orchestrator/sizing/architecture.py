"""`Architecture` describes a model for sizing: the layout of its cache, and little else."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from orchestrator.sizing.layers import SHARED_NOTE
from workers.spec.cache import CacheLayout
from workers.spec.layer_plan import LayerPlan, count_in_words
from workers.spec.method import with_method
from workers.spec.mixer import MixerSpec
from workers.spec.model import ModelSpec
from workers.spec.released_layers import own_layers

_SIZES = "kv_heads", "share", "window", "latent", "top_k", "rank", "layers_back"


@dataclass(frozen=True)
class Dimensions:
    """The sizes of a released model from which a variant takes its defaults."""

    layers: int
    width: int
    heads: int
    head_dim: int


@dataclass(frozen=True)
class Architecture:
    name: str
    layout: CacheLayout
    pattern: str
    """The layers in words, such as "52×window 1024, 10×full"."""
    stated_context: int | None = None
    """The context that the config or the scale states."""
    dimensions: Dimensions | None = None
    """The main sizes of a released model, if it has attention heads."""
    spec: ModelSpec | None = None
    """The spec, if this is one of our own models."""
    notes: tuple[str, ...] = ()
    """Which defaults were used, and where inference engines keep more than we count."""
    layers: tuple[LayerPlan, ...] = field(default=(), repr=False)
    """The layers of a released model."""
    model_type: str = ""
    """The family of a released model's text decoder, if it was read from a config."""


def _label(mixer: MixerSpec) -> str:
    sizes = [f"{key} {size}" for key in _SIZES if (size := getattr(mixer, key, None))]
    return " ".join([mixer.kind, *sizes])


def from_spec(spec: ModelSpec, name: str) -> Architecture:
    """Describe one of our own models."""
    pattern = with_method(count_in_words(map(_label, spec.mixers)), spec.cache)
    return Architecture(
        name, spec.cache_layout(), pattern, stated_context=spec.shape.context, spec=spec
    )


def from_released_spec(spec: ModelSpec, name: str) -> Architecture:
    """Describe a released model from the spec that a run has stored."""
    shape = spec.shape
    dimensions = Dimensions(shape.layers, shape.width, shape.heads, shape.head_dim)
    model = from_layers(name, own_layers(spec), None, dimensions)
    return replace(model, model_type=spec.hosted.model_type) if spec.hosted else model


def _with_source(layers: Sequence[LayerPlan], number: int) -> LayerPlan:
    """Point a layer that reuses a cache to the last layer before it that stores such a cache."""
    layer = layers[number]
    if not layer.borrowed or layer.layers_back:
        return layer
    source = max(n for n in range(number) if set(layer.borrowed) <= set(layers[n].slots))
    back = number - source
    return replace(layer, borrowed=tuple(e.replace(layers_back=back) for e in layer.borrowed))


def from_layers(
    name: str,
    layers: Sequence[LayerPlan],
    stated_context: int | None,
    dimensions: Dimensions | None,
    notes: Sequence[str] = (),
) -> Architecture:
    """Describe a released model, or a variant of one."""
    plans = tuple(_with_source(layers, number) for number in range(len(layers)))
    return Architecture(
        name=name,
        layout=CacheLayout(layers=tuple(each.slots + each.borrowed for each in plans)),
        pattern=count_in_words(each.label for each in plans),
        stated_context=stated_context,
        dimensions=dimensions,
        notes=(*notes, SHARED_NOTE) if any(each.borrowed for each in plans) else tuple(notes),
        layers=plans,
    )

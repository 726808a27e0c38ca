"""A model as sizing sees it, and the same model with other attention."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from pydantic import ValidationError

from workers.errors import InputError
from workers.spec.cache import CacheLayout
from workers.spec.mixer import MixerSpec
from workers.spec.model import ModelSpec
from workers.spec.shape import Shape
from workers.spec.variants import PATTERNS, Catalogue

# The built-in variants that differ in their cache.
VARIANTS = (
    *"mha gqa mqa q-k=v q-gqa-2 q-mqa swa mla dsa".split(),
    *"gated-deltanet lightning mamba2".split(),
    *PATTERNS,
)
_SIZES = "kv_heads", "share", "window", "latent", "top_k"
# A bare name's window is a quarter of the scale's context, so a released model's is at most
# Mistral's 4,096. A quarter of a million tokens would save nothing at the usual contexts.
_SCALE_CONTEXT = 4 * 4096


@dataclass(frozen=True)
class Dimensions:
    """What another variant keeps of a released model."""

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
    borrowed: CacheLayout | None = None
    """What layers read of other layers' slots."""
    stated_context: int | None = None
    """The context that the config or the scale states."""
    dimensions: Dimensions | None = None
    """For a released model that has attention heads."""
    spec: ModelSpec | None = None
    """For a model of ours."""
    notes: tuple[str, ...] = ()
    """Defaults that were used, and where engines keep more."""


def in_words(labels: Iterable[str]) -> str:
    return ", ".join(f"{count}×{label}" for label, count in Counter(labels).items())


def _label(mixer: MixerSpec) -> str:
    sizes = [f"{key} {size}" for key in _SIZES if (size := getattr(mixer, key, None))]
    return " ".join([mixer.kind, *sizes])


def from_spec(spec: ModelSpec, name: str) -> Architecture:
    pattern = in_words(map(_label, spec.mixers))
    return Architecture(
        name, spec.cache_layout(), pattern, stated_context=spec.shape.context, spec=spec
    )


def _shape(model: Architecture) -> Shape | None:
    if model.spec:
        return model.spec.shape
    if model.dimensions is None:
        return None
    unused = {"ffn": 1, "vocab": 1, "style": "llama"}  # no cache depends on these
    context = min(model.stated_context or _SCALE_CONTEXT, _SCALE_CONTEXT)
    return Shape.parse(asdict(model.dimensions) | unused | {"context": context})


def _as_variant(model: Architecture, shape: Shape, entry: object) -> Architecture:
    variant = Catalogue().resolve(entry, shape)
    try:
        other = from_spec(variant.model, variant.name)
    except ValidationError:
        raise InputError(f"{variant.name}: its slots are too wide; use smaller sizes") from None
    # Of a released model, the spec has neither the feed-forward layers nor the vocabulary.
    return other if model.spec else replace(other, spec=None, stated_context=model.stated_context)


def other_variants(
    model: Architecture, variants: Sequence[object] | None = None
) -> list[Architecture]:
    """The model's depth, width and heads with each of `variants`, written as in a suite.

    By default these are the `VARIANTS` that fit the model: none, if it has no attention heads.
    """
    shape = _shape(model)
    if shape is None:
        if variants:
            raise InputError(f"{model.name} states no attention heads to build a variant from")
        return []
    if variants is not None:
        return [_as_variant(model, shape, entry) for entry in variants]
    fitting = []
    for name in VARIANTS:
        with suppress(InputError):
            fitting.append(_as_variant(model, shape, name))
    return fitting

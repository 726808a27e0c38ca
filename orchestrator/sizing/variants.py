"""Describes a model under other variants, from the same layer plans that a run would use."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from pydantic import ValidationError

from orchestrator.sizing.architecture import Architecture, from_layers, from_spec
from orchestrator.sizing.engines import engine_refusal
from orchestrator.suite.yaml_parser import parse_yaml
from workers.errors import InputError, located
from workers.spec.applying import plan_released_layers, with_own_windows
from workers.spec.method import with_method
from workers.spec.released_layers import LONGEST_DEFAULT_CONTEXT
from workers.spec.shape import Shape
from workers.spec.variants import PATTERNS, Catalogue

# The usual formats, and the built-in variants that differ in their cache.
VARIANTS = (
    *"q8_0 q5_0 q4_0 fp8 int8 int4".split(),
    *"mha gqa mqa q-k=v q-gqa-2 q-mqa swa mla dsa".split(),
    *"cla-2 gta-2 low-rank".split(),
    *"gated-deltanet lightning mamba2".split(),
    *PATTERNS,
)


def typed_variant(text: str) -> object:
    """Read a variant that is typed on its own: a name, or a mapping that needs no `name`."""
    entry = parse_yaml(text)
    return {"name": "variant"} | entry if isinstance(entry, dict) else entry


def _as_variant(
    model: Architecture, entry: object, catalogue: Catalogue, context: int | None
) -> Architecture:
    if model.spec:
        variant = catalogue.resolve(entry, model.spec.shape)
        return from_spec(variant.model, variant.name)
    assert model.dimensions
    windows = (4 * layer.window for layer in model.layers if layer.window)  # so that they stay
    context = context or max((model.stated_context or LONGEST_DEFAULT_CONTEXT, *windows))
    unused = {"ffn": 1, "vocab": 1, "style": "llama"}  # No cache depends on these.
    shape = Shape.parse(asdict(model.dimensions) | unused | {"context": min(context, 2**24)})
    design = with_own_windows(catalogue.design(entry), model.layers)
    with located(design.name):
        layers = plan_released_layers(design, shape, model.layers)
        sized = from_layers(design.name, layers, model.stated_context, model.dimensions)
        list(sized.layout.borrowings())
    pattern = with_method(sized.pattern, design.cache)
    return replace(sized, pattern=pattern, model_type=model.model_type)


def other_variants(
    model: Architecture,
    variants: Sequence[object] | None = None,
    *,
    catalogue: Catalogue | None = None,
    context: int | None = None,
) -> list[Architecture]:
    """Return the model under each of `variants`, which are written as in a suite.

    The default is those of `VARIANTS` that fit the model, without the formats that their engine
    would refuse for it. None fits a model without attention.
    A released model's default window and top-k follow from `context`, as they do in a run.
    """
    catalogue = catalogue or Catalogue()
    if not (model.spec or model.dimensions):
        if variants:
            raise InputError(f"{model.name} states no attention heads to build a variant from")
        return []
    if variants is not None:
        try:
            return [_as_variant(model, entry, catalogue, context) for entry in variants]
        except ValidationError:
            raise InputError("the variant's cache is too wide; use smaller sizes") from None
    fitting = []
    for name in VARIANTS:
        with suppress(InputError, ValidationError):
            fitting.append(_as_variant(model, name, catalogue, context))
    return [each for each in fitting if not engine_refusal(each.layout, each.model_type)]

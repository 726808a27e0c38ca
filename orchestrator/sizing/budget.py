"""Computes a cache's size, what fits on a device, and a ceiling on the decode speed."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from orchestrator.sizing.architecture import Architecture
from orchestrator.sizing.engines import engine_refusal
from orchestrator.units import BYTE_UNITS, COUNT_UNITS, read_amount, read_count, split_amount
from workers.spec.base import Count, Spec
from workers.spec.cache import CacheLayout

CacheDtype = Literal["float32", "bfloat16", "float16", "float8", "int8"]
CACHE_ELEMENT_BYTES: dict[CacheDtype, int] = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8": 1,
    "int8": 1,
}

_EXAMPLES = {"memory": "80GB or 24GiB", "bandwidth": "3.35TB/s"}
_BYTES_PER_SECOND = {
    unit + suffix: size for unit, size in BYTE_UNITS.items() for suffix in ("", "/s", "/sec")
}
# No device or model has fewer bytes than this, so a smaller number with "B" means billions.
_FEWEST_BYTES = 10_000


def _read_bytes(text: object, info: ValidationInfo) -> object:
    """Read an amount with its unit, and refuse the slips that would give a wrong size."""
    if not isinstance(text, str):
        return text
    key, found = str(info.field_name), f"found {text!r:.60}"
    example = _EXAMPLES.get(key, "16GB")
    number, unit = split_amount(text) or (0, "")
    means_billions = unit.lower().startswith("b") and "byte" not in unit.lower()
    means_billions = means_billions and 0 < number < _FEWEST_BYTES
    if key.endswith("weights") and (means_billions or unit.lower() in ("k", "m", "g", "t")):
        count = number * COUNT_UNITS[unit[0].lower()]
        raise ValueError(
            f"{found}, which could be bytes or a number of parameters; give the size in bytes: "
            f"{int(count):,} parameters take {float(2 * count / 10**9):g}GB at 16 bits each"
        )
    if key == "bandwidth" and unit.startswith(("Mb", "Gb", "Tb")):
        raise ValueError(f"{found}, where a small b means bits; write bytes, such as {example}")
    amount = read_amount(text, _BYTES_PER_SECOND if key == "bandwidth" else BYTE_UNITS)
    if amount is None or means_billions:
        raise ValueError(f"{found}; write a number and a unit of bytes, such as {example}")
    return int(amount)


Bytes = Annotated[int, BeforeValidator(_read_bytes), Field(ge=1, le=10**18)]
TypedCount = Annotated[Count, BeforeValidator(lambda x: read_count(x) if isinstance(x, str) else x)]


class Scenario(Spec):
    """How a model is served. An amount is a number of bytes, or text such as "80GB"."""

    context: TypedCount
    dtype: CacheDtype = "bfloat16"
    batch: TypedCount = 1
    """The number of sequences that are decoded together."""
    memory: Bytes | None = None
    bandwidth: Bytes | None = None
    """The device's memory bandwidth, in bytes a second."""
    weights: Bytes | None = None
    """The size of the weights. Without it, the cache gets all of the memory and bandwidth."""
    active_weights: Bytes | None = None
    """The part of the weights that one step reads, as in a mixture of experts."""

    @field_validator("active_weights")
    @classmethod
    def _part_of_the_weights(cls, active: int | None, info: ValidationInfo) -> int | None:
        if active and (weights := info.data.get("weights")) and active > weights:
            raise ValueError(
                f"{active:,} bytes is more than all the weights, {weights:,} bytes; give the part "
                "of the weights that one step reads"
            )
        return active


@dataclass(frozen=True)
class Sizing:
    """The figures for one model. Sizes are for one sequence. None means that an input is absent."""

    attention_bytes: int
    state_bytes: int
    cache_bytes: int
    cache_bytes_per_token: int
    cache_read_bytes: int
    sequences_that_fit: float | None
    """A whole number, or infinity if a sequence needs no cache."""
    longest_context: float | None
    """A whole number, or infinity if the cache stops growing before the memory is full."""
    ceiling_tokens_per_second: float | None
    """The whole batch's speed if a step took only as long as reading its weights and cache."""
    batch_fits: bool | None = None
    """Whether the weights and the batch's caches fit in the memory. If not, no ceiling applies."""
    kept_cache_bytes: int = 0
    """What is left after a whole prompt is compressed. `cache_bytes` is the peak before that."""
    shared_cache_bytes: int = 0
    """The matrices of fitted formats. All sequences share them, so they count as weights do."""


def _longest_context(layout: CacheLayout, element_bytes: int, room: int) -> float:
    full = max((slot.settled_at for slot in layout.slots if slot.holds_tokens), default=0)
    spare = room - layout.stored_bytes(full, element_bytes)
    if spare >= 0:
        growth = layout.bytes_per_token(element_bytes)
        return full + spare // growth if growth else math.inf
    contexts = range(1, full)
    return bisect_right(contexts, room, key=lambda n: layout.stored_bytes(n, element_bytes))


def size_model(model: Architecture, scenario: Scenario) -> Sizing:
    layout, context, batch = model.layout, scenario.context, scenario.batch
    element = CACHE_ELEMENT_BYTES[scenario.dtype]
    stored, state = layout.stored_bytes(context, element), layout.state_bytes(element)
    read, shared = layout.read_bytes(context, element), layout.shared_bytes()
    sequences = longest = ceiling = fits = None
    if scenario.memory:
        room = max(0, scenario.memory - (scenario.weights or 0) - shared)
        sequences = room // stored if stored else math.inf
        longest = _longest_context(layout, element, room // batch)
        weights = scenario.weights or scenario.active_weights or 0
        fits = weights + shared + batch * stored <= scenario.memory
    if scenario.bandwidth:
        step = (scenario.active_weights or scenario.weights or 0) + shared + batch * read
        ceiling = batch * scenario.bandwidth / step if step else math.inf
    growth = layout.bytes_per_token(element)
    sizes, kept = (stored - state, state, stored, growth, read), layout.kept_bytes(context, element)
    return Sizing(*sizes, sequences, longest, ceiling, fits, kept, shared)


def _warning_if_too_large(model: Architecture, scenario: Scenario) -> list[str]:
    sizing = size_model(model, scenario)
    if sizing.batch_fits is not False:
        return []
    caches = f"a batch of {scenario.batch:,} at this context does not fit"
    problem = f"{caches}; the memory has room for {sizing.sequences_that_fit:,.0f} sequences"
    if (weights := scenario.weights or scenario.active_weights) and scenario.memory:
        if weights >= scenario.memory:
            problem = f"the weights alone fill the memory, so {caches}"
        elif not scenario.weights:
            problem = f"{caches} beside the active weights"
    ceiling = " The decode ceiling cannot be reached on this device." if scenario.bandwidth else ""
    return [f"Warning: {problem}.{ceiling}"]


def sizing_notes(model: Architecture, scenario: Scenario) -> list[str]:
    """Return the warnings and notes that must be shown with a model's figures."""
    notes = [
        *_warning_if_too_large(model, scenario),
        "Computed, not measured: this is the least that the architecture needs. Engines add page "
        "rounding, activations, and copies of KV heads when there are more devices than heads.",
        *model.notes,
    ]
    if model.stated_context and scenario.context > model.stated_context:
        notes.append(
            f"The context is longer than the {model.stated_context:,} that the model states."
        )
    if CACHE_ELEMENT_BYTES[scenario.dtype] == 1:
        notes.append("The scales of an 8-bit cache are not counted.")
    if scenario.bandwidth and not scenario.memory:
        notes.append("No memory was given, so the ceiling assumes that the batch fits.")
    if not scenario.weights and (scenario.memory or scenario.bandwidth):
        if not scenario.active_weights:
            notes.append("No size was given for the weights, so they are not counted.")
        elif scenario.memory:
            notes.append("No size was given for all the weights, so their memory is not counted.")
    if scenario.bandwidth and scenario.weights and not scenario.active_weights and not model.spec:
        notes.append(
            "The ceiling assumes that each step reads all weights; a mixture of experts reads less."
        )
    return notes


def _method_notes(model: Architecture, scenario: Scenario) -> list[str]:
    sizing, notes = size_model(model, scenario), []
    if sizing.kept_cache_bytes < sizing.cache_bytes:
        notes.append(
            f"{model.name} is counted at its peak. Each compression leaves "
            f"{sizing.kept_cache_bytes:,} bytes."
        )
    if sizing.shared_cache_bytes:
        notes.append(
            f"{model.name} also needs {sizing.shared_cache_bytes:,} bytes of fitted "
            "matrices, which all sequences share."
        )
    return notes


def variant_notes(
    model: Architecture, variants: Sequence[tuple[Architecture, Scenario]]
) -> list[str]:
    """Return the warnings and notes for the variants of a model, each with its scenario."""
    if not (model.spec or model.dimensions):
        return ["The model states no attention heads to build other variants from."]
    notes = []
    sizes = {each.name: size_model(each, scenario) for each, scenario in variants}
    if too_large := [name for name, sizing in sizes.items() if sizing.batch_fits is False]:
        notes.append(f"Warning: the batch does not fit in the memory with {', '.join(too_large)}.")
    for each, scenario in variants:
        notes += _method_notes(each, scenario)
        if reason := engine_refusal(each.layout, each.model_type):
            notes.append(f"Warning: no engine has the cache of {each.name}, because {reason}.")
    if variants and not model.spec:
        notes.append("A variant changes only what it names, and keeps the model's other sizes.")
    if same := [
        each.name for each, _ in variants if each.layout == model.layout and not model.spec
    ]:
        notes.append(f"These leave the model's cache as it is: {', '.join(same)}.")
    if len({scenario.weights for _, scenario in variants} - {None}) == 1 and not model.spec:
        notes.append("Every variant is given the same weights, though their projections differ.")
    return notes

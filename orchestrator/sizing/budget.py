"""What a cache comes to on a device. Every figure here is computed, none is measured."""

import math
import re
from bisect import bisect_right
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from orchestrator.sizing.architecture import Architecture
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


def _read_bytes(value: object) -> object:
    """Text needs a unit, since a bare 80 means gigabytes to some and bytes to others."""
    if not isinstance(value, str):
        return value
    amount = re.fullmatch(
        r"(\d{1,18}(?:\.\d{1,9})?) *(?:([kmgt])(i?))?b(?:/s)?", value.strip().lower()
    )
    if not amount:
        raise ValueError(f"found {value!r:.60}; write a number and a unit, such as 80GB or 24GiB")
    power = " kmgt".index(amount[2] or " ")
    return int(Fraction(amount[1]) * (1024 if amount[3] else 1000) ** power)


Bytes = Annotated[int, BeforeValidator(_read_bytes), Field(ge=1, le=10**18)]


class Scenario(Spec):
    """How a model is served. Amounts are bytes, or text such as "80GB"."""

    context: Count
    dtype: CacheDtype = "bfloat16"
    batch: Count = 1
    """The sequences that are decoded together, for the longest context and the ceiling."""
    memory: Bytes | None = None
    bandwidth: Bytes | None = None
    """Bytes a second."""
    weights: Bytes | None = None
    """Never guessed. Without it, the cache has all of the memory and of the bandwidth."""
    active_weights: Bytes | None = None
    """What a step reads of the weights, if not all, as in a mixture of experts."""


@dataclass(frozen=True)
class Sizing:
    """Bytes are for one sequence. A figure is None where the scenario lacks what it needs."""

    attention_bytes: int
    state_bytes: int
    cache_bytes: int
    cache_bytes_per_token: int
    cache_read_bytes: int
    sequences_that_fit: float | None
    """A whole number, or infinity if a sequence keeps nothing."""
    longest_context: float | None
    """A whole number, or infinity if the cache stops growing before the memory is full."""
    ceiling_tokens_per_second: float | None
    """For the whole batch, if a step took only as long as reading its weights and cache once."""


def _longest_context(layout: CacheLayout, element_bytes: int, room: int) -> float:
    slots = layout.slots
    windows_full = max((slot.limit or 0 for slot in slots if slot.growth == "window"), default=0)
    spare = room - layout.stored_bytes(windows_full, element_bytes)
    if spare >= 0:
        growth = layout.bytes_per_token(element_bytes)
        return windows_full + spare // growth if growth else math.inf
    contexts = range(1, windows_full)
    return bisect_right(contexts, room, key=lambda n: layout.stored_bytes(n, element_bytes))


def size_model(model: Architecture, scenario: Scenario) -> Sizing:
    layout, context, batch = model.layout, scenario.context, scenario.batch
    element = CACHE_ELEMENT_BYTES[scenario.dtype]
    stored, state = layout.stored_bytes(context, element), layout.state_bytes(element)
    read = sum(each.read_bytes(context, element) for each in (layout, model.borrowed) if each)
    sequences = longest = ceiling = None
    if scenario.memory:
        room = max(0, scenario.memory - (scenario.weights or 0))
        sequences = room // stored if stored else math.inf
        longest = _longest_context(layout, element, room // batch)
    if scenario.bandwidth:
        step = (scenario.active_weights or scenario.weights or 0) + batch * read
        ceiling = batch * scenario.bandwidth / step if step else math.inf
    growth = layout.bytes_per_token(element)
    return Sizing(stored - state, state, stored, growth, read, sequences, longest, ceiling)


def sizing_notes(model: Architecture, scenario: Scenario) -> list[str]:
    """What must be shown with the figures."""
    notes = [
        "Computed, not measured: the least that the architecture needs. Engines add page "
        "rounding, activations, and copies where devices outnumber key heads.",
        *model.notes,
    ]
    if model.stated_context and scenario.context > model.stated_context:
        notes.append(
            f"The context is longer than the {model.stated_context:,} that the model states."
        )
    if CACHE_ELEMENT_BYTES[scenario.dtype] == 1:
        notes.append("The scales of an 8-bit cache are not counted.")
    if (scenario.memory or scenario.bandwidth) and not scenario.weights:
        notes.append("No size was given for the weights, so they are not counted.")
    if scenario.memory and scenario.weights and scenario.weights >= scenario.memory:
        notes.append("The weights alone fill the memory.")
    if scenario.bandwidth and scenario.weights and not scenario.active_weights and not model.spec:
        notes.append(
            "The ceiling has each step read all weights; a mixture of experts reads fewer."
        )
    return notes

"""A layer plan says what one layer of a model caches, and how a variant has changed the layer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

from pydantic import field_validator

from workers.cache.formats import format_named
from workers.spec.base import Spec, is_none
from workers.spec.cache import FormatName, Slot
from workers.spec.mixer import MixerSpec

LayerFormats = FormatName | tuple[FormatName | None, ...] | None
"""One format for all layers, or a list that repeats over them. None leaves the rows unpacked."""


class CacheFormats(Spec):
    """The formats of the keys, and those of the values."""

    keys: LayerFormats = None
    values: LayerFormats = None

    @field_validator("keys", "values", mode="before")
    @classmethod
    def _read_list(cls, value: object) -> LayerFormats:
        """A list of equal formats becomes their one name, so that equal models have equal specs."""
        listed = value if isinstance(value, list | tuple) else [value]
        if not listed:
            raise ValueError("the list is empty; write a format for each layer, as in [none, fp8]")
        names = tuple(None if is_none(each) else format_named(each).name for each in listed)
        return names if len(set(names)) > 1 else names[0]

    def __str__(self) -> str:
        keys, values = (
            f"[{runs_in_words([name or 'none' for name in each])}]" if type(each) is tuple else each
            for each in (self.keys, self.values)
        )
        if keys == values:
            return f"{keys} by layer"
        return ", ".join(f"{e} {name}" for name, e in (("keys", keys), ("values", values)) if e)


def in_formats(
    slots: Iterable[Slot], cache: FormatName | CacheFormats | None, layer: int = 0
) -> tuple[Slot, ...]:
    """Give a format to each of a layer's slots that has rows for tokens.

    A latent counts as keys, and a borrowed slot has the format of the layer that stores it.
    """
    if cache is None:
        return tuple(slots)
    keys, values = (cache.keys, cache.values) if isinstance(cache, CacheFormats) else (cache, cache)

    def packed(slot: Slot) -> Slot:
        named = values if slot.name == "value" else keys
        names = named if isinstance(named, tuple) else (named,)
        return slot.replace(format=names[(layer - slot.layers_back) % len(names)])

    return tuple(packed(slot) if slot.can_be_packed else slot for slot in slots)


@dataclass(frozen=True)
class LayerPlan:
    """Each slot has its own format, and its own limit on the tokens that it keeps."""

    label: str
    slots: tuple[Slot, ...] = ()
    borrowed: tuple[Slot, ...] = ()
    """An earlier layer's slots, which this one reads and does not store."""
    head_dim: int | None = None
    """The width of an attention head, if a released layer has attention."""
    notes: tuple[str, ...] = ()
    rope_dim: int = 0
    """How many columns of an MLA layer's slot hold the rotary key."""
    heads: int | None = None
    """The number of query heads, if it is not the model's usual one."""
    conversion: MixerSpec | None = None
    """The mixer that the layer becomes. Of a released layer that keeps softmax attention, it sets
    only the fields that the variant names, and it is None if the weights stay as they are."""

    @property
    def token_slots(self) -> tuple[Slot, ...]:
        """The slots that have a row for each token: keys and values or a latent, then an index."""
        return tuple(slot for slot in self.slots if slot.growth != "fixed")

    @property
    def state_slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.slots if slot.growth == "fixed")

    @property
    def state_label(self) -> str:
        """The kind of the layer's recurrent part, or "" if it has none."""
        return self.label.rpartition("+")[2] if self.state_slots else ""

    @property
    def window(self) -> int | None:
        """The most tokens that the layer stores, if it does not store them all."""
        return next((slot.limit for slot in self.token_slots), None)

    @property
    def sinks(self) -> int:
        """How many of those are the first tokens."""
        return next((slot.sinks for slot in self.token_slots), 0)

    @property
    def layers_back(self) -> int:
        """How many layers before this one lies the layer whose cache it reads, or 0."""
        return next((slot.layers_back for slot in self.borrowed), 0)

    def __add__(self, other: Self) -> Self:
        """Return this attention layer with a second part, such as an indexer or a state."""
        return replace(
            self,
            label=f"{self.label}+{other.label}",
            slots=self.slots + other.slots,
            notes=self.notes + other.notes,
        )

    def reused(self) -> "LayerPlan":
        """Return a layer that attends to this layer's cache."""
        return LayerPlan(f"shared {self.label}", (), self.slots, self.head_dim)


def count_in_words(labels: Iterable[str]) -> str:
    """Count the layers of each kind, as in "52×window 1024, 10×full"."""
    return ", ".join(f"{count}×{label}" for label, count in Counter(labels).items())


def runs_in_words(labels: list[str]) -> str:
    """Name the layers of the pattern, or every layer if its last repeat is cut short."""
    depth = len(labels)
    period = next(n for n in range(1, depth + 1) if labels[:n] * (depth // n) == labels)
    runs = [(len(list(run)), label) for label, run in groupby(labels[:period])]
    return ", ".join(f"{n}×{label}" if n > 1 else label for n, label in runs)

"""A layer plan says what one layer of a model caches, and how a variant has changed the layer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workers.spec.cache import Slot
from workers.spec.mixer import MixerSpec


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

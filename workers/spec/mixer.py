"""The interface between a model and the part of a layer that mixes tokens."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Self

from workers.errors import InputError
from workers.spec.base import Spec
from workers.spec.cache import Slot
from workers.spec.shape import Shape

if TYPE_CHECKING:
    from workers.mixers.base import Mixer


class MixerSpec(Spec):
    """A mixer's settings, its cache and its cost. Each field is a key in a suite's variant."""

    kind: str

    def sized(self, shape: Shape) -> Self:
        """Fill in the sizes that follow from `shape`; raise `InputError` if they cannot fit it."""
        return self

    def unsuited(self, encoder: bool) -> str | None:
        """Why it cannot serve in an encoder, where every token sees all, or else in a decoder."""
        return "it is defined for causal models only" if encoder else None

    @abstractmethod
    def slots(self, shape: Shape) -> tuple[Slot, ...]:
        """All that a layer keeps between decode steps."""

    @abstractmethod
    def mixing_macs(self, shape: Shape, context: int) -> int:
        """Multiply-adds for one token that sees `context` tokens, its linear layers aside."""

    def decode_macs(self, shape: Shape, context: int) -> int:
        """The same for a decode step, if that computes another way."""
        return self.mixing_macs(shape, context)

    @abstractmethod
    def build(self, shape: Shape, layer: int) -> "Mixer":
        """The module for layer number `layer`, counted from 0."""


def require_divisor(key: str, groups: int, heads: int) -> None:
    if heads % groups:
        divisors = ", ".join(str(n) for n in range(1, min(heads, 256) + 1) if heads % n == 0)
        raise InputError(f"{key} is {groups}, which does not divide {heads} heads; use {divisors}")

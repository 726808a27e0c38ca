"""The spec of a mixer, which is the part of a layer that mixes tokens, such as attention."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, Self

from workers.errors import InputError
from workers.spec.base import Spec
from workers.spec.cache import Slot
from workers.spec.shape import Shape

if TYPE_CHECKING:
    from workers.mixers.base import Mixer


class MixerSpec(Spec):
    """A mixer's settings, its cache and its cost. Each field is a key in a suite's variant."""

    kind: str
    free_setting: ClassVar[str | None] = None
    """The field that `match: cache` chooses, unless it is written. The cache grows with it."""

    def sized(self, shape: Shape) -> Self:
        """Fill in the sizes that follow from `shape`; raise `InputError` if they cannot fit it."""
        return self

    def unsuited(self, encoder: bool) -> str | None:
        """Return a reason if the mixer cannot run in this kind of model, or else None."""
        return "it is defined for causal models only" if encoder else None

    @abstractmethod
    def slots(self, shape: Shape) -> tuple[Slot, ...]:
        """Return every tensor that a layer keeps between decode steps."""

    @abstractmethod
    def mixing_macs(self, shape: Shape, context: int) -> int:
        """Count the multiply-adds of mixing for one token that sees `context` tokens."""

    def decode_macs(self, shape: Shape, context: int) -> int:
        """Count them for a decode step. Override this if decoding computes differently."""
        return self.mixing_macs(shape, context)

    @abstractmethod
    def build(self, shape: Shape, layer: int) -> "Mixer":
        """Build the module for a layer. Layers are counted from 0."""


def require_divisor(key: str, groups: int, heads: int) -> None:
    if heads % groups:
        divisors = ", ".join(str(n) for n in range(1, min(heads, 256) + 1) if heads % n == 0)
        raise InputError(f"{key} is {groups}, which does not divide {heads} heads; use {divisors}")

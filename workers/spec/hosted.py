"""Describes a *hosted* model, which is a released model that `transformers` itself runs."""

from collections.abc import Mapping
from typing import ClassVar, Literal, NoReturn, Self

from workers.errors import InputError
from workers.spec.base import Spec
from workers.spec.cache import Slot
from workers.spec.layer_plan import LayerPlan
from workers.spec.mixer import MixerSpec
from workers.spec.shape import Shape

BackendName = Literal["native", "transformers"]


def not_timed(read_bytes: Mapping[str, int], context: int) -> str:
    """Say what stands in place of a speed: the bytes of cache that a step reads, by variant."""
    reads = "; ".join(f"{variant} {size:,}" for variant, size in read_bytes.items())
    return (
        "a model on the transformers backend is not timed, and this is no timing: at context "
        f"{context:,}, a decode step reads the weights and these bytes of cache: {reads}"
    )


class Hosted(Spec):
    model_type: str
    config: str
    """A hash of its config.json, which lies beside its weights."""
    parameters: int
    matrix_entries: int
    """The number of weights that each token is multiplied by. Only its chosen experts count."""
    _labels: ClassVar[tuple[str, ...]] = ("parameters", "matrix_entries")


class HostedLayer(MixerSpec):
    """A layer of which we know only the cache. Its fields are those of its `LayerPlan`."""

    kind: Literal["hosted"] = "hosted"
    label: str
    stored: tuple[Slot, ...] = ()
    borrowed: tuple[Slot, ...] = ()
    head_dim: int | None = None
    rope_dim: int = 0
    heads: int | None = None
    _labels: ClassVar[tuple[str, ...]] = ("label",)

    @classmethod
    def of(cls, plan: LayerPlan) -> Self:
        same = {name: value for name, value in vars(plan).items() if name in cls.model_fields}
        return cls(stored=plan.slots, **same)

    @property
    def plan(self) -> LayerPlan:
        same = {name: value for name, value in self if name not in ("kind", "stored")}
        return LayerPlan(slots=self.stored, **same)

    def slots(self, shape: Shape) -> tuple[Slot, ...]:
        return self.stored + self.borrowed

    def mixing_macs(self, shape: Shape, context: int) -> int:
        """Count each cached number once for every query head that reads it."""
        heads = self.heads or shape.heads
        return sum(
            slot.rows_read(context) * slot.width * (slot.heads if slot.growth == "fixed" else heads)
            for slot in self.slots(shape)
        )

    def build(self, shape: Shape, layer: int) -> NoReturn:
        raise InputError("only the `transformers` backend can run this model")

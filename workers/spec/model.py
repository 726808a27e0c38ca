"""A model: a shape, and a pattern of mixers that repeats over its layers."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Annotated, Self

from pydantic import Field

from workers.spec.attention import AttentionSpec
from workers.spec.base import Spec
from workers.spec.cache import CacheLayout
from workers.spec.latent import LatentSpec, SparseSpec
from workers.spec.mixer import MixerSpec
from workers.spec.plugin import PluginSpec
from workers.spec.recurrent import DeltaSpec, LightningSpec, LinearSpec, Mamba2Spec
from workers.spec.shape import Shape

# The registry. Each `kind` of each class here is a variant's name, and is tested as one.
BuiltinMixer = (
    AttentionSpec | LatentSpec | SparseSpec | DeltaSpec | LightningSpec | Mamba2Spec | LinearSpec
)


class ModelSpec(Spec):
    shape: Shape
    pattern: tuple[Annotated[BuiltinMixer | PluginSpec, Field(discriminator="kind")], ...]

    @classmethod
    def of(cls, shape: Shape, pattern: Sequence[MixerSpec]) -> Self:
        """Size the mixers and keep their shortest period, so that equal models have equal specs."""
        layers = list(islice(cycle(mixer.sized(shape) for mixer in pattern), shape.layers))
        period = next(n for n in range(1, shape.layers + 1) if layers[n:] == layers[:-n])
        return cls.model_validate({"shape": shape, "pattern": layers[:period]})

    @property
    def mixers(self) -> list[MixerSpec]:
        return list(islice(cycle(self.pattern), self.shape.layers))

    @property
    def has_plugin(self) -> bool:
        return any(isinstance(mixer, PluginSpec) for mixer in self.pattern)

    def cache_layout(self) -> CacheLayout:
        return CacheLayout(layers=tuple(mixer.slots(self.shape) for mixer in self.mixers))

    def reshaped(self, **changes: int) -> Self:
        """The same mixers, with the sizes that they have now, in another shape."""
        return self.replace(shape=self.shape.replace(**changes))

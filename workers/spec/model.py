"""A model: a shape, and a pattern of mixers that repeats over its layers."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Annotated, Self

from pydantic import Field

from workers.errors import UnsuitedError
from workers.spec.attention import AttentionSpec
from workers.spec.base import Spec
from workers.spec.cache import CacheLayout, Slot
from workers.spec.grouped_tied import GroupedTiedSpec
from workers.spec.hosted import BackendName, Hosted, HostedLayer
from workers.spec.io_layers import IOLayers, TokenIO, TranslationIO
from workers.spec.latent import LatentSpec, SparseSpec
from workers.spec.layer_plan import LayerPlan
from workers.spec.method import Method, in_formats
from workers.spec.mixer import MixerSpec
from workers.spec.plugin import PluginSpec
from workers.spec.recurrent import DeltaSpec, LightningSpec, LinearSpec, Mamba2Spec
from workers.spec.shape import Shape

# The registry. Each `kind` of each class here is a variant's name, and is tested as one.
BuiltinMixer = (
    AttentionSpec
    | GroupedTiedSpec
    | LatentSpec
    | SparseSpec
    | DeltaSpec
    | LightningSpec
    | Mamba2Spec
    | LinearSpec
)
CONVOLUTION_SLOT = "layer.convolution"


def for_task(mixer: MixerSpec, ends: IOLayers | None) -> MixerSpec:
    """Return the mixer as a task with these input and output layers needs it, if it suits one."""
    is_pair = isinstance(ends, TranslationIO)
    if reason := mixer.unsuited(encoder=ends is not None) or (is_pair and mixer.unsuited(False)):
        raise UnsuitedError(reason)
    if not isinstance(mixer, AttentionSpec):
        if is_pair:
            raise UnsuitedError("it has no form for cross-attention")
    elif mixer.plus and not mixer.channels:  # the paper's numbers
        return mixer.replace(channels=10 if isinstance(ends, TokenIO) else 50)
    return mixer


class ModelSpec(Spec):
    shape: Shape
    pattern: tuple[
        Annotated[BuiltinMixer | PluginSpec | HostedLayer, Field(discriminator="kind")], ...
    ]
    ends: IOLayers | None = None
    """The input and output layers. Stored specs and job ids use this field's name."""
    cache: Method | None = None
    """The method of the cache. It applies to scoring and decoding, and never to training."""
    balanced: bool = False
    """Whether a released model's weights are rescaled, so that its cache rounds better."""
    hosted: Hosted | None = None
    """Set if `transformers` runs the model. Its shape then has only its main sizes."""

    @classmethod
    def of(cls, shape: Shape, pattern: Sequence[MixerSpec], ends: IOLayers | None = None) -> Self:
        """Make a model's spec, with the mixers' sizes filled in."""
        sized = [for_task(mixer, ends).sized(shape) for mixer in pattern]
        return cls.of_layers(shape, list(islice(cycle(sized), shape.layers)), ends)

    @classmethod
    def of_layers(cls, shape: Shape, layers: list[MixerSpec], ends: IOLayers | None) -> Self:
        """The layers are cut to their shortest repeat, so that equal models have equal specs."""
        period = next(n for n in range(1, shape.layers + 1) if layers[n:] == layers[:-n])
        return cls.model_validate({"shape": shape, "pattern": layers[:period], "ends": ends})

    @classmethod
    def of_plans(cls, shape: Shape, plans: Sequence[LayerPlan], hosted: Hosted) -> Self:
        return cls.of_layers(shape, list(map(HostedLayer.of, plans)), None).replace(hosted=hosted)

    @property
    def backend(self) -> BackendName:
        return "transformers" if self.hosted else "native"

    @property
    def mixers(self) -> list[MixerSpec]:
        return list(islice(cycle(self.pattern), self.shape.layers))

    @property
    def cross_mixers(self) -> list[AttentionSpec]:
        if not isinstance(self.ends, TranslationIO):
            return []
        return [mixer.crossed() for mixer in self.mixers if isinstance(mixer, AttentionSpec)]

    @property
    def has_plugin(self) -> bool:
        return any(isinstance(mixer, PluginSpec) for mixer in self.pattern)

    def cache_layout(self) -> CacheLayout:
        """Return what the model caches.

        An encoder caches nothing. A translator's cross-attention is listed after its own layers.
        """
        if self.ends and not self.cross_mixers:
            return CacheLayout(layers=())
        own = [(*mixer.slots(self.shape), *self._convolution_slots()) for mixer in self.mixers]
        cross = [
            tuple(slot.replace(growth="source") for slot in mixer.slots(self.shape))
            for mixer in self.cross_mixers
        ]
        layers = enumerate((*own, *cross))
        return CacheLayout(layers=tuple(in_formats(each, self.cache, n) for n, each in layers))

    def _convolution_slots(self) -> list[Slot]:
        """Return the slot of the convolution's last inputs, if the shape has a convolution."""
        if not (taps := self.shape.convolution):
            return []
        return [Slot(name=CONVOLUTION_SLOT, width=self.shape.width, growth="fixed", limit=taps - 1)]

    def reshaped(self, **changes: int) -> Self:
        """Return this model in another shape. Its mixers keep the sizes that they have now."""
        return self.replace(shape=self.shape.replace(**changes))

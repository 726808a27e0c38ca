"""The causal models: a decoder of tokens, and a translator built on it."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workers.cache.formats import KeyOrder, Matrices
from workers.cache.reading import Reading
from workers.cache.tiers import TieredRows
from workers.kernels.step import Positions, SlotRules, Step, WholeStep
from workers.kernels.tiered import TieredStep
from workers.mixers.attention import Attention
from workers.mixers.base import Mixer
from workers.model.blocks import Stack
from workers.model.cache import Cache
from workers.model.encoders import Encoder
from workers.spec.cache import CacheLayout
from workers.spec.model import ModelSpec

WIDENED_WEIGHTS = 2**22  # so many of an output layer's 16-bit weights become float32 at once


def _key_order(spec: ModelSpec) -> KeyOrder:
    """Our rotated keys are in pairs. A checkpoint of them is laid out as Qwen's or Llama's."""
    if not spec.shape.rotary:
        return KeyOrder()
    is_qwen = spec.shape.biases == ("qkv",) or getattr(spec.pattern[0], "qk_norm", False)
    return KeyOrder("qwen2" if is_qwen else "llama", paired=True)


class Decoder(Stack):
    def __init__(
        self,
        spec: ModelSpec,
        dropout: float = 0.0,
        mixers: Sequence[Mixer] = (),
        positions: int | None = None,
    ) -> None:
        cross = [Attention(each, spec.shape, cross=True) for each in spec.cross_mixers]
        super().__init__(spec, dropout, mixers, positions, cross)
        self.embedding = nn.Embedding(spec.shape.vocab, spec.shape.width)
        self.head = None if spec.shape.tied else nn.Embedding(spec.shape.vocab, spec.shape.width)
        self.matrices: Matrices = {}
        """What calibration found for fitted formats. Set it before the first pass."""

    @property
    def output_weight(self) -> Tensor:
        """The output layer's matrix [vocab, width]."""
        return (self.embedding if self.head is None else self.head).weight

    @cached_property
    def _layout(self) -> CacheLayout:
        return self.spec.cache_layout()

    @cached_property
    def slot_rules(self) -> list[SlotRules]:
        rules = SlotRules.of_layers(self._layout, _key_order(self.spec), self.matrices)
        return rules[: len(self.blocks)]

    def new_cache(self, batch: int, capacity: int, source_length: int = 0) -> Cache:
        layout, weight = self.spec.cache_layout(), self.embedding.weight
        return Cache(layout, batch, capacity, weight.dtype, weight.device, source_length)

    def steps(self, tokens: Tensor, cache: Cache | None = None) -> list[Step]:
        """Make a `Step` for each layer. With a cache, the tokens follow those that it holds."""
        time = tokens.shape[1]
        start = cache.advance(time) if cache else 0
        index = torch.arange(start, start + time, device=tokens.device)
        positions = Positions(index, self.spec.shape.rope)
        slots = cache.layers[: len(self.blocks)] if cache else [None] * len(self.blocks)
        readings, steps = self._readings(tokens, cache), list[Step]()
        for number, (layer, rules) in enumerate(zip(slots, self.slot_rules, strict=True)):
            if reading := readings.get(rules.source):
                borrows = rules.source != number
                steps.append(TieredStep(positions, start, layer, rules, reading, borrows))
            else:
                steps.append(Step(positions, start, layer, rules))
        return steps

    def _readings(self, tokens: Tensor, cache: Cache | None) -> dict[int, Reading]:
        """Begin the pass of each layer with tiers. Without a cache, it starts from empty ones."""
        (batch, time), weight = tokens.shape, self.embedding.weight
        tiers = (
            cache.tiers
            if cache
            else {
                number: TieredRows(slots, number, batch, weight.dtype, weight.device)
                for number, slots in self._layout.tiered().items()
            }
        )
        return {n: Reading(held, time, self.slot_rules[n].forms) for n, held in tiers.items()}

    def hidden(self, tokens: Tensor, *steps: Sequence[Step]) -> Tensor:
        return self.transform(self.embed(self.embedding, tokens), *steps)

    @property
    def _widens_output(self) -> bool:
        """Whether the last norm is held in float32 beside 16-bit weights, as a released model's is.

        Its output layer then computes in float32 too. bfloat16 would round a logit of 100 to a
        multiple of 0.5, which changes the predictions more than most cache formats do.
        """
        return any(each.dtype != self.output_weight.dtype for each in self.norm.parameters())

    def features(self, hidden: Tensor) -> Tensor:
        """Return the input of the output layer."""
        normed: Tensor = self.norm(hidden.float() if self._widens_output else hidden)
        return normed

    def output(self, features: Tensor) -> Tensor:
        """[..., width] -> [..., vocab]"""
        if not self._widens_output:
            return F.linear(features, self.output_weight)
        parts = self.output_weight.split(WIDENED_WEIGHTS // self.spec.shape.width)
        with torch.autocast(features.device.type, enabled=False):
            return torch.cat([F.linear(features, part.float()) for part in parts], dim=-1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(self.features(hidden))

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """[batch, time] -> [batch, time, vocab]"""
        return self.logits(self.hidden(tokens, self.steps(tokens, cache)))

    def matrix_macs(self) -> int:
        return super().matrix_macs() + self.spec.shape.context * self.embedding.weight.numel()


class Translator(Decoder):
    """The encoder-decoder of Vaswani et al. (2017). One embedding serves both sides."""

    def __init__(
        self,
        spec: ModelSpec,
        dropout: float = 0.0,
        mixers: Sequence[Mixer] = (),
        positions: int | None = None,
    ) -> None:
        super().__init__(spec, dropout, mixers, positions)
        self.encoder = Encoder(spec, dropout, positions=positions)

    def encode(self, source: Tensor, visible: Tensor) -> Tensor:
        return self.encoder.encode(self.embed(self.embedding, source), visible)

    def follow(
        self, tokens: Tensor, encoded: Tensor, visible: Tensor, cache: Cache | None = None
    ) -> Tensor:
        """Return the hidden states of target tokens. The source's keys are cached on first use."""
        source = None if cache and cache.length else encoded
        steps = self.steps(tokens, cache)
        slots = cache.layers[len(steps) :] if cache else [None] * len(steps)
        positions = Positions(steps[0].positions)
        return self.hidden(tokens, steps, [WholeStep(positions, visible, source, s) for s in slots])

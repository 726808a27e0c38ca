"""The decoder: tied embeddings around a stack of mixers and feed-forward layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workers.cache import Cache
from workers.kernels import fused
from workers.layers import Projections, RMSNorm
from workers.mixers.base import Mixer
from workers.spec.model import ModelSpec
from workers.spec.shape import Shape
from workers.step import Positions, Step


def _norm(shape: Shape) -> nn.Module:
    return RMSNorm(shape.width) if shape.style == "llama" else nn.LayerNorm(shape.width)


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        parts = ("gate", "up") if shape.style == "llama" else ("up",)
        self.project = Projections(shape.width, dict.fromkeys(parts, shape.ffn), shape.bias)
        self.down = nn.Linear(shape.ffn, shape.width, shape.bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        hidden = self.project(x)
        if "gate" not in self.project.parts:
            hidden = F.gelu(hidden, approximate="tanh")
        elif step.decoding:
            hidden = step.swiglu(*hidden.chunk(2, dim=-1))
        else:
            hidden = fused.swiglu(hidden)
        y: Tensor = self.down(hidden)
        return y


class Block(nn.Module):
    def __init__(self, shape: Shape, mixer: Mixer, dropout: float) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = _norm(shape), mixer
        self.ffn_norm, self.ffn = _norm(shape), FeedForward(shape)
        self.dropout = dropout

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = x + F.dropout(self.mixer(self.mixer_norm(x), step), self.dropout, self.training)
        return x + F.dropout(self.ffn(self.ffn_norm(x), step), self.dropout, self.training)


class Decoder(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        dropout: float = 0.0,
        mixers: Sequence[Mixer] = (),
        positions: int | None = None,
    ) -> None:
        """`positions` sizes the position table, where there is one, for another context."""
        super().__init__()
        self.spec = spec
        shape = spec.shape
        self.embedding = nn.Embedding(shape.vocab, shape.width)
        rows = positions or shape.context
        self.position_table = None if shape.rotary else nn.Embedding(rows, shape.width)
        self.mixers = mixers or [each.build(shape, layer) for layer, each in enumerate(spec.mixers)]
        self.blocks = nn.ModuleList(Block(shape, mixer, dropout) for mixer in self.mixers)
        self.norm = _norm(shape)

    def new_cache(self, batch: int, capacity: int) -> Cache:
        weight = self.embedding.weight
        return Cache(self.spec.cache_layout(), batch, capacity, weight.dtype, weight.device)

    def steps(
        self, tokens: Tensor, cache: Cache | None = None, auxiliary: bool = False
    ) -> list[Step]:
        """A plain step for each layer. With a cache, the tokens follow those that it holds."""
        time = tokens.shape[1]
        start = cache.advance(time) if cache else 0
        positions = Positions(torch.arange(start, start + time, device=tokens.device))
        slots = cache.layers if cache else [None] * len(self.blocks)
        return [Step(positions, start, layer, auxiliary) for layer in slots]

    def hidden(self, tokens: Tensor, steps: Sequence[Step]) -> Tensor:
        x: Tensor = self.embedding(tokens)
        if self.position_table is not None:
            x = x + self.position_table(steps[0].positions)
        for block, step in zip(self.blocks, steps, strict=True):
            x = block(x, step)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(self.norm(hidden), self.embedding.weight)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """[batch, time] -> [batch, time, vocab]"""
        return self.logits(self.hidden(tokens, self.steps(tokens, cache)))

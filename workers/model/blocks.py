"""The blocks that every model stacks, in each style."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workers.kernels.step import Step
from workers.mixers.base import Mixer
from workers.mixers.layers import Projections, RMSNorm, sinusoids
from workers.spec.model import CONVOLUTION_SLOT, ModelSpec
from workers.spec.shape import Shape


def _norm(shape: Shape) -> nn.Module:
    if shape.style == "llama":
        return RMSNorm(shape.width, epsilon=shape.epsilon)
    return nn.LayerNorm(shape.width, shape.epsilon)


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.style = shape.style
        parts = ("gate", "up") if shape.style == "llama" else ("up",)
        bias = shape.has_bias("ffn")
        self.project = Projections(shape.width, dict.fromkeys(parts, shape.ffn), bias)
        self.down = nn.Linear(shape.ffn, shape.width, bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        hidden = self.project(x)
        if self.style == "original":
            hidden = F.relu(hidden)
        elif self.style == "gpt2":
            hidden = F.gelu(hidden, approximate="tanh")
        else:
            hidden = step.swiglu_halves(hidden)
        y: Tensor = self.down(hidden)
        return y


class InputConvolution(nn.Module):
    """Adds a causal, depthwise convolution of x to x (the Canon layer, arXiv 2512.17351)."""

    def __init__(self, taps: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(taps, width))

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return x + step.convolve(CONVOLUTION_SLOT, x, self.weight)


class Block(nn.Module):
    def __init__(self, shape: Shape, mixer: Mixer, cross: Mixer | None, dropout: float) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = _norm(shape), mixer
        taps = shape.convolution
        self.convolution = InputConvolution(taps, shape.width) if taps else None
        self.cross_norm, self.cross = cross and _norm(shape), cross
        self.ffn_norm, self.ffn = _norm(shape), FeedForward(shape)
        self.dropout, self.norm_first = dropout, shape.style != "original"

    def forward(self, x: Tensor, step: Step, cross_step: Step | None = None) -> Tensor:
        x = self._residual(x, self.mixer_norm, self._mix, step)
        if self.cross and self.cross_norm and cross_step:
            x = self._residual(x, self.cross_norm, self.cross, cross_step)
        return self._residual(x, self.ffn_norm, self.ffn, step)

    def _mix(self, x: Tensor, step: Step) -> Tensor:
        y: Tensor = self.mixer(self.convolution(x, step) if self.convolution else x, step)
        return y

    def _residual(
        self, x: Tensor, norm: nn.Module, branch: Callable[[Tensor, Step], Tensor], step: Step
    ) -> Tensor:
        update = branch(norm(x) if self.norm_first else x, step)
        y = x + F.dropout(update, self.dropout, self.training)
        return y if self.norm_first else norm(y)


def _recomputed(block: nn.Module, x: Tensor, steps: Sequence[Step]) -> Tensor:
    """Run a block and keep only its input. The backward pass runs it again, on copied steps."""
    passes = iter((steps, [step.copy() for step in steps]))
    y: Tensor = checkpoint(lambda x: block(x, *next(passes)), x, use_reentrant=False)
    return y


class SinusoidTable(nn.Module):
    """A fixed table of positions. It is looked up like a learned one, so both decode alike."""

    weight: Tensor

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", sinusoids(torch.arange(rows), width), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions, self.weight)


class Stack(nn.Module):
    """A position table, the blocks and a last norm. Subclasses add input and output layers."""

    def __init__(
        self,
        spec: ModelSpec,
        dropout: float = 0.0,
        mixers: Sequence[Mixer] = (),
        positions: int | None = None,
        cross: Sequence[Mixer] = (),
    ) -> None:
        """`positions` is the length of the position table, if it is not the shape's context."""
        super().__init__()
        self.spec, shape = spec, spec.shape
        self.position_table: nn.Embedding | SinusoidTable | None = None
        if shape.has_position_table:
            table = nn.Embedding if shape.position_code == "learned" else SinusoidTable
            self.position_table = table(positions or shape.table_rows or shape.context, shape.width)
        self.mixers = mixers or [each.build(shape, layer) for layer, each in enumerate(spec.mixers)]
        self.blocks = nn.ModuleList(
            Block(shape, mixer, cross[layer] if cross else None, dropout)
            for layer, mixer in enumerate(self.mixers)
        )
        self._auxiliary_losses: list[Tensor] | None = None
        self.recomputes = False
        """Whether training recomputes each block's activations, in order to save memory."""
        self.norm = nn.Identity() if shape.style == "original" else _norm(shape)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @contextmanager
    def auxiliary_losses(self) -> Iterator[list[Tensor]]:
        """Ask the mixers for their own losses, and collect them from the passes made inside."""
        self._auxiliary_losses = []
        try:
            yield self._auxiliary_losses
        finally:
            self._auxiliary_losses = None

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        """Look up the tokens. Style `original` scales them up to the size of its sinusoids."""
        shape = self.spec.shape
        x: Tensor = table(tokens)
        return x * shape.width**0.5 if shape.style == "original" else x

    def transform(self, x: Tensor, *steps: Sequence[Step]) -> Tensor:
        """Run the blocks. `steps` is a list with a step for each block; a translator has two."""
        if self.position_table is not None:
            x = x + self.position_table(steps[0][0].positions)
        recomputes = self.recomputes and torch.is_grad_enabled()
        for block, *own in zip(self.blocks, *steps, strict=True):
            own[0].auxiliary = self._auxiliary_losses is not None
            x = _recomputed(block, x, own) if recomputes else block(x, *own)
            own[0].finish()
            if self._auxiliary_losses is not None:
                self._auxiliary_losses += own[0].losses
        return x

    def matrix_macs(self) -> int:
        """Count the multiply-adds by weights in one pass over the shape's context."""
        layers = (each for each in self.modules() if isinstance(each, nn.Linear | InputConvolution))
        return self.spec.shape.context * sum(layer.weight.numel() for layer in layers)

"""Finds what a training pass keeps for its backward pass, without allocating any of it.

Each mixer runs once on the meta device, where tensors have only shapes. So the count holds for
every design, and for plug-ins.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workers.kernels.step import Positions, SlotRules, Step, WholeStep
from workers.spec.attention import AttentionSpec
from workers.spec.base import ELEMENT_BYTES, Dtype
from workers.spec.model import ModelSpec

LONGEST_TRACED = 2048  # a longer context is extrapolated, since some mixers loop over it


@dataclass(frozen=True)
class Activations:
    """What one block keeps for one example, and the torch operations of its mixer's pass."""

    saved_bytes: float
    operations: float


class _KeepsItsInputs(torch.autograd.Function):
    """Stands in for a fused kernel, which the meta device would take apart."""

    @staticmethod
    def forward(context: Any, out: Tensor, *kept: Tensor) -> Tensor:
        context.save_for_backward(*kept)
        return out.view_as(out)


_keeping: Callable[..., Any] = _KeepsItsInputs.apply


class _Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[int, torch.UntypedStorage] = {}
        self.operations = 0

    def keep(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.saved[id(storage)] = storage

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            query, _, values = args[:3]
            batch, heads, time, _ = query.shape
            out = query.new_empty(batch, time, heads, values.shape[-1]).transpose(1, 2)
            kept = [each for each in args if isinstance(each, Tensor)]
            result = _keeping(out, out, *kept)
        elif func is F.rms_norm:
            result = _keeping(torch.empty_like(args[0]), args[0])
        else:
            result = func(*args, **(kwargs or {}))
        self.operations += isinstance(result, Tensor) and result.requires_grad
        return result


def _mixers(spec: ModelSpec, time: int, dtype: torch.dtype) -> list[Activations]:
    """Trace each mixer of the pattern on one example."""
    found, positions = [], Positions(torch.arange(time), spec.shape.rope)
    rules = SlotRules.of_layers(spec.replace(cache=None).cache_layout())
    for layer, settings in enumerate(spec.pattern):
        mixer, trace = settings.build(spec.shape, layer).to(dtype), _Trace()
        step = WholeStep(positions) if spec.ends else Step(positions, rules=rules[layer])
        step.auxiliary = True
        x = torch.empty(1, time, spec.shape.width, dtype=dtype, requires_grad=True)
        with trace, torch.autograd.graph.saved_tensors_hooks(trace.keep, torch.as_tensor):
            mixer(x, step)
        weights = {id(each.untyped_storage()) for each in mixer.parameters()}
        saved = sum(each.nbytes() for key, each in trace.saved.items() if key not in weights)
        found.append(Activations(saved, trace.operations))
    return found


def _traced(spec: ModelSpec, time: int, dtype: Dtype) -> list[Activations]:
    with torch.device("meta"), torch.enable_grad():
        try:
            return _mixers(spec, time, getattr(torch, dtype))
        except Exception:
            if not any(mixer.kind == "plugin" for mixer in spec.pattern):
                raise
    # A plug-in may need its tensors' values. It is then counted as MHA.
    return _traced(ModelSpec.of(spec.shape, [AttentionSpec()]), time, dtype)


def _extrapolated(half: float, whole: float, ratio: float) -> float:
    """Continue a·t + b·t² from t = 1/2 and t = 1 to t = `ratio`."""
    square = max(0, 2 * (whole - 2 * half))
    return (whole - square) * ratio + square * ratio**2


@cache
def activations(spec: ModelSpec, dtype: Dtype, dropout: bool) -> tuple[Activations, ...]:
    """Return each block's activations. A translator's encoder and cross-attention count too."""
    shape, element = spec.shape, ELEMENT_BYTES[dtype]
    mixers = _traced(spec, min(shape.context, LONGEST_TRACED), dtype)
    if (ratio := shape.context / LONGEST_TRACED) > 1:
        mixers = [
            Activations(
                _extrapolated(half.saved_bytes, whole.saved_bytes, ratio),
                _extrapolated(half.operations, whole.operations, ratio),
            )
            for half, whole in zip(_traced(spec, LONGEST_TRACED // 2, dtype), mixers, strict=True)
        ]
    # Each norm keeps the residual stream, which is in float32, and the FFN keeps its input.
    wide = 2 * 4 + element + 2 * dropout + 2 * 4 * bool(shape.convolution)
    hidden = {"llama": 3, "gpt2": 2, "original": 1}[shape.style] * element
    rest = shape.context * (shape.width * wide + shape.ffn * hidden)
    blocks = [
        Activations(rest + each.saved_bytes, each.operations)
        for each in islice(cycle(mixers), shape.layers)
    ]
    crosses = [Activations(2 * b.saved_bytes - rest, 2 * b.operations) for b in blocks]
    return tuple(blocks + crosses if spec.cross_mixers else blocks)

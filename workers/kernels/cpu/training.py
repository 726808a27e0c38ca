"""Fused RMSNorm, SwiGLU and cross-entropy for training on a CPU.

These operations are bound by memory. Each makes one pass over its data forwards and one backwards.
Eager torch makes three to ten passes, and `torch.compile` would need a C++ compiler.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from workers.kernels.cpu.jit import (
    Array,
    Indices,
    kernel,
    routine,
    share_of,
    signed,
    use_torch_threads,
)
from workers.kernels.cpu.simd import (
    Pointer,
    address,
    exp,
    largest,
    load,
    sigmoid,
    splat,
    store,
    total,
)
from workers.kernels.fused import LANES

MATRIX = "f4[:, ::1]"


@routine
def _row(x: Array, r: int) -> Pointer:
    return address(x) + signed(r) * x.shape[1]


@routine
def _softmax_loss(row: Pointer, width: int, target: int) -> float:
    wide, chosen = width - width % 32, row[target]
    maximum, sums = chosen, splat(0, 32)
    for i in range(0, wide, 32):
        maximum = max(maximum, largest(load(row + i, 32)))
    for i in range(wide, width):
        maximum = max(maximum, row[i])
    for i in range(0, wide, 32):
        weights = exp(load(row + i, 32) - splat(maximum, 32))
        store(row + i, weights)
        sums = sums + weights
    denominator = total(sums)
    for i in range(wide, width):
        row[i] = math.exp(row[i] - maximum)
        denominator += row[i]
    share = np.float32(1) / denominator
    for i in range(width):
        row[i] *= share
    row[target] -= 1
    return float(math.log(denominator) + maximum - chosen)


@kernel(f"{MATRIX}, f4[::1], f4, {MATRIX}, f4[::1]", parallel=True)
def _rms_forward(x: Array, gain: Array, epsilon: float, out: Array, factors: Array) -> None:
    width = len(gain)
    for r in prange(len(x)):
        row, result, sums = _row(x, r), _row(out, r), splat(0, LANES)
        for i in range(0, width, LANES):
            sums = sums + load(row + i, LANES) * load(row + i, LANES)
        factors[r] = 1 / math.sqrt(total(sums) / np.float32(width) + epsilon)
        factor = splat(factors[r], LANES)
        for i in range(0, width, LANES):
            store(result + i, load(row + i, LANES) * factor * load(address(gain) + i, LANES))


@kernel(f"{MATRIX}, {MATRIX}, f4[::1], f4[::1], {MATRIX}, {MATRIX}", parallel=True)
def _rms_backward(
    grad: Array, x: Array, gain: Array, factors: Array, grad_x: Array, grad_gains: Array
) -> None:
    """Compute the gradients. `grad_gains` receives one row of partial sums for each thread."""
    width = len(gain)
    for part in prange(len(grad_gains)):
        (first, end), gains = share_of(len(x), part, len(grad_gains)), _row(grad_gains, part)
        for r in range(first, end):
            row, incoming, result = _row(x, r), _row(grad, r), _row(grad_x, r)
            factor, sums = splat(factors[r], LANES), splat(0, LANES)
            for i in range(0, width, LANES):
                own = load(incoming + i, LANES) * load(row + i, LANES) * factor
                store(gains + i, load(gains + i, LANES) + own)
                sums = sums + own * load(address(gain) + i, LANES)
            along = splat(total(sums) / np.float32(width), LANES) * factor
            for i in range(0, width, LANES):
                own = load(incoming + i, LANES) * load(address(gain) + i, LANES)
                store(result + i, (own - load(row + i, LANES) * along) * factor)


@kernel(f"{MATRIX}, {MATRIX}", parallel=True)
def _swiglu_forward(joined: Array, out: Array) -> None:
    width = out.shape[1]
    for r in prange(len(out)):
        row, result = _row(joined, r), _row(out, r)
        for i in range(0, width, LANES):
            gate = load(row + i, LANES)
            store(result + i, sigmoid(gate) * gate * load(row + (width + i), LANES))


@kernel(f"{MATRIX}, {MATRIX}, {MATRIX}", parallel=True)
def _swiglu_backward(grad: Array, joined: Array, out: Array) -> None:
    width = grad.shape[1]
    for r in prange(len(grad)):
        incoming, row, result = _row(grad, r), _row(joined, r), _row(out, r)
        for i in range(0, width, LANES):
            gate, one = load(row + i, LANES), splat(1, LANES)
            opened = sigmoid(gate)
            passed = load(incoming + i, LANES) * opened
            slope = one + gate * (one - opened)
            store(result + i, passed * slope * load(row + (width + i), LANES))
            store(result + (width + i), passed * gate)


@kernel(f"{MATRIX}, i8[::1], f4[::1]", parallel=True)
def _cross_entropy(logits: Array, targets: Indices, losses: Array) -> None:
    """Compute the losses, and overwrite the logits with their gradient, softmax − one-hot."""
    for r in prange(len(logits)):
        losses[r] = _softmax_loss(_row(logits, r), logits.shape[1], targets[r])


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous()
        out, factors = torch.empty_like(x), x.new_empty(x.numel() // len(gain))
        use_torch_threads()
        _rms_forward(_rows(x), _copied(gain), epsilon, _rows(out), factors.numpy())
        context.save_for_backward(x, gain, factors)
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, factors = context.saved_tensors
        grad_x, grad_gains = torch.empty_like(x), x.new_zeros(use_torch_threads(), len(gain))
        _rms_backward(
            _rows(grad), _rows(x), _copied(gain), factors.numpy(), _rows(grad_x), _rows(grad_gains)
        )
        return grad_x, grad_gains.sum(0), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, joined: Tensor) -> Tensor:
        out = joined.new_empty(*joined.shape[:-1], joined.shape[-1] // 2)
        use_torch_threads()
        _swiglu_forward(_rows(joined), _rows(out))
        context.save_for_backward(joined)
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        (joined,) = context.saved_tensors
        out: Tensor = joined.new_empty(joined.shape)
        _swiglu_backward(_rows(grad), _rows(joined), _rows(out))
        return out


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        if targets.min() < 0 or targets.max() >= len(weight):
            raise IndexError("a target is outside the vocabulary")
        logits, losses = x @ weight.T, x.new_empty(len(x))
        use_torch_threads()
        _cross_entropy(_rows(logits), targets.contiguous().numpy(), losses.numpy())
        context.save_for_backward(x, weight, logits)
        return losses.mean()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, grad_logits = context.saved_tensors
        scale = grad / len(x)
        return (grad_logits @ weight).mul_(scale), grad_logits.T @ (x * scale), None


def _rows(x: Tensor) -> Array:
    array: Array = x.detach().contiguous().view(-1, x.shape[-1]).numpy()
    return array


def _copied(weight: Tensor) -> Array:
    """A NumPy view would pin the weight's storage, which sharding frees after each pass."""
    array: Array = weight.detach().clone().numpy()
    return array


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    out: Tensor = _RMSNorm.apply(x, gain, epsilon)  # type: ignore[no-untyped-call]
    return out


def swiglu(joined: Tensor) -> Tensor:
    """Return SiLU of the first half of the last dimension, times the second half."""
    out: Tensor = _SwiGLU.apply(joined)  # type: ignore[no-untyped-call]
    return out


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy of the logits x·weightᵀ."""
    out: Tensor = _LinearCrossEntropy.apply(x, weight, targets)  # type: ignore[no-untyped-call]
    return out

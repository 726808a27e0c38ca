"""Causal attention for training on a CPU.

Torch's kernel works in blocks of 512 keys, so at the short contexts that a CPU can train, it also
computes the masked half of the scores. This kernel takes 16 queries at a time with only the keys
that they can see. The backward pass recomputes the attention weights instead of storing them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from workers.kernels.cpu.jit import Array, aligned_rows, kernel, routine, signed, use_torch_threads
from workers.kernels.cpu.simd import (
    AVX512,
    Pointer,
    address,
    exp,
    larger,
    largest,
    load,
    load_rows,
    splat,
    store,
    total,
)
from workers.kernels.layout import dense_rows

BLOCK = 16
WIDEST = 64 if AVX512 else 16  # The registers hold four rows of this many sums.
HEADS = "f4[:, :, :, :], "


@cache  # Without AVX-512, the widest is the one of 16 lanes.
def _multiplier(lanes: int) -> Callable[..., None]:
    @routine
    def multiply(
        out: Pointer,
        pitch: int,
        left: Pointer,
        row: int,
        column: int,
        right: Pointer,
        stride: int,
        apart: int,
        rows: int,
        depth: int,
        keep: bool,
    ) -> None:
        """Compute left[rows, depth]·right[depth, lanes], and add it to `out` if `keep`.

        With 64 lanes, a row of `right` is four pieces that start `apart` elements from each other.
        """
        for r in range(0, rows, 4):
            x, y = left + r * row, out + r * pitch
            a = b = c = d = splat(0, lanes)
            if keep:
                a, b = load(y, lanes), load(y + pitch, lanes)
                c, d = load(y + 2 * pitch, lanes), load(y + 3 * pitch, lanes)
            for k in range(depth):
                source, at = right + k * stride, x + k * column
                vector = load_rows(source, apart, 16) if lanes == 64 else load(source, lanes)
                a, b = a + splat(at[0], lanes) * vector, b + splat(at[row], lanes) * vector
                c = c + splat(at[2 * row], lanes) * vector
                d = d + splat(at[3 * row], lanes) * vector
            store(y, a)
            store(y + pitch, b)
            store(y + 2 * pitch, c)
            store(y + 3 * pitch, d)

    return multiply


_multiply_widest, _multiply_16, _multiply_8 = map(_multiplier, (WIDEST, 16, 8))


@routine
def _product(left: Array, right: Array, out: Array, keep: bool) -> None:
    """Write left·right to `out`, or add it if `keep`. `left` may be a transposed view."""
    (rows, depth), pitch, stride = left.shape, out.strides[0] // 4, right.strides[0] // 4
    x = address(left), left.strides[0] // 4, left.strides[1] // 4
    i = 0
    while i < out.shape[1]:
        columns = out.shape[1] - i
        task = address(out) + i, pitch, *x, address(right) + i, stride, 16, rows, depth, keep
        if columns >= WIDEST:
            _multiply_widest(*task)
        elif columns >= 16:
            _multiply_16(*task)
        else:
            _multiply_8(*task)
        i += WIDEST if columns >= WIDEST else 16


@routine
def _packed(x: Array) -> tuple[Array, Array]:
    """Copy a head [time, dim] twice: densely, and as transposed blocks [blocks, dim, BLOCK]."""
    time, width = x.shape
    dense = aligned_rows(time, width)
    blocks = aligned_rows(time, width).reshape(time // BLOCK, width, BLOCK)
    for t in range(time):
        row, column = address(x[t]), address(blocks[t // BLOCK]) + t % BLOCK
        for i in range(width):
            dense[t, i] = row[i]
        for i in range(width):
            column[i * BLOCK] = row[i]
    return dense, blocks


@routine
def _dot_products(x: Array, blocks: Array, first: int, end: int, out: Array) -> None:
    """Compute out[r, s − first] = x[r]·(row s of the packed head), for first ≤ s < end."""
    left, width, s = (address(x), x.strides[0] // 4, 1), x.shape[1], first
    while s < end:
        right = address(blocks) + s * width, BLOCK, BLOCK * width
        task = address(out) + (s - first), out.shape[1], *left, *right, BLOCK, width, False
        if s + WIDEST <= end:
            _multiply_widest(*task)
            s += WIDEST
        else:
            _multiply_16(*task)
            s += BLOCK


@routine
def _weights(
    query: Array, blocks: Array, start: int, window: int, scale: float, out: Array
) -> tuple[int, int]:
    """Compute the softmax weights of a block of queries, and return the range of their keys."""
    first, end = max(0, start - window + 1) // BLOCK * BLOCK, start + BLOCK
    _dot_products(query, blocks, first, end, out)
    for r in range(BLOCK):
        row, low, high = (
            address(out[r]),
            max(0, start + r - window + 1 - first),
            start + r + 1 - first,
        )
        _fill_outside(row, low, high, end - first, -np.inf)
        maxima, sums = load(row, 16), splat(0, 16)
        for s in range(0, end - first, 16):
            maxima = larger(maxima, load(row + s, 16))
        maximum = splat(largest(maxima), 16)
        for s in range(0, end - first, 16):
            weights = exp((load(row + s, 16) - maximum) * splat(scale, 16))
            store(row + s, weights)
            sums = sums + weights
        share = splat(1 / total(sums), 16)
        for s in range(0, end - first, 16):
            store(row + s, load(row + s, 16) * share)
        _fill_outside(row, low, high, end - first, 0.0)  # Our `exp` never returns exactly 0.
    return first, end


@routine
def _fill_outside(row: Pointer, low: int, high: int, length: int, value: float) -> None:
    for s in range(low):
        row[s] = value
    for s in range(high, length):
        row[s] = value


@routine
def _forward_group(
    query: Array, key: Array, value: Array, window: int, scale: float, out: Array
) -> None:
    blocks, values = _packed(key)[1], _packed(value)[0]
    weights = aligned_rows(BLOCK, len(key) + 16)  # Padding avoids cache conflicts.
    for head in range(len(query)):
        for start in range(0, len(key), BLOCK):
            rows = slice(start, start + BLOCK)
            first, end = _weights(query[head, rows], blocks, start, window, scale, weights)
            _product(weights[:, : end - first], values[first:end], out[head, rows], False)


@routine
def _backward_group(
    query: Array,
    key: Array,
    value: Array,
    grad: Array,
    window: int,
    scale: float,
    grad_query: Array,
    grad_key: Array,
    grad_value: Array,
) -> None:
    (keys, key_blocks), value_blocks = _packed(key), _packed(value)[1]
    weights, grad_scores = aligned_rows(BLOCK, len(key) + 16), aligned_rows(BLOCK, len(key) + 16)
    for head in range(len(query)):
        for start in range(0, len(key), BLOCK):
            rows = slice(start, start + BLOCK)
            queries, incoming = query[head, rows], grad[head, rows]
            first, end = _weights(queries, key_blocks, start, window, scale, weights)
            _dot_products(incoming, value_blocks, first, end, grad_scores)
            for r in range(BLOCK):  # This is the gradient of the softmax.
                p, grad_row, sums = address(weights[r]), address(grad_scores[r]), splat(0, 16)
                for s in range(0, end - first, 16):
                    sums = sums + load(p + s, 16) * load(grad_row + s, 16)
                mean = splat(total(sums), 16)
                for s in range(0, end - first, 16):
                    store(
                        grad_row + s,
                        load(p + s, 16) * (load(grad_row + s, 16) - mean) * splat(scale, 16),
                    )
            _product(grad_scores[:, : end - first], keys[first:end], grad_query[head, rows], False)
            _product(grad_scores[:, : end - first].T, queries, grad_key[first:end], True)
            _product(weights[:, : end - first].T, incoming, grad_value[first:end], True)


@kernel(3 * HEADS + "i8, f4, f4[:, :, :, :]", parallel=True)
def _forward(query: Array, key: Array, value: Array, window: int, scale: float, out: Array) -> None:
    group = query.shape[1] // key.shape[1]
    for item in prange(len(key) * key.shape[1]):
        b, g = divmod(signed(item), key.shape[1])
        heads = slice(g * group, (g + 1) * group)
        _forward_group(query[b, heads], key[b, g], value[b, g], window, scale, out[b, heads])


@kernel(7 * HEADS + "i8, f4", parallel=True)
def _backward(
    query: Array,
    key: Array,
    value: Array,
    grad: Array,
    grad_query: Array,
    grad_key: Array,
    grad_value: Array,
    window: int,
    scale: float,
) -> None:
    group = query.shape[1] // key.shape[1]
    for item in prange(len(key) * key.shape[1]):
        b, g = divmod(signed(item), key.shape[1])
        heads = slice(g * group, (g + 1) * group)
        _backward_group(
            query[b, heads], key[b, g], value[b, g], grad[b, heads], window, scale,
            grad_query[b, heads], grad_key[b, g], grad_value[b, g],
        )  # fmt: skip


def _array(x: Tensor) -> Array:
    return dense_rows(x.detach()).numpy()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float
    ) -> Tensor:
        batch, heads, time, _ = query.shape
        # With this memory layout, merging the heads afterwards needs no copy.
        out = query.new_empty(batch, time, heads, value.shape[3]).transpose(1, 2)
        use_torch_threads()
        _forward(_array(query), _array(key), _array(value), window, scale, _array(out))
        context.save_for_backward(query, key, value)
        context.settings = window, scale
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors  # recomputed tensors can be asked for only once
        grads = [x.new_zeros(x.shape) for x in saved]
        arguments: list[Any] = [*map(_array, (*saved, grad, *grads)), *context.settings]
        _backward(*arguments)
        return *grads, None, None


def attend(query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
    """Return causal attention. The length must be a multiple of 16, and the widths of 8."""
    out: Tensor = _Attention.apply(query, key, value, window or key.shape[2], scale)  # type: ignore[no-untyped-call]
    return out

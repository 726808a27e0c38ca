"""Causal attention for training on a CPU.

Torch's kernel works in blocks of 512 keys, so at the short contexts that a CPU can train, it also
computes the masked half of the scores. This kernel takes 16 queries at a time with only the keys
that they can see. Each query has one lane of a vector, so the softmax never adds across lanes. The
backward pass recomputes the attention weights instead of storing them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from workers.kernels.cpu.jit import (
    Array,
    aligned_rows,
    inlined,
    kernel,
    routine,
    signed,
    use_torch_threads,
)
from workers.kernels.cpu.simd import (
    AVX512,
    Pointer,
    address,
    at_least,
    exp,
    keep_alive,
    larger,
    load,
    splat,
    store,
    transpose,
)
from workers.kernels.layout import dense_rows

BLOCK = 16
LANES = np.arange(BLOCK, dtype=np.float32)
HEADS = "f4[:, :, :, :], "
Rows = tuple[Pointer, int]
"""A matrix's first element, and the distance between its rows."""


def _multiplier(lanes: int) -> Callable[..., None]:
    in_eights = AVX512  # Eight sums must be under way at once, and there 16 lanes are only one.

    @inlined
    def start(out: Pointer, pitch: int, keep: bool) -> Any:
        if not keep:
            return splat(0, lanes), splat(0, lanes), splat(0, lanes), splat(0, lanes)
        a, b = load(out, lanes), load(out + pitch, lanes)
        return a, b, load(out + 2 * pitch, lanes), load(out + 3 * pitch, lanes)

    @inlined
    def add(sums: Any, x: Pointer, row: int, vector: Any) -> Any:
        a, b, c, d = sums
        a, b = a + splat(x[0], lanes) * vector, b + splat(x[row], lanes) * vector
        c, d = c + splat(x[2 * row], lanes) * vector, d + splat(x[3 * row], lanes) * vector
        return a, b, c, d

    @inlined
    def end(out: Pointer, pitch: int, sums: Any) -> None:
        store(out, sums[0])
        store(out + pitch, sums[1])
        store(out + 2 * pitch, sums[2])
        store(out + 3 * pitch, sums[3])

    @routine
    def multiply(
        out: Rows, left: Rows, column: int, right: Rows, rows: int, depth: int, keep: bool
    ) -> None:
        """Compute left[rows, depth]·right[depth, lanes], and add it to `out` if `keep`."""
        pitch, row = out[1], left[1]
        for r in range(0, rows, 8 if in_eights else 4):
            x, y, source = left[0] + r * row, out[0] + r * pitch, right[0]
            first = start(y, pitch, keep)
            if in_eights:
                second = start(y + 4 * pitch, pitch, keep)
            for _ in range(depth):
                first = add(first, x, row, load(source, lanes))
                if in_eights:
                    second = add(second, x + 4 * row, row, load(source, lanes))
                x, source = x + column, source + right[1]
            end(y, pitch, first)
            if in_eights:
                end(y + 4 * pitch, pitch, second)

    return multiply


_multiply_16, _multiply_8 = map(_multiplier, (16, 8))


@routine
def _product(
    out: Rows, left: Rows, column: int, right: Rows, rows: int, depth: int, width: int, keep: bool
) -> None:
    """Write left·right to `out`, or add it if `keep`. The columns of `left` are `column` apart."""
    for i in range(0, width, 16):
        task = (out[0] + i, out[1]), left, column, (right[0] + i, right[1]), rows, depth, keep
        if i + 16 <= width:
            _multiply_16(*task)
        else:
            _multiply_8(*task)


@routine
def _rows(x: Array, sequence: int, head: int, first: int) -> Rows:
    offset = sequence * x.strides[0] + head * x.strides[1] + first * x.strides[2]
    return address(x) + offset // 4, x.strides[2] // 4


@routine
def _copy(source: Rows, target: Rows, rows: int, width: int) -> None:
    for r in range(rows):
        for i in range(0, width, 8):
            store(target[0] + (r * target[1] + i), load(source[0] + (r * source[1] + i), 8))


@routine
def _dot_products(block: Rows, keys: Pointer, count: int, width: int, out: Pointer) -> None:
    """Compute out[s, r] = keys[s]·block[r]. The transposed block is put behind those rows."""
    columns = out + count * BLOCK
    for r in range(0, BLOCK, 8):
        for i in range(0, width, 8):
            transpose(block[0] + (r * block[1] + i), block[1], columns + (i * BLOCK + r), BLOCK)
    _product((out, BLOCK), (keys, width), 1, (columns, BLOCK), count, width, BLOCK, False)


@inlined
def _visible(after: int, window: int) -> Any:
    """Return 1 for each query that sees the key which lies so far after the block's first query."""
    distance = load(address(LANES), BLOCK) - splat(after, BLOCK)
    return at_least(distance, splat(0, BLOCK)) * at_least(splat(window - 1, BLOCK), distance)


@routine
def _softmax(scores: Pointer, count: int, window: int, scale: float) -> None:
    """Turn scores [count, BLOCK] into weights. The last keys are those of the queries' tokens."""
    own, maximum, sums = count - BLOCK, splat(-np.inf, BLOCK), splat(0, BLOCK)
    seen_by_all = count - window
    for s in range(count):
        found = load(scores + s * BLOCK, BLOCK)
        if not seen_by_all <= s <= own:
            found = found + (_visible(s - own, window) - splat(1, BLOCK)) * splat(1e38, BLOCK)
        maximum = larger(maximum, found)
    for s in range(count):
        weights = exp((load(scores + s * BLOCK, BLOCK) - maximum) * splat(scale, BLOCK))
        if not seen_by_all <= s <= own:
            weights = weights * _visible(s - own, window)
        store(scores + s * BLOCK, weights)
        sums = sums + weights
    share = splat(1, BLOCK) / sums
    for s in range(count):
        store(scores + s * BLOCK, load(scores + s * BLOCK, BLOCK) * share)


@routine
def _softmax_backward(weights: Pointer, grad: Pointer, count: int, scale: float) -> None:
    """Turn the gradient of the weights into that of the scores."""
    mean = splat(0, BLOCK)
    for at in range(0, count * BLOCK, BLOCK):
        mean = mean + load(weights + at, BLOCK) * load(grad + at, BLOCK)
    for at in range(0, count * BLOCK, BLOCK):
        scaled = load(weights + at, BLOCK) * splat(scale, BLOCK)
        store(grad + at, scaled * (load(grad + at, BLOCK) - mean))


@routine
def _attend_group(
    inputs: Any, out: Array, grads: Any, item: int, window: int, scale: float, backward: bool
) -> None:
    """Attend with the heads that share one key head, or find their gradients from that in `out`."""
    (query, key, value), (_, groups, time, width) = inputs, inputs[1].shape
    (b, g), group, wide = divmod(item, groups), query.shape[1] // groups, value.shape[3]
    # Rows that lie side by side do not evict each other from the processor's cache.
    held, room = aligned_rows(2, time * (width + wide)), aligned_rows(2, (time + width + wide) * 16)
    keys, grad_keys = address(held[0]), address(held[1])
    values, grad_values = keys + time * width, grad_keys + time * width
    weights, grad_scores = address(room[0]), address(room[1])
    _copy(_rows(key, b, g, 0), (keys, width), time, width)
    _copy(_rows(value, b, g, 0), (values, wide), time, wide)
    for i in range(0, held.shape[1] if backward else 0, 8):
        store(grad_keys + i, splat(0, 8))
    for head in range(g * group, (g + 1) * group):
        for start in range(0, time, BLOCK):
            first = max(0, start - window + 1) // BLOCK * BLOCK
            count, k, v = start + BLOCK - first, first * width, first * wide
            queries, outs = _rows(query, b, head, start), _rows(out, b, head, start)
            _dot_products(queries, keys + k, count, width, weights)
            _softmax(weights, count, window, scale)
            if not backward:
                _product(outs, (weights, 1), BLOCK, (values + v, wide), BLOCK, count, wide, False)
                continue
            _dot_products(outs, values + v, count, wide, grad_scores)
            _softmax_backward(weights, grad_scores, count, scale)
            own = _rows(grads[0], b, head, start)
            _product(own, (grad_scores, 1), BLOCK, (keys + k, width), BLOCK, count, width, False)
            own = grad_keys + k, width
            _product(own, (grad_scores, BLOCK), 1, queries, count, BLOCK, width, True)
            own = grad_values + v, wide
            _product(own, (weights, BLOCK), 1, outs, count, BLOCK, wide, True)
    if backward:
        _copy((grad_keys, width), _rows(grads[1], b, g, 0), time, width)
        _copy((grad_values, wide), _rows(grads[2], b, g, 0), time, wide)
    keep_alive((held, room))


@kernel(7 * HEADS + "i8, f4, b1", parallel=True)
def _attend(
    query: Array, key: Array, value: Array, out: Array, grad_query: Array, grad_key: Array,
    grad_value: Array, window: int, scale: float, backward: bool,
) -> None:  # fmt: skip
    for item in prange(len(key) * key.shape[1]):
        grads = grad_query, grad_key, grad_value
        _attend_group((query, key, value), out, grads, signed(item), window, scale, backward)


def _run(*tensors: Tensor, settings: tuple[Any, ...]) -> None:
    use_torch_threads()
    arrays: list[Any] = [dense_rows(x.detach()).numpy() for x in tensors]
    _attend(*arrays, *settings)


def _empty_heads(like: Tensor, width: int) -> Tensor:
    """In this layout, merging the heads needs no copy."""
    batch, heads, time, _ = like.shape
    return like.new_empty(batch, time, heads, width).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float
    ) -> Tensor:
        out = _empty_heads(query, value.shape[3])
        _run(query, key, value, out, query, key, value, settings=(window, scale, False))
        context.save_for_backward(query, key, value)
        context.settings = window, scale
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors  # recomputed tensors can be asked for only once
        grads = [_empty_heads(x, x.shape[3]) for x in saved]
        _run(*saved, grad, *grads, settings=(*context.settings, True))
        return *grads, None, None


def attend(query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
    """Return causal attention. The length must be a multiple of 16, and the widths of 8."""
    out: Tensor = _Attention.apply(query, key, value, window or key.shape[2], scale)  # type: ignore[no-untyped-call]
    return out

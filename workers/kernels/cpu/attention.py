"""Decode attention for every softmax variant, in one pass over the KV cache.

The cache is read one tile (a block of rows) at a time, with an online softmax. A tile stays in the
processor's cache while all query heads of its group use it, first as keys and then as values. So
each entry is read from memory once, even if several heads share it or it is both key and value.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import prange

from workers.kernels.cpu.jit import (
    Array,
    Indices,
    aligned_rows,
    borrowing,
    kernel,
    routine,
    share_of,
)
from workers.kernels.cpu.products import TILE, dots, interleaved, tile_at, tile_count, tile_row
from workers.kernels.cpu.simd import (
    AVX512,
    Pointer,
    address,
    exp,
    largest,
    load,
    prefetch,
    splat,
    store,
    total,
)

# Each query has a scratch row. It holds the weighted sum of values, the weights of one tile, and
# the online softmax's running maximum, its running sum and the factor that rescales earlier sums.
EXTRA = TILE + 16  # 13 are unused, so that every row starts a cache line.
MAXIMUM, SUM, RESCALE = TILE, TILE + 1, TILE + 2
LEAST_AHEAD = 8 if AVX512 else 1  # rows to prefetch ahead, as measured on Zen 5 and on Zen 3
# Every attention kernel ends with the position, scale, scratch, output and number of threads.
LAST_ARGUMENTS = "i8[::1], f4, f4[:, :, :, :, ::1], f4[:, :, :, ::1], i8"


def _accumulator(lanes: int) -> Callable[..., None]:
    has_fours = AVX512 and lanes >= 32  # Numba compiles no branch that a constant rules out.

    @routine
    def four_rows(
        sums: Pointer, weights: Pointer, pitch: int, values: Pointer, stride: int, apart: int,
        upcoming: Pointer, pace: int,
    ) -> None:  # fmt: skip
        """Accumulate a whole tile with half the loads of two passes. It needs 20 wide registers."""
        first, second, third, fourth = (
            weights,
            weights + pitch,
            weights + 2 * pitch,
            weights + 3 * pitch,
        )
        a = load(sums, lanes) * splat(first[RESCALE], lanes)
        b = load(sums + pitch, lanes) * splat(second[RESCALE], lanes)
        c = load(sums + 2 * pitch, lanes) * splat(third[RESCALE], lanes)
        d = load(sums + 3 * pitch, lanes) * splat(fourth[RESCALE], lanes)
        for s in range(0, TILE, 4):
            for i in range(0, pace, 16):
                for q in range(4):
                    prefetch(upcoming + (q * apart + i))
            for q in range(4):
                value = load(values + q * apart, lanes)
                a = a + splat(first[s + q], lanes) * value
                b = b + splat(second[s + q], lanes) * value
                c = c + splat(third[s + q], lanes) * value
                d = d + splat(fourth[s + q], lanes) * value
            values, upcoming = values + stride, upcoming + pace
        store(sums, a)
        store(sums + pitch, b)
        store(sums + 2 * pitch, c)
        store(sums + 3 * pitch, d)

    @routine
    def accumulate(
        sums: Pointer,
        weights: Pointer,
        pitch: int,
        rows: int,
        values: Pointer,
        stride: int,
        gap: int,
        count: int,
        upcoming: Pointer,
        pace: int,
    ) -> None:
        """Compute sums[r] = rescale[r]·sums[r] + Σ_s weights[r, s]·values[s] on `lanes` columns.

        The next tile is prefetched meanwhile, `pace` elements at a time and in address order, so
        that the memory bus stays busy during all the passes over this tile.
        """
        apart, whole_rows = gap * stride, count - count % 4
        in_fours = rows - rows % 4 if has_fours and count == TILE else 0
        if has_fours:
            for r in range(0, in_fours, 4):
                own = sums + r * pitch, weights + r * pitch, pitch
                four_rows(*own, values, stride, apart, upcoming, 2 * pace)
                upcoming = upcoming + TILE // 2 * pace
        for r in range(in_fours, rows, 2):
            first, second = weights + r * pitch, weights + (r + 1) * pitch
            a = load(sums + r * pitch, lanes) * splat(first[RESCALE], lanes)
            if r + 1 < rows:
                b = load(sums + (r + 1) * pitch, lanes) * splat(second[RESCALE], lanes)
                for s in range(0, whole_rows, 4):
                    row = values + (s >> 2) * stride
                    for q in range(4):
                        line = upcoming + (q * apart + (s >> 2) * pace)
                        prefetch(line)
                        if lanes == 64:
                            prefetch(line + (pace >> 1))
                        value = load(row + q * apart, lanes)
                        a = a + splat(first[s + q], lanes) * value
                        b = b + splat(second[s + q], lanes) * value
                for s in range(whole_rows, count):
                    value = load(values + tile_row(s, gap) * stride, lanes)
                    a = a + splat(first[s], lanes) * value
                    b = b + splat(second[s], lanes) * value
                store(sums + (r + 1) * pitch, b)
            else:
                for s in range(count):
                    for i in range(0, lanes, 16):
                        prefetch(upcoming + ((s & 3) * apart + (s >> 2) * pace + i))
                    a = a + splat(first[s], lanes) * load(values + tile_row(s, gap) * stride, lanes)
            store(sums + r * pitch, a)
            upcoming = upcoming + TILE // 4 * pace

    return accumulate


_accumulate_64, _accumulate_32, _accumulate_16, _accumulate_1 = map(_accumulator, (64, 32, 16, 1))


@routine
def online_softmax(row: Pointer, count: int, scale: float) -> None:
    """Turn a tile's scores into weights, relative to the highest score so far."""
    for s in range(count, TILE):
        row[s] = -np.inf
    scores = load(row, TILE) * splat(scale, TILE)
    maximum = max(row[MAXIMUM], largest(scores))
    row[RESCALE] = 1.0 if maximum == row[MAXIMUM] else math.exp(row[MAXIMUM] - maximum)
    weights = exp(scores - splat(maximum, TILE))
    store(row, weights)
    row[MAXIMUM], row[SUM] = maximum, row[SUM] * row[RESCALE] + total(weights)


@routine
def start_split(like: Array) -> Array:
    """Return a thread's own scratch rows. Next to another's, they would move between the cores."""
    scratch = aligned_rows(*like.shape)
    scratch[:] = 0
    scratch[:, like.shape[1] - EXTRA + MAXIMUM] = -np.inf
    return scratch


@routine
def copy_rows(rows: Array, out: Array) -> None:
    source, target = address(rows), address(out)
    for i in range(rows.size):
        target[i] = source[i]


@borrowing
def weigh_tile(
    query: Array, keys: Pointer, stride: int, gap: int, count: int, scale: float, scratch: Array,
    upcoming: Pointer, slower: int,
) -> None:  # fmt: skip
    """Compute the weights that one group's `interleaved` queries give to a tile of keys."""
    rows, pitch = scratch.shape
    weights = address(scratch) + (pitch - EXTRA)
    dots(query, keys, stride, gap, count, weights, pitch, upcoming, slower)
    for r in range(rows):
        online_softmax(weights + r * pitch, count, scale)


@borrowing
def sum_tile(
    values: Pointer, stride: int, gap: int, count: int, scratch: Array, upcoming: Pointer, span: int
) -> None:
    """Add a tile's weighted values to the sums, and prefetch `span` elements of each quarter."""
    rows, pitch = scratch.shape
    width, sums, pairs, column = pitch - EXTRA, address(scratch), (rows + 1) // 2, 0
    each = span // (TILE // 4)
    while column < width:
        lanes = 64 if AVX512 or rows == 1 else 32  # AVX2's registers hold only one row of 64.
        while lanes > width - column:
            lanes = lanes // 2 if lanes > 16 else 1
        tile = sums + column, sums + width, pitch, rows, values + column, stride, gap, count
        ahead = upcoming + span * column // width, -(-each * lanes // (width * pairs))
        if lanes == 64:
            _accumulate_64(*tile, *ahead)
        elif lanes == 32:
            _accumulate_32(*tile, *ahead)
        elif lanes == 16:
            _accumulate_16(*tile, *ahead)
        else:
            _accumulate_1(*tile, *ahead)
        column += lanes


@routine
def attend_split(
    query: Array, keys: Array, values: Array, shared: bool, scale: float, out: Array
) -> None:
    """Attend with one group's queries to one split of its cache.

    Keys are prefetched while keys are read, and values while values are: further ahead for more
    queries. If they are the same rows, each of the two loops fetches half of the next tile.
    """
    key_stride, value_stride = keys.strides[0] // keys.itemsize, values.strides[0] // keys.itemsize
    queries, span = interleaved(query), TILE // 4 * value_stride >> shared
    ahead = TILE // 4 if shared else min(max(len(query), LEAST_AHEAD), TILE // 4)
    scratch = start_split(out)
    for index in range(tile_count(len(keys))):
        first, gap, count = tile_at(len(keys), index)
        tile = address(keys) + first * key_stride
        upcoming = tile + ahead * key_stride
        weigh_tile(queries, tile, key_stride, gap, count, scale, scratch, upcoming, int(shared))
        tile = address(values) + first * value_stride
        upcoming = tile + (ahead * value_stride + shared * span)
        sum_tile(tile, value_stride, gap, count, scratch, upcoming, span)
    copy_rows(scratch, out)


@routine
def _merge_group(scratch: Array, out: Array) -> None:
    """Combine the splits' sums [splits, rows, pitch] into the attention output [rows, dim]."""
    rows, width = out.shape
    for r in range(rows):
        maximum, denominator, row = np.float32(-np.inf), np.float32(0), address(out[r])
        for split in range(len(scratch)):
            maximum = max(maximum, scratch[split, r, width + MAXIMUM])
        for split in range(len(scratch)):
            share = math.exp(scratch[split, r, width + MAXIMUM] - maximum)
            scratch[split, r, width + RESCALE] = share
            denominator += share * scratch[split, r, width + SUM]
        for i in range(width):
            row[i] = 0
        for split in range(len(scratch)):
            sums = address(scratch[split, r])
            share = sums[width + RESCALE] / denominator
            for i in range(width):
                row[i] += share * sums[i]


@routine
def merge_splits(scratch: Array, out: Array) -> None:
    for b in range(out.shape[0]):
        for g in range(out.shape[1]):
            _merge_group(scratch[b, g], out[b, g])


@routine
def own_splits(scratch: Array, length: int, part: int, threads: int) -> list[tuple[int, ...]]:
    """Return the sequence, group, number, first row and end of each split that a thread takes.

    The context is divided so that every thread has work even with few sequences and heads.
    """
    batch, groups, splits = scratch.shape[:3]
    first, last = share_of(batch * groups * splits, part, threads)
    found: list[tuple[int, ...]] = []
    for item in range(first, last):
        group, split = divmod(item, splits)
        start, end = share_of(length, split, splits)
        found.append((group // groups, group % groups, split, start, end))
    return found


@cache
def attender(kind: str) -> Callable[..., None]:
    """Return the kernel for a cache of type "f4", "i2" for bfloat16, or "u2" for float16."""
    rows = f"{kind}[:, :, :, :]"

    @kernel(f"f4[:, :, :, :], {rows}, {rows}, b1, {LAST_ARGUMENTS}", parallel=True)
    def attend(
        query: Array, keys: Array, values: Array, shared: bool, position: Indices, scale: float,
        scratch: Array, out: Array, threads: int,
    ) -> None:  # fmt: skip
        """Attend with query [batch, kv_heads, group, dim] into out [batch, kv_heads, group, dim].

        `scratch` is [batch, kv_heads, splits, group, value dim + EXTRA].
        """
        length = min(position[0] + 1, keys.shape[2])
        for part in prange(threads):
            for b, g, split, start, end in own_splits(scratch, length, part, threads):
                cached = keys[b, g, start:end], values[b, g, start:end]
                attend_split(query[b, g], cached[0], cached[1], shared, scale, scratch[b, g, split])
        merge_splits(scratch, out)

    return attend

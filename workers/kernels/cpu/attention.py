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
    inlined,
    kernel,
    routine,
    share_of,
)
from workers.kernels.cpu.products import (
    TILE,
    dots,
    interleaved,
    prefetch_quarters,
    tile_at,
    tile_count,
)
from workers.kernels.cpu.simd import (
    AVX512,
    PREFETCHES_FAR,
    Pointer,
    address,
    exp,
    largest,
    load,
    opaque,
    plus_multiples,
    splat,
    store,
    total,
)

# Each query has a scratch row. It holds the weighted sum of values, the weights of one tile, and
# the online softmax's running maximum, its running sum and the factor that rescales earlier sums.
EXTRA = TILE + 16  # 13 are unused, so that every row starts a cache line.
MAXIMUM, SUM, RESCALE = TILE, TILE + 1, TILE + 2
LEAST_AHEAD = 8 if PREFETCHES_FAR else 1  # rows to prefetch ahead
MOST_ROWS, WIDEST = (4, 64) if AVX512 else (3, 32)  # The registers hold so many rows of sums.
# Every attention kernel ends with the position, scale, scratch, output and number of threads.
LAST_ARGUMENTS = "i8[::1], f4, f4[:, :, :, :, ::1], f4[:, :, :, ::1], i8"


def _adder(lanes: int, size: int) -> Callable[..., None]:
    @inlined
    def add_tile(
        out: Pointer, weights: Pointer, pitch: int, values: Pointer, stride: int, apart: int,
        count: int, upcoming: Pointer, pace: int,
    ) -> None:  # fmt: skip
        """A tile of under four rows repeats its last, with weights that are all but zero."""
        zeros, last, fetched = splat(0, lanes), min(3, count - 1), 0
        second, third, fourth = min(1, last) * apart, min(2, last) * apart, last * apart
        sums = (zeros, zeros, zeros, zeros)[:size]
        for n in range((count + 3) >> 2):
            while fetched < (n + 1) * pace:
                prefetch_quarters(upcoming + fetched, apart)
                fetched += 16
            own, row = opaque(weights + 4 * n), opaque(values + n * stride)
            sums = plus_multiples(sums, own, pitch, load(row, lanes))
            sums = plus_multiples(sums, own + 1, pitch, load(row + second, lanes))
            sums = plus_multiples(sums, own + 2, pitch, load(row + third, lanes))
            sums = plus_multiples(sums, own + 3, pitch, load(row + fourth, lanes))
        for r in range(size):
            rescale, found = splat(weights[r * pitch + RESCALE], lanes), out + r * pitch
            store(found, load(found, lanes) * rescale + sums[r])

    return add_tile


def _accumulator(lanes: int) -> Callable[..., None]:
    most = 2 if lanes < 32 else MOST_ROWS if lanes <= WIDEST else 1
    has_most, has_pairs = most > 2, most > 1
    add_most, add_two, add_one = (_adder(lanes, size) for size in (most, 2, 1))

    @borrowing
    def accumulate(
        sums: Pointer, weights: Pointer, pitch: int, rows: int, values: Pointer, stride: int,
        gap: int, count: int, upcoming: Pointer, pace: int,
    ) -> None:  # fmt: skip
        """Compute sums[r] = rescale[r]·sums[r] + Σ_s weights[r, s]·values[s] on `lanes` columns.

        Meanwhile it prefetches `pace` elements for each query and row, in address order, so that
        the memory bus stays busy during all the passes over this tile.
        """
        r = 0
        while r < rows:
            left = rows - r  # Of four rows, two and two are faster than three and one.
            size = min(2, left) if left < most or (left, most) == (4, 3) else most
            own = sums + r * pitch, weights + r * pitch, pitch, values, stride, gap * stride, count
            ahead = upcoming + r * pace * (TILE // 4), size * pace
            if has_most and size > 2:
                add_most(*own, *ahead)
            elif has_pairs and size == 2:
                add_two(*own, *ahead)
            else:
                add_one(*own, *ahead)
            r += size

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
    width, sums, column = pitch - EXTRA, address(scratch), 0
    each = span // (TILE // 4)
    while column < width:
        lanes = WIDEST if rows > 1 else 64
        while lanes > width - column:
            lanes = lanes // 2 if lanes > 16 else 1
        tile = sums + column, sums + width, pitch, rows, values + column, stride, gap, count
        ahead = upcoming + span * column // width, -(-each * lanes // (width * rows))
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
    ahead = TILE // 4 if shared or len(query) > 8 else 8 if len(query) > 4 else LEAST_AHEAD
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

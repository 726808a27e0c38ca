"""Decode attention for every softmax variant, in one pass over the cache.

The cache is taken a tile at a time, with an online softmax. A tile stays in the core's own cache
while all the query heads of its group use it, as keys and then as values. So an entry comes from
memory once, however many heads share it and also when it is both key and value.
"""

import math
from collections.abc import Callable

import numpy as np
from numba import prange

from workers.kernels.cpu.jit import Array, Indices, kernel, routine, share_of
from workers.kernels.cpu.products import TILE, dots, tile_at, tile_count, tile_row
from workers.kernels.cpu.simd import (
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

EXTRA = TILE + 3  # a query's scratch row: its sums, a tile's weights, then PEAK, MASS and FADE
PEAK, MASS, FADE = TILE, TILE + 1, TILE + 2


def _accumulator(lanes: int) -> Callable[..., None]:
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
        """sums[r] = fade[r]·sums[r] + Σ_s weights[r, s]·values[s], over `lanes` columns.

        Meanwhile the next tile is prefetched in address order, `pace` elements at a time, so that
        memory stays busy through all the passes over this one.
        """
        for r in range(0, rows, 2):
            first, second = weights + r * pitch, weights + (r + 1) * pitch
            a = load(sums + r * pitch, lanes) * splat(first[FADE], lanes)
            if r + 1 < rows:
                b = load(sums + (r + 1) * pitch, lanes) * splat(second[FADE], lanes)
                apart, tall = gap * stride, count - count % 4
                for s in range(0, tall, 4):
                    row = values + (s >> 2) * stride
                    for q in range(4):
                        prefetch(upcoming + (q * apart + (s >> 2) * pace))
                        value = load(row + q * apart, lanes)
                        a = a + splat(first[s + q], lanes) * value
                        b = b + splat(second[s + q], lanes) * value
                for s in range(tall, count):
                    value = load(values + tile_row(s, gap) * stride, lanes)
                    a = a + splat(first[s], lanes) * value
                    b = b + splat(second[s], lanes) * value
                upcoming = upcoming + TILE // 4 * pace
                store(sums + (r + 1) * pitch, b)
            else:
                for s in range(count):
                    a = a + splat(first[s], lanes) * load(values + tile_row(s, gap) * stride, lanes)
            store(sums + r * pitch, a)

    return accumulate


_accumulate_64, _accumulate_32, _accumulate_16, _accumulate_1 = map(_accumulator, (64, 32, 16, 1))


@routine
def _soften(row: Pointer, count: int, scale: float) -> None:
    """Turn a tile's scores into weights, relative to the highest score so far."""
    for s in range(count, TILE):
        row[s] = -np.inf
    scores = load(row, TILE) * splat(scale, TILE)
    peak = max(row[PEAK], largest(scores))
    row[FADE] = 1.0 if peak == row[PEAK] else math.exp(row[PEAK] - peak)
    weights = exp(scores - splat(peak, TILE))
    store(row, weights)
    row[PEAK], row[MASS] = peak, row[MASS] * row[FADE] + total(weights)


@routine
def _scan(query: Array, keys: Array, values: Array, scale: float, scratch: Array) -> None:
    """One group's queries [rows, dim] against a stretch of its cache."""
    (rows, pitch), width = scratch.shape, values.shape[1]
    key_stride, value_stride = keys.strides[0] // 4, values.strides[0] // 4
    sums, weights = address(scratch), address(scratch) + width
    pace = 32 // ((rows + 1) // 2)  # a pass takes two rows and 32 columns
    scratch[:] = 0
    scratch[:, width + PEAK] = -np.inf
    for index in range(tile_count(len(keys))):
        first, gap, count = tile_at(len(keys), index)
        dots(query, address(keys) + first * key_stride, key_stride, gap, count, weights, pitch)
        for r in range(rows):
            _soften(weights + r * pitch, count, scale)
        column = 0
        while column < width:
            source = address(values) + (first * value_stride + column)
            upcoming = address(values) + ((first + TILE // 4) * value_stride + column * (TILE // 4))
            tile = sums + column, weights, pitch, rows, source, value_stride, gap, count
            if rows == 1 and column + 64 <= width:  # two rows of sums would not fit the registers
                _accumulate_64(*tile, upcoming, pace)
                column += 64
            elif column + 32 <= width:
                _accumulate_32(*tile, upcoming, pace)
                column += 32
            elif column + 16 <= width:
                _accumulate_16(*tile, upcoming, pace)
                column += 16
            else:
                _accumulate_1(*tile, upcoming, pace)
                column += 1


@routine
def _merge(scratch: Array, out: Array) -> None:
    """Join the stretches' sums [splits, rows, pitch] into one softmax's output [rows, dim]."""
    rows, width = out.shape
    for r in range(rows):
        peak, mass, row = np.float32(-np.inf), np.float32(0), address(out[r])
        for split in range(len(scratch)):
            peak = max(peak, scratch[split, r, width + PEAK])
        for split in range(len(scratch)):
            share = math.exp(scratch[split, r, width + PEAK] - peak)
            scratch[split, r, width + FADE] = share
            mass += share * scratch[split, r, width + MASS]
        for i in range(width):
            row[i] = 0
        for split in range(len(scratch)):
            sums = address(scratch[split, r])
            share = sums[width + FADE] / mass
            for i in range(width):
                row[i] += share * sums[i]


@kernel(
    "f4[:, :, :, :], f4[:, :, :, :], f4[:, :, :, :], i8[::1], f4, f4[:, :, :, ::1], "
    "f4[:, :, ::1], i8",
    parallel=True,
)
def attend(
    query: Array,
    keys: Array,
    values: Array,
    position: Indices,
    scale: float,
    scratch: Array,
    out: Array,
    threads: int,
) -> None:
    """query [batch, kv_heads, group, dim] -> out [batch * kv_heads, group, value dim]

    scratch is [batch * kv_heads, splits, group, value dim + EXTRA]. Splitting the context gives
    every thread work when there are few sequences and heads.
    """
    groups, splits = scratch.shape[:2]
    length = min(position[0] + 1, keys.shape[2])
    for part in prange(threads):
        first, last = share_of(groups * splits, part, threads)
        for item in range(first, last):
            group, split = divmod(item, splits)
            b, g = divmod(group, keys.shape[1])
            start, end = share_of(length, split, splits)
            stretch = keys[b, g, start:end], values[b, g, start:end]
            _scan(query[b, g], stretch[0], stretch[1], scale, scratch[group, split])
    for group in range(groups):
        _merge(scratch[group], out[group])

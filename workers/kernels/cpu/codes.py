"""Products with a whole tile of a cache's integer codes, whose scales stay outside the inner loop.

A block is unpacked once for all the queries of a head. Queries and weights are rounded to 16 bits,
so that one instruction multiplies 16 pairs or more. That moves a score or an output by about 2e-5
of a typical one. If every tile has a peak, the weights that round to 0 can add up to 1e-3.
"""

from typing import Any

import numpy as np

from workers.cache.formats.base import GROUP
from workers.kernels.cpu.attention import EXTRA, RESCALE, SUM
from workers.kernels.cpu.blocks import (
    BASE,
    BLOCK,
    QUERY_WORDS,
    WORDS,
    add_values,
    block_dots,
    by_column,
    load_block,
    load_scales,
    middle_code,
    store_query,
    store_shorts,
)
from workers.kernels.cpu.jit import Array, Bytes, aligned_rows, borrowing, inlined, routine, signed
from workers.kernels.cpu.products import TILE, Tile, prefetch_quarters
from workers.kernels.cpu.simd import (
    Pointer,
    address,
    larger,
    largest,
    load,
    splat,
    store,
    total,
)

# After each group of a rounded query come its unit, its sum, and whether it has low digits.
UNIT, TOTAL, HAS_LOW, QUERY = QUERY_WORDS, QUERY_WORDS + 1, QUERY_WORDS + 2, QUERY_WORDS + 8
ROOM = 3 * TILE + TILE // 4 * WORDS  # for scales, offsets, rounded weights and blocks
PEAK = np.float32(32)  # A tile with a weight above one in this many of the sum gets 16 more bits.


@inlined
def _unit(numbers: Any, zeros: Any) -> np.float32:
    """Return what 1 stands for, if the numbers are rounded to 16 bits."""
    size: np.float32 = max(largest(larger(numbers, zeros - numbers)), np.float32(1e-30))
    return size / np.float32(127 * BASE)


@routine
def rounded_queries(query: Array, form: int) -> Array:
    """Return the queries [heads, rows, width] for `score_codes`, by head and then by group."""
    (heads, rows, _), groups = query.shape, query.shape[2] // GROUP
    out = aligned_rows(heads * groups * rows, QUERY)
    for n, own in enumerate(out):
        row = address(query[n // (groups * rows), n % rows])
        group = load(row + n // rows % groups * GROUP, GROUP)
        own[UNIT] = _unit(group, splat(0, GROUP))
        whole = store_shorts(address(own), group * splat(np.float32(1) / own[UNIT], GROUP))
        own[TOTAL] = total(whole) * own[UNIT]
        own[HAS_LOW] = store_query(address(own), whole, form)
    return out


@inlined
def _score_blocks(
    queries: Pointer, start: Pointer, apart: int, stride: int, form: int, width: int, rows: int,
    scores: Pointer, pitch: int,
) -> None:  # fmt: skip
    upcoming, pace = start + TILE // 4 * stride, 2 * stride * GROUP // width
    for group in range(width // GROUP):
        for place in range(0, TILE, BLOCK):
            row, own = start + (place >> 2) * stride, queries + group * rows * QUERY
            prefetch_quarters(upcoming, apart)
            upcoming = upcoming + pace
            scale, offset = load_scales(row, apart, stride, form, width, group)
            block = load_block(row, apart, stride, form, width, group, True)
            for r in range(rows):
                found, dots = scores + (r * pitch + place), block_dots(block, own, form, False)
                if own[HAS_LOW]:
                    dots = dots + block_dots(block, own, form, True)
                sums = load(found, BLOCK) + offset * splat(own[TOTAL], BLOCK)
                store(found, sums + scale * splat(own[UNIT], BLOCK) * dots)
                own = own + QUERY


@borrowing
def score_codes(
    queries: Pointer, keys: Bytes, form: int, tile: Tile, width: int, scratch: Array
) -> None:
    """Store the products of `rounded_queries` with a whole tile of keys, as `dots` does."""
    (rows, pitch), stride = scratch.shape, keys.strides[0]
    start, apart = address(keys) + tile[0] * stride, tile[1] * stride
    scores = address(scratch) + (pitch - EXTRA)
    for r in range(rows):
        store(scores + r * pitch, splat(0, TILE))
    if rows == 1:  # Compiled for one query, the loop never holds a whole block at once.
        _score_blocks(queries, start, apart, stride, form, width, signed(1), scores, pitch)
    else:
        _score_blocks(queries, start, apart, stride, form, width, rows, scores, pitch)


@borrowing
def sum_codes(values: Bytes, form: int, tile: Tile, scratch: Array, room: Pointer) -> None:
    """Add a whole tile's weighted values to the sums, as `sum_tile` does. It uses `ROOM` floats.

    Rounding errs in proportion to the tile's largest weight. If that is a large share of all
    weights so far, a second pass adds what the first left out.
    """
    (rows, pitch), stride, middle = scratch.shape, values.strides[0], middle_code(form)
    width, apart, start = pitch - EXTRA, tile[1] * stride, address(values) + tile[0] * stride
    scales, offsets, shorts, blocks = room, room + TILE, room + 2 * TILE, room + 3 * TILE
    upcoming, pace = start + TILE // 4 * stride, 2 * stride * GROUP // width
    for group in range(width // GROUP):
        for place in range(0, TILE, BLOCK):
            prefetch_quarters(upcoming, apart)
            row, upcoming = start + (place >> 2) * stride, upcoming + pace
            scale, offset = load_scales(row, apart, stride, form, width, group)
            store(scales + place, scale)
            store(offsets + place, offset + splat(middle, BLOCK) * scale)
        for n in range(TILE // 4 if rows > 1 else 0):
            block = load_block(start + n * stride, apart, stride, form, width, group, False)
            store(blocks + n * WORDS, block)
        for r in range(rows):
            own = address(scratch) + r * pitch
            weights, column = load(own + width, TILE), own + group * GROUP
            found = load(column, GROUP) * splat(own[width + RESCALE], GROUP)
            found = found + splat(total(weights * load(offsets, TILE)), GROUP)
            left = weights * load(scales, TILE)
            for _ in range(2 if PEAK * largest(weights) > own[width + SUM] else 1):
                unit, sums = _unit(left, splat(0, TILE)), splat(0, WORDS)
                whole = store_shorts(shorts, left * splat(np.float32(1) / unit, TILE))
                left, centre = left - whole * splat(unit, TILE), middle * total(whole)
                if rows > 1:
                    for n in range(TILE // 4):
                        block = load(blocks + n * WORDS, WORDS)
                        sums = add_values(sums, block, shorts + 2 * n, form)
                else:
                    for n in range(TILE // 4):
                        row = start + n * stride
                        block = load_block(row, apart, stride, form, width, group, False)
                        sums = add_values(sums, block, shorts + 2 * n, form)
                found = found + splat(unit, GROUP) * (by_column(sums, form) - splat(centre, GROUP))
            store(column, found)

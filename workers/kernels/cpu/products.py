"""Products of a few input rows with a large matrix that is read from memory once.

BLAS is built for matrices that it can pack and reuse. A decode step uses each weight only once, so
its speed depends on keeping many loads in flight. A core reads four sequential streams much faster
than one, so we cut the matrix into quarters and read one row of each quarter at a time. The loops
prefetch at an even pace, so that the memory bus stays busy while they compute.

Up to eight input rows use each weight as it is loaded. For that, the rows are *interleaved*: 16
lanes hold 2 columns of 8 rows, 4 columns of 4 rows, or 8 columns of 2 rows. The last needs the
fewest loads and the most sums, so it serves every number of rows where the registers allow.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import prange

from workers.kernels.cpu.jit import (
    Array,
    aligned_rows,
    borrowing,
    inlined,
    kernel,
    routine,
    share_of,
    signed,
)
from workers.kernels.cpu.simd import (
    AVX512,
    PREFETCHES_FAR,
    Pointer,
    address,
    load,
    load_rows,
    opaque,
    prefetch,
    splat,
    store,
    store_quarters,
    store_sums,
    total,
)

TILE = 64  # A tile has this many rows of the matrix, 16 from each quarter.
# A linear layer prefetches this many elements ahead, for one input row and for more.
AHEAD_OF_ONE, AHEAD = (768, 768) if PREFETCHES_FAR else (64, 192)
LEAST_COLUMNS = 8 if AVX512 else 2  # that lie side by side in interleaved rows
Tile = tuple[int, int, int]
"""A tile's first row, the distance between its quarters, and its number of rows."""
BATCH = 32  # This many input rows stay in the processor's cache while a tile passes by.


@routine
def tile_count(rows: int) -> int:
    """Return the number of tiles. An extra one holds the rows left over from the quarters."""
    return (rows // 4 * 4 + TILE - 1) // TILE + (1 if rows % 4 else 0)


@inlined
def tile_at(rows: int, index: int) -> tuple[int, int, int]:
    """Return a tile's first row, the distance between its quarters, and its number of rows."""
    quarter, first = rows // 4, index * (TILE // 4)
    if first < quarter:
        return first, quarter, min(TILE, 4 * (quarter - first))
    return 4 * quarter, 1, rows % 4


@inlined
def tile_row(place: int, gap: int) -> int:
    """Return the distance in the matrix from a tile's first row to its row number `place`."""
    return (place & 3) * gap + (place >> 2)


@inlined
def prefetch_quarters(first: Pointer, apart: int) -> None:
    first = opaque(first)
    for quarter in range(4):
        prefetch(first + quarter * apart)


@routine
def in_order(results: Pointer, gap: int, count: int, out: Pointer) -> None:
    """Copy one number for each place of a tile to where its row lies in the matrix."""
    if count == TILE:
        store_quarters(out, gap, load(results, TILE))
    else:
        for place in range(count):
            out[tile_row(place, gap)] = results[place]


@inlined
def _rows_in_pass(left: int) -> int:
    return 8 if left >= 8 else 4 if left >= 4 else 2 if left >= 2 else 1


@inlined
def _columns_for(size: int) -> int:
    return max(LEAST_COLUMNS, min(8, 16 // size))


@routine
def interleaved(x: Array) -> Array:
    """Return a copy of `x` in the order in which `dots` reads it. The last columns stay put."""
    (rows, width), out = x.shape, aligned_rows(len(x), x.shape[1])
    r, whole = 0, width - width % 8
    while r < rows:
        size = _rows_in_pass(rows - r)
        columns, target = _columns_for(size), address(out) + r * whole
        for n in range(size):
            row, rest = address(x) + (r + n) * (x.strides[0] // 4), (r + n) * (width - whole)
            for i in range(0, whole, LEAST_COLUMNS):
                within = i & (columns - 1)
                place = (i - within) * size + n * columns + within
                store(target + place, load(row + i, LEAST_COLUMNS))
            for i in range(whole, width):
                address(out)[rows * whole + rest + i - whole] = row[i]
        r += size
    return out


def _multiplier(size: int) -> Callable[..., None]:
    columns = max(LEAST_COLUMNS, 16 // size)
    rows = 16 // columns  # in 16 lanes

    @inlined
    def add_terms(sums: Any, x: Pointer, block: Pointer, apart: int, i: int) -> Any:
        (a, b, c, d), own, weights = sums, x + i * size, load_rows(block + i, apart, columns)
        a = a + load_rows(own, 0, 16) * weights
        if size > rows:
            b = b + load_rows(own + 16, 0, 16) * weights
        if size > 2 * rows:
            c, d = (
                c + load_rows(own + 32, 0, 16) * weights,
                d + load_rows(own + 48, 0, 16) * weights,
            )
        return a, b, c, d

    @inlined
    def multiply(
        x: Pointer, block: Pointer, apart: int, width: int, out: Pointer, pitch: int,
        upcoming: Pointer, slower: int,
    ) -> None:  # fmt: skip
        """Multiply `size` interleaved rows by four rows of the matrix."""
        zeros = splat(0, 64)
        sums = zeros, zeros, zeros, zeros
        for i in range(0, width - 15, 16):
            prefetch_quarters(upcoming + (i >> slower), apart)
            own, rest = x + i * size, opaque(block + i)
            for j in range(0, 16, columns):
                sums = add_terms(sums, own, rest, apart, j)
        last = width - 8
        if width & 8 and size > 1:
            for j in range(0, 8, columns):
                sums = add_terms(sums, x, block, apart, last + j)
        a, b, c, d = sums
        if width & 8 and size == 1:  # These 8 columns fill the 16 lanes twice.
            a = a + splat(0.5, 64) * load_rows(x + last, 0, 8) * load_rows(block + last, apart, 8)
        store_sums(out, pitch, a, columns)
        if size > rows:
            store_sums(out + rows * pitch, pitch, b, columns)
        if size > 2 * rows:
            store_sums(out + 2 * rows * pitch, pitch, c, columns)
            store_sums(out + 3 * rows * pitch, pitch, d, columns)

    return multiply


_multiply_8, _multiply_4, _multiply_2, _multiply_1 = map(_multiplier, (8, 4, 2, 1))


@borrowing
def dots(
    x: Array, tile: Pointer, stride: int, gap: int, count: int, out: Pointer, pitch: int,
    upcoming: Pointer, slower: int,
) -> None:  # fmt: skip
    """Compute out[r, place] = x[r]·(row `place` of the tile), where `x` is `interleaved`.

    Meanwhile it prefetches as much of each quarter as it reads, divided by 2^`slower`. The first
    quarter's part starts at `upcoming`.
    """
    (rows, width), apart, inputs = x.shape, gap * stride, address(x)
    whole_columns, whole_rows = width - width % 8, count - count % 4
    among_passes = 2 if rows >= 32 else 1 if rows >= 16 else 0
    shift = slower + among_passes
    for place in range(0, whole_rows, 4):
        block, r = tile + (place >> 2) * stride, 0
        while r < rows:
            size, own = _rows_in_pass(rows - r), inputs + r * whole_columns
            line = upcoming + (((place >> 2 << among_passes) + (r >> 3)) * stride >> shift)
            task = own, block, apart, whole_columns, out + (r * pitch + place), pitch, line, shift
            if size == 8:
                _multiply_8(*task)
            elif size == 4:
                _multiply_4(*task)
            elif size == 2:
                _multiply_2(*task)
            else:
                _multiply_1(*task)
            r += size
    # Finish the rows of the matrix and the columns that did not fill a whole block.
    for place in range(whole_rows if whole_columns == width else 0, count):
        row, r = tile + tile_row(place, gap) * stride, 0
        while r < rows:
            size = _rows_in_pass(rows - r)
            columns, own = _columns_for(size), inputs + r * whole_columns
            for n in range(size):
                edge = out[(r + n) * pitch + place] if place < whole_rows else np.float32(0)
                for i in range(0 if place >= whole_rows else whole_columns, whole_columns):
                    within = i & (columns - 1)
                    edge += own[(i - within) * size + n * columns + within] * total(
                        load(row + i, 1)
                    )
                rest = inputs + (rows * whole_columns + (r + n) * (width - whole_columns))
                for i in range(whole_columns, width):
                    edge += rest[i - whole_columns] * total(load(row + i, 1))
                out[(r + n) * pitch + place] = edge
            r += size


@routine
def linear_part(x: Array, weight: Array, bias: Array, out: Array, part: int, parts: int) -> None:
    start, end = share_of((len(weight) + 3) // 4, part, parts)  # A row left over is slow.
    start, end, width = 4 * start, min(4 * end, len(weight)), weight.shape[1]
    batches = [interleaved(x[r : r + BATCH]) for r in range(0, len(x), BATCH)]
    products = aligned_rows(BATCH, TILE)
    ahead = (AHEAD if len(x) > 1 else AHEAD_OF_ONE) * 4 // weight.itemsize
    ahead += width if len(x) >= 16 else 0
    for index in range(tile_count(end - start)):
        first, gap, count = tile_at(end - start, index)
        tile = address(weight) + (start + first) * width
        for n, rows in enumerate(batches):
            dots(rows, tile, width, gap, count, address(products), TILE, tile + ahead, 0)
            for r in range(len(rows)):
                result = address(out) + ((n * BATCH + r) * len(weight) + start + first)
                in_order(address(products) + r * TILE, gap, count, result)
    for r in range(len(x) if len(bias) else 0):
        result, offsets = address(out) + r * len(weight), address(bias)
        for j in range(start, end):
            result[j] += offsets[j]


@cache
def linear_for(weights: str) -> Callable[..., None]:
    """Return the kernel for weights of type "f4", or "i2" for the bits of bfloat16."""

    @kernel(f"f4[:, :], {weights}[:, ::1], f4[::1], f4[:, ::1], i8", parallel=True)
    def linear(x: Array, weight: Array, bias: Array, out: Array, threads: int) -> None:
        """Compute out = x·weightᵀ + bias. An empty `bias` means that there is none."""
        if threads == 1:
            linear_part(x, weight, bias, out, signed(0), threads)  # A constant compiles anew.
        else:
            for part in prange(threads):
                linear_part(x, weight, bias, out, signed(part), threads)

    return linear


@kernel("f4[:, ::1], f4[::1]", parallel=True)
def stream(data: Array, sums: Array) -> None:
    """Read all the data, one row for each thread, to measure the memory bandwidth."""
    quarter = data.shape[1] // 4 - 272  # At a power of two, the streams would evict each other.
    for part in prange(len(data)):
        row, running = address(data[part]), splat(0, 64)
        for i in range(0, quarter - 15, 16):
            running = running + load_rows(row + i, quarter, 16)
        sums[part] = total(running)


@kernel("f4[:, ::1], i8", parallel=True)
def multiply_add(data: Array, repeats: int) -> None:
    """Do `repeats` multiply-adds on each of the 96 numbers of a thread's row, in registers."""
    for part in prange(len(data)):
        row = address(data[part])
        a, b = load(row, 64), load(row + 64, 32)
        wide, narrow = splat(row[0], 64), splat(row[0], 32)
        for _ in range(repeats):
            a, b = a * wide + wide, b * narrow + narrow
        store(row, a)
        store(row + 64, b)

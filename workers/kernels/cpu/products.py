"""Products of a few rows with a matrix that streams from memory.

BLAS is built for matrices that it can pack and reuse. A decode step uses each weight once, so what
counts is keeping loads in flight. A core reads four long streams much faster than one, so a matrix
is cut into quarters and read a row of each at a time. With one input row the hardware's prefetcher
keeps up by itself; with more, the arithmetic would stall it, so the loop prefetches.
"""

import numpy as np
from numba import prange

from workers.kernels.cpu.jit import Array, kernel, routine, share_of, signed
from workers.kernels.cpu.simd import (
    Pointer,
    address,
    load_rows,
    prefetch,
    row_sums,
    splat,
    store,
    total,
)

TILE = 64  # rows of the matrix: 16 from each quarter
AHEAD = 320  # elements


@routine
def tile_count(rows: int) -> int:
    """The tiles that the four quarters fill, and a last one for up to three rows left over."""
    return (rows // 4 * 4 + TILE - 1) // TILE + (1 if rows % 4 else 0)


@routine
def tile_at(rows: int, index: int) -> tuple[int, int, int]:
    """A tile's first row, the gap between its quarters, and its number of rows."""
    quarter, first = rows // 4, index * (TILE // 4)
    if first < quarter:
        return first, quarter, min(TILE, 4 * (quarter - first))
    return 4 * quarter, 1, rows % 4


@routine
def tile_row(place: int, gap: int) -> int:
    """How far a tile's row number `place` lies from its first."""
    return (place & 3) * gap + (place >> 2)


@routine
def dots(
    x: Array, tile: Pointer, stride: int, gap: int, count: int, out: Pointer, pitch: int
) -> None:
    """out[r, place] = x[r]·(the tile's row at that place), two rows by four at a time."""
    (rows, width), x_stride, apart = x.shape, x.strides[0] // 4, gap * stride
    wide, tall = width - width % 8, count - count % 4
    for place in range(0, tall, 4):
        block = tile + (place >> 2) * stride
        for r in range(0, rows, 2):
            first, second = address(x) + r * x_stride, address(x) + (r + 1) * x_stride
            a = b = splat(0, 32)
            if r + 1 < rows:
                upcoming = block + (AHEAD + (r & 2) * apart)  # each pass serves two quarters
                for i in range(0, wide, 8):
                    prefetch(upcoming + (i + (i >> 3 & 1) * apart))
                    columns = load_rows(block + i, apart)
                    a = a + load_rows(first + i, 0) * columns
                    b = b + load_rows(second + i, 0) * columns
                store(out + ((r + 1) * pitch + place), row_sums(b))
            else:
                for i in range(0, wide, 8):
                    a = a + load_rows(first + i, 0) * load_rows(block + i, apart)
            store(out + (r * pitch + place), row_sums(a))
    for place in range(tall if wide == width else 0, count):  # the ragged edges
        row = tile + tile_row(place, gap) * stride
        for r in range(rows):
            edge = out[r * pitch + place] if place < tall else np.float32(0)
            for i in range(wide if place < tall else 0, width):
                edge += x[r, i] * row[i]
            out[r * pitch + place] = edge


@routine
def _linear_part(x: Array, weight: Array, bias: Array, out: Array, part: int, parts: int) -> None:
    start, end = share_of(len(weight), part, parts)
    width, products = weight.shape[1], np.empty((len(x), TILE), np.float32)
    for index in range(tile_count(end - start)):
        first, gap, count = tile_at(end - start, index)
        dots(
            x, address(weight) + (start + first) * width, width, gap, count, address(products), TILE
        )
        for place in range(count):
            j = start + first + tile_row(place, gap)
            offset = bias[j] if len(bias) else np.float32(0)
            for r in range(len(x)):
                out[r, j] = products[r, place] + offset


@kernel("f4[:, :], f4[:, ::1], f4[::1], f4[:, ::1], i8", parallel=True)
def linear(x: Array, weight: Array, bias: Array, out: Array, threads: int) -> None:
    """out = x·weightᵀ + bias; an empty bias is none."""
    if threads == 1:
        _linear_part(x, weight, bias, out, 0, 1)
    else:
        for part in prange(threads):
            _linear_part(x, weight, bias, out, signed(part), threads)


@kernel("f4[:, ::1], f4[::1]", parallel=True)
def stream(data: Array, sums: Array) -> None:
    """Only read, one row for each thread: the yardstick of memory bandwidth."""
    quarter = data.shape[1] // 4 - 272  # not a power of two, or the streams would collide
    for part in prange(len(data)):
        row, running = address(data[part]), splat(0, 32)
        for i in range(0, quarter - 7, 8):
            running = running + load_rows(row + i, quarter)
        sums[part] = total(running)

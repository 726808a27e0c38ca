"""Products of a few rows with a matrix that streams from memory.

BLAS is built for matrices that it can pack and reuse. A decode step uses each weight once, so
what counts is keeping loads in flight: each routine prefetches what comes next, evenly over its
own running time.
"""

import numpy as np
from numba import prange

from workers.kernels.cpu.jit import Array, kernel, routine, share_of, signed
from workers.kernels.cpu.simd import (
    Pointer,
    address,
    load,
    load_rows,
    prefetch,
    row_sums,
    splat,
    store,
    total,
)

PREFETCH_DISTANCE = 1024  # elements


@routine
def dots(
    x: Pointer,
    x_stride: int,
    rows: int,
    matrix: Pointer,
    stride: int,
    count: int,
    width: int,
    out: Pointer,
    out_stride: int,
    upcoming: Pointer,
    upcoming_size: int,
) -> None:
    """out[r, j] = x[r]·matrix[j], two rows by four at a time."""
    wide, tall = width - width % 8, count - count % 4
    pace = upcoming_size // max(1, 2 * (tall // 4) * ((rows + 1) // 2) * (wide // 8))
    for j in range(0, tall, 4):
        block = matrix + j * stride
        for r in range(0, rows, 2):
            first, second = x + r * x_stride, x + (r + 1) * x_stride
            a = b = splat(0.0, 32)
            if r + 1 < rows:
                for i in range(0, wide, 8):
                    prefetch(upcoming)
                    upcoming = upcoming + 2 * pace
                    if pace > 8:
                        prefetch(upcoming + -pace)
                    columns = load_rows(block + i, stride)
                    a = a + load_rows(first + i, 0) * columns
                    b = b + load_rows(second + i, 0) * columns
                store(out + ((r + 1) * out_stride + j), row_sums(b))
            else:
                for i in range(0, wide, 8):
                    prefetch(upcoming)
                    prefetch(upcoming + pace)
                    upcoming = upcoming + 2 * pace
                    a = a + load_rows(first + i, 0) * load_rows(block + i, stride)
            store(out + (r * out_stride + j), row_sums(a))
    for j in range(tall if wide == width else 0, count):  # the ragged edges
        for r in range(rows):
            edge = out[r * out_stride + j] if j < tall else np.float32(0)
            for i in range(wide if j < tall else 0, width):
                edge += x[r * x_stride + i] * matrix[j * stride + i]
            out[r * out_stride + j] = edge


@routine
def _linear_part(x: Array, weight: Array, bias: Array, out: Array, part: int, parts: int) -> None:
    count, width = weight.shape
    first, end = share_of((count + 3) // 4, part, parts)
    first, end = 4 * first, min(4 * end, count)
    block = address(weight) + first * width
    ahead = block + (4 * width + PREFETCH_DISTANCE)
    dots(
        address(x), x.strides[0] // 4, len(x), block, width, end - first, width,
        address(out) + first, count, ahead, (end - first) * width,
    )  # fmt: skip
    for r in range(len(x) if len(bias) else 0):
        for j in range(first, end):
            out[r, j] += bias[j]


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
    for part in prange(len(data)):
        row, running = address(data) + signed(part) * data.shape[1], splat(0.0, 32)
        for i in range(0, data.shape[1] - 31, 32):
            prefetch(row + (i + PREFETCH_DISTANCE))
            prefetch(row + (i + PREFETCH_DISTANCE + 16))
            running = running + load(row + i, 32)
        sums[part] = total(running)

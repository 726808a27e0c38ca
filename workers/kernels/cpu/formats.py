"""Packs and unpacks single rows of a cache, as `workers.cache.formats` do.

An `int4` row comes and goes in its rotated form: the step applies the Hadamard matrix. A format
is a constant of each kernel, so Numba compiles only the branches of the formats that a suite uses.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from workers.cache.formats.base import FLOAT16_MAX, FLOAT16_TINY, GROUP, CacheFormat
from workers.cache.formats.float8 import FLOAT8_MAX
from workers.cache.formats.int4 import INT4_RANGE
from workers.kernels.cpu.jit import Array, Bytes, Indices, inlined, kernel, routine
from workers.kernels.cpu.narrow import (
    as_floats,
    load_bfloat16,
    load_bits,
    load_float8,
    load_float16,
    load_int4,
    load_int4_scattered,
    load_int8,
    store_half,
)
from workers.kernels.cpu.simd import Pointer, address, load, prefetch, splat, store, total

NAMES = "float32", "int8", "int4", "float8", "float16", "bfloat16"
FLOAT32, INT8, INT4, FLOAT8, FLOAT16, BFLOAT16 = range(len(NAMES))
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def number_of(form: CacheFormat | None) -> int:
    """Return the constant by which the kernels know a format."""
    return NAMES.index(form.name) if form else FLOAT32


@inlined
def load_half(place: Pointer) -> Any:
    """Look a float16 up in a table. Converting it would occupy the busy vector units."""
    return address(HALVES)[load_bits(place)]


@inlined
def load_group(row: Pointer, form: int, width: int, start: int, ahead: int) -> Any:
    """Return the codes, scale and offset of 32 numbers from column `start` of a row.

    It also prefetches those `ahead` bytes further. An offset of -0.0 costs no addition. The codes
    of `int4` are scattered.
    """
    one, nothing = np.float32(1), np.float32(-0.0)
    if form == INT8:
        prefetch(row + (start + ahead))
        scale = load_half(row + (width + (start >> 4)))
        return load_int8(row + start, GROUP), scale, nothing
    if form == INT4:
        prefetch(row + ((start >> 1) + ahead))
        own = row + ((width + 1 >> 1) + (start >> 3))
        return load_int4_scattered(row + (start >> 1)), load_half(own), load_half(own + 2)
    if form == FLOAT8:
        prefetch(row + (start + ahead))
        scale = np.float32(256) * load_half(row + width)
        return load_float8(row + start, GROUP), scale, nothing
    if form == FLOAT16:
        prefetch(row + (2 * start + ahead))
        return load_float16(row + 2 * start, GROUP), one, nothing
    if form == BFLOAT16:
        prefetch(row + (2 * start + ahead))
        return load_bfloat16(row + 2 * start, GROUP), one, nothing
    prefetch(row + (4 * start + ahead))
    prefetch(row + (4 * start + 64 + ahead))
    return load(as_floats(row) + start, GROUP), one, nothing


@routine
def load_number(row: Pointer, form: int, width: int, i: int) -> Any:
    if form == INT8:
        return np.int8(row[i]) * load_half(row + (width + i // GROUP * 2))
    if form == INT4:
        own = row + ((width + 1) // 2 + i // GROUP * 4)
        return np.float32(row[i // 2] >> i % 2 * 4 & 15) * load_half(own) + load_half(own + 2)
    if form == FLOAT8:
        return total(load_float8(row + i, 1)) * (np.float32(256) * load_half(row + width))
    if form == FLOAT16:
        return load_half(row + 2 * i)
    if form == BFLOAT16:
        return total(load_bfloat16(row + 2 * i, 1))
    return as_floats(row)[i]


@inlined
def unpack_row(row: Pointer, form: int, width: int, out: Pointer, ahead: int) -> None:
    whole = width & -GROUP
    for i in range(0, whole, GROUP):
        codes, scale, offset = load_group(row, form, width, i, ahead)
        if form == INT4:
            codes = load_int4(row + (i >> 1))
        store(out + i, codes * splat(scale, GROUP) + splat(offset, GROUP))
    for i in range(whole, width):
        out[i] = load_number(row, form, width, i)


@routine
def _stored_half(place: Pointer, value: Any, least: float) -> np.float32:
    """Store a scale or an offset, and return it as it was rounded."""
    store_half(place, np.float32(min(max(value, least), FLOAT16_MAX)))
    rounded: np.float32 = load_half(place)
    return rounded


@routine
def _largest_size(x: Array) -> np.float32:
    found = np.float32(0)
    for value in x:
        found = max(found, abs(value))
    return found


@routine
def _code(value: float, low: int, high: int) -> int:
    return int(min(max(np.rint(value), low), high))


@routine
def _pack_int8(x: Array, row: Pointer) -> None:
    for start in range(0, len(x), GROUP):
        place = row + (len(x) + start // GROUP * 2)
        size = _largest_size(x[start : start + GROUP])
        scale = _stored_half(place, size / np.float32(127), FLOAT16_TINY)
        for i in range(start, min(start + GROUP, len(x))):
            row[i] = _code(x[i] / scale, -127, 127) & 255


@routine
def _pack_float8(x: Array, row: Pointer) -> None:
    scale = _stored_half(row + len(x), _largest_size(x) / np.float32(FLOAT8_MAX), FLOAT16_TINY)
    for i in range(len(x)):
        size = min(abs(x[i] / scale), FLOAT8_MAX)
        exponent = math.frexp(max(size, 2.0**-6))[1] - 1
        steps = int(np.rint(math.ldexp(size, 3 - exponent)))  # 16 carries into the exponent
        row[i] = (exponent + 6) * 8 + steps + 128 * (x[i] < 0)


@routine
def _pack_int4(x: Array, row: Pointer) -> None:
    width = len(x)
    size, last = min(GROUP, width), width - 1  # a short last group is filled with its last number
    for start in range(0, width, GROUP):
        low, high = x[start : start + size].min(), x[start : start + size].max()
        step = max(INT4_RANGE * (high - low) / 15, FLOAT16_TINY)
        codes = numbers = squares = products = 0.0
        for i in range(start, start + size):
            value = x[min(i, last)]
            code = _code((value - (high + low) / 2) / step + 7.5, 0, 15)
            codes, numbers = codes + code, numbers + value
            squares, products = squares + code * code, products + code * value
        spread = max(squares - codes * codes / size, 1e-6)
        place = row + ((width + 1) // 2 + start // GROUP * 4)
        scale = _stored_half(place, (products - codes * numbers / size) / spread, FLOAT16_TINY)
        offset = _stored_half(place + 2, (numbers - scale * codes) / size, -FLOAT16_MAX)
        for i in range(start, min(start + size, width)):
            code = _code((x[i] - offset) / scale, 0, 15)
            row[i // 2] = row[i // 2] | code << 4 if i % 2 else code


@routine
def _pack_16_bits(x: Array, form: int, row: Pointer) -> None:
    for i in range(len(x)):
        if form == FLOAT16:
            _stored_half(row + 2 * i, x[i], -FLOAT16_MAX)
        else:
            bits = np.int64(np.float32(x[i]).view(np.uint32))
            rounded = bits + 0x7FFF + (bits >> 16 & 1)  # to the nearest, and a tie to the even
            row[2 * i], row[2 * i + 1] = rounded >> 16 & 255, rounded >> 24 & 255


@routine
def _pack_row(x: Array, form: int, row: Pointer) -> None:
    if form == INT8:
        _pack_int8(x, row)
    elif form == INT4:
        _pack_int4(x, row)
    elif form == FLOAT8:
        _pack_float8(x, row)
    else:
        _pack_16_bits(x, form, row)


@cache
def appender(form: int) -> Callable[..., None]:
    @kernel("f4[:, :, :], i8[::1], u1[:, :, :, ::1]")
    def append(rows: Array, position: Indices, slot: Bytes) -> None:
        place = position[0] % slot.shape[2]
        for b in range(rows.shape[0]):
            for h in range(rows.shape[1]):
                _pack_row(rows[b, h], form, address(slot[b, h, place]))

    return append


@cache
def unpacker(form: int) -> Callable[..., None]:
    @kernel("u1[:, ::1], f4[:, ::1]")
    def unpack(packed: Bytes, out: Array) -> None:
        for r in range(len(out)):
            row = address(packed) + r * packed.shape[1]
            unpack_row(row, form, out.shape[1], address(out) + r * out.shape[1], 0)

    return unpack

"""Reads and writes the rows of a fitted format, in which each 8 codes have their own size."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from workers.cache.formats.fitted import TRIED_SCALES, levels_on
from workers.kernels.cpu.blocks import FLOATS, INTS
from workers.kernels.cpu.emitting import INT, Values, filled, read, shuffle
from workers.kernels.cpu.jit import (
    Array,
    Bytes,
    Indices,
    borrowing,
    inlined,
    kernel,
    routine,
    signed,
)
from workers.kernels.cpu.products import TILE, Tile, prefetch_quarters, tile_row
from workers.kernels.cpu.readers import LONG, Builder, Value, load_number, number_of
from workers.kernels.cpu.simd import AVX2, Definition, Pointer, Type, Vector, address, splat, store
from workers.kernels.cpu.writers import F, put, stored_half

LEVELS = levels_on(torch.device("cpu")).numpy()
FLOAT16 = number_of("float16")
Bits = NDArray[np.int32]


def _each(b: Builder, low: Value, high: Value) -> Value:
    """Return four lanes of one number, and four of another."""
    one = ir.VectorType(INT, 1)
    return shuffle(b, b.bitcast(low, one), b.bitcast(high, one), [0] * 4 + [1] * 4)


def _looked_up(b: Builder, table: Value, codes: Value, most_bits: int) -> Value:
    """A register holds 8 levels, and one instruction chooses among them."""
    if not AVX2 or most_bits > 4:
        found = FLOATS(ir.Undefined)
        for lane in map(INT, range(8)):
            place = b.gep(table, [b.zext(b.extract_element(codes, lane), LONG)])
            found = b.insert_element(found, b.load(place), lane)
        return found
    kind = ir.FunctionType(FLOATS, [FLOATS, INTS])
    choose = b.module.declare_intrinsic("llvm.x86.avx2.permps", fnty=kind)
    low, high = (b.call(choose, [read(b, b.gep(table, [LONG(n)]), FLOATS), codes]) for n in (0, 8))
    return (
        b.select(b.icmp_signed(">", codes, filled(INTS, 7)), high, low) if most_bits == 4 else low
    )


@intrinsic(prefer_literal=True)
def _load_levels(
    _: object, row: Type, last: Type, start: Type, bits: Type, table: Type, most_bits: Type
) -> Definition:
    """Return the levels of the 8 codes at a row's byte `start`. Its last word is at byte `last`."""

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        size, words, shifts = b.trunc(args[3], INT), [], []
        for half in (0, 4 * (most_bits.literal_value > 4)):
            bit = b.add(b.mul(args[2], LONG(8)), b.mul(args[3], LONG(half)))
            byte = b.lshr(bit, LONG(3))
            byte = b.select(b.icmp_signed("<", byte, args[1]), byte, args[1])
            words.append(read(b, b.gep(args[0], [byte]), INT))
            skipped = b.trunc(b.sub(bit, b.mul(byte, LONG(8))), INT)
            shifts.append(b.sub(skipped, b.mul(size, INT(half))))
        places = b.add(_each(b, *shifts), b.mul(_each(b, size, size), INTS([*range(8)])))
        mask = b.sub(b.shl(INT(1), size), INT(1))
        codes = b.and_(b.lshr(_each(b, *words), places), _each(b, mask, mask))
        return _looked_up(b, args[4], codes, most_bits.literal_value)

    whole = types.int64
    return Vector(8)(row, whole, whole, whole, table, most_bits), emit


@inlined
def _unpack_columns(
    rows: Pointer, stride: int, start: int, bits: int, most_bits: int, scales: Pointer, count: int,
    out: Pointer, width: int,
) -> None:  # fmt: skip
    table = address(LEVELS) + (1 << bits)
    for r in range(count):
        levels = _load_levels(rows + r * stride, stride - 4, start, bits, table, most_bits)
        store(out + r * width, levels * splat(scales[r], 8))


@borrowing
def unpack_tile(rows: Bytes, bits: Bits, tile: Tile, scales: Pointer, out: Pointer) -> None:
    """Write a tile's scaled levels, with its quarters side by side. `scales` is room for 16."""
    (first, gap, count), stride, width = tile, rows.shape[1], len(bits)
    for quarter in range(min(4, count)):
        own, start = address(rows) + (first + quarter * gap) * stride, 0
        length, target = (count + 3) // 4, out + tile_row(quarter, TILE // 4) * width
        for r in range(length):
            scales[r] = load_number(own + ((r + 1) * stride - 2), FLOAT16, 1, 0)
        upcoming = address(rows) + (first + TILE // 4 + 4 * quarter) * stride
        for line in range(0, 4 * stride, 64):
            prefetch_quarters(upcoming + line, gap * stride)
        for i in range(0, width, 8):
            size, to = signed(bits[i]), target + i
            if size <= 3:
                _unpack_columns(
                    own, stride, start if size else 0, size, 3, scales, length, to, width
                )
            elif size == 4:
                _unpack_columns(own, stride, start, size, 4, scales, length, to, width)
            else:
                _unpack_columns(own, stride, start, size, 8, scales, length, to, width)
            start += size


@routine
def _pack(numbers: Array, bits: Bits, spread: Array, importance: Array, row: Bytes) -> None:
    """Do what `Fitted.encode` does once it has the numbers along a head's axes."""
    squares = length = F(0)
    used = 0
    for i in range(len(bits)):
        if bits[i]:
            squares, used = squares + numbers[i] * numbers[i], used + 1
            length += numbers[i] * numbers[i] * importance[i]
    size = max(F(math.sqrt(2 * squares / used)), F(1e-30))  # erf takes a number over √2
    codes = np.empty((len(TRIED_SCALES), len(bits)), np.int64)
    best, best_fit, best_match = 0, F(-1), F(0)
    for n, tried in enumerate(TRIED_SCALES):
        match = norm = F(0)
        for i in range(len(bits)):
            count, code = 1 << bits[i], 0
            if bits[i]:
                share = F(0.5) + F(0.5) * math.erf(numbers[i] / (F(tried) * size * spread[i]))
                code = max(0, min(int(share * F(count)), count - 1))
            codes[n, i], level = code, LEVELS[count + code]
            match += level * numbers[i] * importance[i]
            norm += level * level * importance[i]
        if match * match / norm > best_fit:
            best, best_fit, best_match = n, match * match / norm, match
    first = 0
    for i in range(len(bits)):
        put(address(row), first, codes[best, i])
        first += bits[i]
    stored_half(address(row) + (len(row) - 2), length / max(best_match, F(1e-30)), 0.0)


@cache
def appender() -> Callable[..., None]:
    @kernel("f4[:, :, :], i4[:, :], f4[:, :], f4[:, :], i8[::1], u1[:, :, :, ::1]", parallel=True)
    def append(
        numbers: Array, bits: Bits, spread: Array, importance: Array, position: Indices, slot: Bytes
    ) -> None:
        place = position[0] % slot.shape[2]
        for item in prange(len(slot) * slot.shape[1]):
            b, h = divmod(signed(item), slot.shape[1])
            row = slot[b, h, place]
            for i in range(len(row)):
                row[i] = 0
            _pack(numbers[b, h], bits[h], spread[h], importance[h], row)

    return append

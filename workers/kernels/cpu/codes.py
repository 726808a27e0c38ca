"""Products with a whole tile of a cache's integer codes, whose scales stay outside the inner loop.

A *block* is one group of a few rows. It is unpacked once for all the queries of a head. Keys stay
integers: a query is rounded to 16 bits, which moves a score by about 2e-5 of a typical one, and one
instruction multiplies 16 pairs. Values become floats, since weights span too wide a range.
"""

from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workers.cache.formats.base import GROUP
from workers.kernels.cpu.attention import EXTRA, RESCALE
from workers.kernels.cpu.emitting import (
    FLOAT,
    INT,
    SHORT,
    Values,
    filled,
    read,
    shuffle,
    transposed,
    transposed_halves,
    vector_of,
    write,
)
from workers.kernels.cpu.jit import Array, Bytes, aligned_rows, borrowing, inlined, routine, signed
from workers.kernels.cpu.products import TILE, Tile
from workers.kernels.cpu.readers import LONG, Builder, Integers, Value, reader_of
from workers.kernels.cpu.simd import (
    AVX2,
    Definition,
    Pointer,
    Type,
    Vector,
    address,
    larger,
    largest,
    load,
    prefetch,
    splat,
    store,
    total,
)

BLOCK = 8  # keys
AHEAD = 1024  # bytes to prefetch ahead in each quarter of the cache
INTS, SHORTS, FLOATS = ir.VectorType(INT, 8), ir.VectorType(SHORT, 16), ir.VectorType(FLOAT, 8)
KEYS, VALUES = types.UniTuple(Vector(16, SHORT), 16), types.UniTuple(Vector(GROUP), 4)
# A rounded query has so many floats for each group: 32 shorts, then their unit and their sum.
UNIT, SUM, QUERY = 16, 17, 32
# In `sum_codes`, each query has a tile's scaled weights for each group, then 32 sums and an offset.
SUMS, OFFSET, PITCH = TILE, TILE + GROUP, TILE + GROUP + 16


def _times_pair(b: Builder, codes: Value, shorts: Value, pair: int) -> Value:
    """Multiply each lane's two codes by one pair of shorts, and add the two products."""
    one = read(b, b.gep(shorts, [LONG(pair)]), ir.VectorType(INT, 1))
    factors, wide = b.bitcast(shuffle(b, one, one, [0] * 8), SHORTS), ir.VectorType(INT, 16)
    if AVX2:  # LLVM finds this instruction by itself, but then widens and narrows the codes again.
        kind = ir.FunctionType(INTS, [SHORTS, SHORTS])
        function = b.module.declare_intrinsic("llvm.x86.avx2.pmadd.wd", fnty=kind)
        return b.call(function, [codes, factors])
    products = b.mul(b.sext(codes, wide), b.sext(factors, wide))
    return b.add(*(shuffle(b, products, products, range(odd, 16, 2)) for odd in (0, 1)))


class _Bytes:
    """Unpacks codes that a reader gives as one byte each. Its lanes are those of `Reader.codes`."""

    key_lanes = tuple(n + odd + two for n in range(0, GROUP, 4) for odd in (0, 1) for two in (0, 2))
    """The code that each short of a query meets."""
    key_shifts: tuple[int, ...] = (0,)
    """The bits by which the keys' vectors are too high, in turn."""
    value_lanes = tuple(4 * word + byte for byte in range(4) for word in range(8))
    value_factors = tuple(256 ** (byte % 3) for byte in range(4) for _ in range(8))

    def keys(self, b: Builder, reader: Integers, starts: Values) -> list[Value]:
        """Transpose a block, so that lane n of every vector holds two codes of row n."""
        rows = [reader.codes(b, start) for start in starts]
        words = (b.bitcast(each, SHORTS) for each in transposed(b, rows))
        low, high = filled(SHORTS, 255), filled(SHORTS, 8)
        return [x for each in words for x in (b.and_(each, low), b.lshr(each, high))]

    def values(self, b: Builder, reader: Integers, start: Value) -> Value:
        """Masks alone separate three bytes of a word, and leave them times their factors."""
        words, order = b.bitcast(reader.codes(b, start), INTS), [*range(8)] * 3 + [*range(8, 16)]
        words = shuffle(b, words, b.lshr(words, filled(INTS, 24)), order)
        return b.and_(words, words.type([255 * factor for factor in self.value_factors]))


class _Nibbles(_Bytes):
    """Codes of 4 bits stay packed for as long as they can, which halves the work on them."""

    key_lanes = tuple(
        4 * word + 2 * short + n // 2 + 16 * (n % 2)
        for word, n, short in product(range(4), range(4), range(2))
    )
    key_shifts = 0, 4, 8, 0
    value_lanes = tuple(
        4 * word + 2 * short + n // 2 + 16 * (n % 2)
        for n, short, word in product(range(4), range(2), range(4))
    )
    value_factors = tuple(16**n for n in range(4) for _ in range(8))

    def keys(self, b: Builder, reader: Integers, starts: Values) -> list[Value]:
        halves = [read(b, start, ir.VectorType(INT, 4)) for start in starts]
        rows = [shuffle(b, halves[n], halves[n + 4], range(8)) for n in range(4)]
        found = []
        for words in (b.bitcast(each, SHORTS) for each in transposed_halves(b, rows)):
            found += [b.and_(words, filled(SHORTS, 15 << bits)) for bits in self.key_shifts[:3]]
            found.append(b.lshr(words, filled(SHORTS, 12)))
        return found

    def values(self, b: Builder, reader: Integers, start: Value) -> Value:
        words = read(b, start, ir.VectorType(INT, 4))
        words = b.lshr(shuffle(b, words, words, [0, 1, 2, 3] * 2), INTS([0] * 4 + [16] * 4))
        words = shuffle(b, words, words, [*range(8)] * 4)
        return b.and_(words, words.type([15 * factor for factor in self.value_factors]))


def _unpacking(form: Type) -> _Bytes:
    return _Nibbles() if reader_of(form).has_nibbles else _Bytes()


def _rows(b: Builder, first: Value, apart: Value, stride: Value) -> list[Value]:
    """A block has two rows of each of a tile's quarters."""
    quarters = [b.gep(first, [b.mul(apart, LONG(n))]) for n in range(4)]
    return quarters + [b.gep(row, [stride]) for row in quarters]


@intrinsic(prefer_literal=True)
def _load_block(
    _: object, first: Type, apart: Type, stride: Type, form: Type, width: Type, group: Type,
    of_keys: Type,
) -> Definition:  # fmt: skip
    """Return eight keys as shorts, or four values as floats."""
    reader, result = reader_of(form), KEYS if of_keys.literal_value else VALUES

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        start = reader.places(b, *args[4:6])[0]
        starts = [b.gep(row, [start]) for row in _rows(b, *args[:3])]
        if result == KEYS:
            return context.make_tuple(b, result, _unpacking(form).keys(b, reader, starts))
        codes = (_unpacking(form).values(b, reader, each) for each in starts[:4])
        return context.make_tuple(b, result, [b.sitofp(x, vector_of(FLOAT, x)) for x in codes])

    return result(first, apart, stride, form, width, types.int64, of_keys), emit


@intrinsic(prefer_literal=True)
def _load_scales(
    _: object, first: Type, apart: Type, stride: Type, form: Type, width: Type, group: Type
) -> Definition:
    """Return the scales of eight rows, and the numbers that their codes of 0 stand for."""
    reader, result = reader_of(form), types.UniTuple(Vector(BLOCK), 2)

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        scale, offset = reader.scales(b, _rows(b, *args[:3]), *args[4:])
        if reader.zero:
            offset = b.fadd(offset, b.fmul(scale, filled(FLOATS, -float(reader.zero))))
        return context.make_tuple(b, result, (scale, offset))

    return result(first, apart, stride, form, width, types.int64), emit


@intrinsic(prefer_literal=True)
def _dots(_: object, block: Type, shorts: Type, form: Type) -> Definition:
    """Return the products of a block's eight keys with one query."""
    shifts = _unpacking(form).key_shifts

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        terms = [_times_pair(b, b.extract_value(args[0], n), args[1], n) for n in range(16)]
        sums = (reduce(b.add, terms[n :: len(shifts)]) for n in range(len(shifts)))
        lowered = (b.ashr(x, filled(INTS, bits)) for x, bits in zip(sums, shifts, strict=True))
        return b.sitofp(reduce(b.add, lowered), FLOATS)

    return Vector(BLOCK)(block, shorts, form), emit


@intrinsic(prefer_literal=True)
def _by_column(_: object, sums: Type, form: Type) -> Definition:
    columns = [reader_of(form).order[lane] for lane in _unpacking(form).value_lanes]

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        found = b.fmul(args[0], args[0].type([1 / each for each in _unpacking(form).value_factors]))
        return shuffle(b, found, found, map(columns.index, range(GROUP)))

    return sums(sums, form), emit


@intrinsic(prefer_literal=True)
def _for_keys(_: object, query: Type, form: Type) -> Definition:
    columns = [reader_of(form).order[lane] for lane in _unpacking(form).key_lanes]
    return query(query, form), lambda _, b, __, args: shuffle(b, args[0], args[0], columns)


@intrinsic
def _store_shorts(_: object, shorts: Type, vector: Type) -> Definition:
    """Round to whole numbers, store those as shorts, and return them."""

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        large = filled(args[1].type, 1.5 * 2**23)  # Beside this, a float's last bit counts ones.
        shifted = b.fadd(args[1], large)
        bits = b.bitcast(shifted, vector_of(INT, shifted))
        write(b, args[0], b.trunc(bits, vector_of(SHORT, bits)))
        return b.fsub(shifted, large)

    return vector(shorts, vector), emit


@routine
def rounded_queries(query: Array, form: int) -> Array:
    """Return the queries [heads, rows, width] for `score_codes`, by head and then by group."""
    (heads, rows, _), groups = query.shape, query.shape[2] // GROUP
    out = aligned_rows(heads * groups * rows, QUERY)
    for n, own in enumerate(out):
        row = address(query[n // (groups * rows), n % rows])
        group = _for_keys(load(row + n // rows % groups * GROUP, GROUP), form)
        size = max(largest(larger(group, splat(0, GROUP) - group)), np.float32(1e-30))
        own[UNIT] = size / np.float32(32767)
        whole = _store_shorts(address(own), group * splat(np.float32(32767) / size, GROUP))
        own[SUM] = total(whole) * own[UNIT]
    return out


@inlined
def prefetch_quarters(first: Pointer, apart: int, size: int) -> None:
    line = AHEAD
    while line < AHEAD + size:
        for quarter in range(4):
            prefetch(first + (quarter * apart + line))
        line += 64


@inlined
def _score_blocks(
    queries: Pointer, start: Pointer, apart: int, stride: int, form: int, width: int, rows: int,
    scores: Pointer, pitch: int,
) -> None:  # fmt: skip
    for place in range(0, TILE, BLOCK):
        row, own = start + (place >> 2) * stride, queries
        prefetch_quarters(row, apart, 2 * stride)
        for group in range(width // GROUP):
            scale, offset = _load_scales(row, apart, stride, form, width, group)
            block = _load_block(row, apart, stride, form, width, group, True)
            for r in range(rows):
                found = scores + (r * pitch + place)
                sums = load(found, BLOCK) + offset * splat(own[SUM], BLOCK)
                store(found, sums + scale * splat(own[UNIT], BLOCK) * _dots(block, own, form))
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


@routine
def room_for(rows: int, width: int) -> Array:
    """Return the memory in which `sum_codes` works."""
    return aligned_rows(width // GROUP * rows + 2, PITCH)


@inlined
def _sum_blocks(
    room: Pointer, start: Pointer, apart: int, stride: int, form: int, width: int, rows: int
) -> None:
    for place in range(0, TILE, 4):
        row, own = start + (place >> 2) * stride, room
        prefetch_quarters(row, apart, stride)
        for group in range(width // GROUP):
            block = _load_block(row, apart, stride, form, width, group, False)
            for _ in range(rows):
                sums = splat(own[place], GROUP) * block[0] + load(own + SUMS, GROUP)
                sums = splat(own[place + 1], GROUP) * block[1] + sums
                sums = splat(own[place + 2], GROUP) * block[2] + sums
                store(own + SUMS, splat(own[place + 3], GROUP) * block[3] + sums)
                own = own + PITCH


@borrowing
def sum_codes(values: Bytes, form: int, tile: Tile, scratch: Array, scales: Pointer) -> None:
    """Add a whole tile's weighted values to the sums, as `sum_tile` does, within `room_for`."""
    (rows, pitch), stride = scratch.shape, values.strides[0]
    width, apart, start = pitch - EXTRA, tile[1] * stride, address(values) + tile[0] * stride
    own = room = scales + 2 * PITCH
    for group in range(width // GROUP):
        for place in range(0, TILE, BLOCK):
            row = start + (place >> 2) * stride
            scale, offset = _load_scales(row, apart, stride, form, width, group)
            store(scales + place, scale)
            store(scales + (TILE + place), offset)
        for r in range(rows):
            weights = load(address(scratch) + (r * pitch + width), TILE)
            store(own, weights * load(scales, TILE))
            store(own + SUMS, splat(0, GROUP))
            own[OFFSET], own = total(weights * load(scales + TILE, TILE)), own + PITCH
    if rows == 1:
        _sum_blocks(room, start, apart, stride, form, width, signed(1))
    else:
        _sum_blocks(room, start, apart, stride, form, width, rows)
    for group in range(width // GROUP):
        for r in range(rows):
            sums = address(scratch) + r * pitch
            added = _by_column(load(room + SUMS, GROUP), form) + splat(room[OFFSET], GROUP)
            column, room = sums + group * GROUP, room + PITCH
            store(column, load(column, GROUP) * splat(sums[width + RESCALE], GROUP) + added)

"""Products with a whole tile of a cache's integer codes, whose scales stay outside the inner loop.

A *block* is one group of a few rows. It is unpacked once for all the queries of a head. Keys stay
integers: a query is rounded to 16 bits, which moves a score by about 2e-5 of a typical one, and one
instruction multiplies 16 pairs. Values become floats, since weights span too wide a range.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workers.cache.formats.base import GROUP
from workers.kernels.cpu.attention import EXTRA, RESCALE
from workers.kernels.cpu.jit import Array, Bytes, aligned_rows, inlined, routine
from workers.kernels.cpu.products import TILE, Tile
from workers.kernels.cpu.readers import LONG, Builder, Value, group_bytes, reader_of
from workers.kernels.cpu.simd import (
    AVX2,
    FLOAT,
    INT,
    SHORT,
    Definition,
    Pointer,
    Type,
    Values,
    Vector,
    address,
    filled,
    larger,
    largest,
    load,
    prefetch,
    read,
    shuffle,
    splat,
    store,
    total,
    vector_of,
    write,
)

BLOCK = 8  # keys
AHEAD = 1024  # bytes to prefetch ahead in each quarter of the cache
INTS, SHORTS, FLOATS = ir.VectorType(INT, 8), ir.VectorType(SHORT, 16), ir.VectorType(FLOAT, 8)
KEYS, VALUES = types.UniTuple(Vector(16, SHORT), 16), types.UniTuple(Vector(GROUP), 4)
# A rounded query has so many floats for each group: 32 shorts, then their unit and their sum.
UNIT, SUM, QUERY = 16, 17, 32
# In `sum_codes`, each query has a tile's scaled weights for each group, then 32 sums and an offset.
SUMS, OFFSET, PITCH = TILE, TILE + GROUP, TILE + GROUP + 16
# The lane of a reader's codes that each short of a query meets, and that each sum is made of.
KEY_LANES = [lane + odd + pair for lane in range(0, GROUP, 4) for odd in (0, 1) for pair in (0, 2)]
VALUE_LANES = [4 * word + byte for byte in range(4) for word in range(8)]
VALUE_FACTORS = [256 ** (byte % 3) for byte in range(4) for _ in range(8)]


def _zipped(b: Builder, first: Value, second: Value, bits: int) -> list[Value]:
    """Interleave pieces of `bits` bits within each 128 bits: the low halves, and the high ones."""
    each, kind = 128 // bits, ir.VectorType(ir.IntType(bits), 256 // bits)
    low = [
        part + n + side for part in (0, each) for n in range(each // 2) for side in (0, 2 * each)
    ]
    pair = b.bitcast(first, kind), b.bitcast(second, kind)
    return [shuffle(b, *pair, (lane + half for lane in low)) for half in (0, each // 2)]


def _widened(b: Builder, vectors: Sequence[Value]) -> list[Value]:
    """Return the even bytes and the odd bytes of each vector, as shorts."""
    words = (b.bitcast(each, SHORTS) for each in vectors)
    return [
        x for w in words for x in (b.and_(w, filled(SHORTS, 255)), b.lshr(w, filled(SHORTS, 8)))
    ]


def _by_key(b: Builder, rows: Sequence[Value]) -> list[Value]:
    """Transpose a block, so that lane n of every vector holds two codes of row n."""
    fours = []
    for first in (0, 4):
        pairs = (_zipped(b, rows[n], rows[n + 1], 32) for n in (first, first + 2))
        fours.append([x for p, q in zip(*pairs, strict=True) for x in _zipped(b, p, q, 64)])
    halves, both = ((0, 1, 4, 5), (2, 3, 6, 7)), list(zip(*fours, strict=True))
    return _widened(b, [shuffle(b, p, q, half) for half in halves for p, q in both])


def _as_floats(b: Builder, codes: Value) -> Value:
    """Masks alone separate three bytes of a word, and leave them times their `VALUE_FACTORS`."""
    words = b.bitcast(codes, INTS)
    words = shuffle(b, words, b.lshr(words, filled(INTS, 24)), [*range(8)] * 3 + [*range(8, 16)])
    masked = b.and_(words, words.type([255 * factor for factor in VALUE_FACTORS]))
    return b.sitofp(masked, vector_of(FLOAT, masked))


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
        rows = (reader.codes(b, b.gep(row, [start])) for row in _rows(b, *args[:3]))
        if result == KEYS:
            return context.make_tuple(b, result, _by_key(b, list(rows)))
        return context.make_tuple(b, result, [_as_floats(b, next(rows)) for _ in range(4)])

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


@intrinsic
def _dots(_: object, block: Type, shorts: Type) -> Definition:
    """Return the products of a block's eight keys with one query."""

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        terms = (_times_pair(b, b.extract_value(args[0], n), args[1], n) for n in range(16))
        return b.sitofp(reduce(b.add, terms), FLOATS)

    return Vector(BLOCK)(block, shorts), emit


@intrinsic(prefer_literal=True)
def _by_column(_: object, sums: Type, form: Type) -> Definition:
    columns = [reader_of(form).order[lane] for lane in VALUE_LANES]

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        found = b.fmul(args[0], args[0].type([1 / factor for factor in VALUE_FACTORS]))
        return shuffle(b, found, found, map(columns.index, range(GROUP)))

    return sums(sums, form), emit


@intrinsic(prefer_literal=True)
def _for_keys(_: object, query: Type, form: Type) -> Definition:
    columns = [reader_of(form).order[lane] for lane in KEY_LANES]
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
    """Return the queries [rows, width] for `score_codes`, one group after another."""
    rows, width = query.shape
    out = aligned_rows(width // GROUP * rows, QUERY)
    for n, own in enumerate(out):
        group = _for_keys(load(address(query[n % rows]) + n // rows * GROUP, GROUP), form)
        size = max(largest(larger(group, splat(0, GROUP) - group)), np.float32(1e-30))
        own[UNIT] = size / np.float32(32767)
        whole = _store_shorts(address(own), group * splat(np.float32(32767) / size, GROUP))
        own[SUM] = total(whole) * own[UNIT]
    return out


@inlined
def _prefetch_quarters(first: Pointer, apart: int, size: int) -> None:
    for line in range(0, size + 1, 64):
        for quarter in range(4):
            prefetch(first + (quarter * apart + line + AHEAD))


@inlined
def _add_scores(found: Pointer, block: Any, scales: Any, own: Pointer) -> None:
    scores = load(found, BLOCK) + scales[1] * splat(own[SUM], BLOCK)
    store(found, scores + scales[0] * (_dots(block, own) * splat(own[UNIT], BLOCK)))


@routine
def score_codes(
    queries: Array, keys: Bytes, form: int, tile: Tile, width: int, scratch: Array
) -> None:
    """Store the products of `rounded_queries` with a tile of keys, as `dots` does."""
    (first, gap, count), (rows, pitch), stride = tile, scratch.shape, keys.strides[0]
    apart, scores = gap * stride, address(scratch) + (pitch - EXTRA)
    pace = 2 * stride // (width // GROUP)
    for r in range(rows):
        store(scores + r * pitch, splat(0, TILE))
    for place in range(0, count, BLOCK):
        row, own = address(keys) + (first + (place >> 2)) * stride, address(queries)
        for group in range(width // GROUP):
            _prefetch_quarters(row + group * pace, apart, 2 * group_bytes(form))
            scales = _load_scales(row, apart, stride, form, width, group)
            block = _load_block(row, apart, stride, form, width, group, True)
            _add_scores(scores + place, block, scales, own)
            for r in range(1, rows):
                _add_scores(scores + (r * pitch + place), block, scales, own + r * QUERY)
            own = own + rows * QUERY


@routine
def room_for(rows: int, width: int) -> Array:
    """Return the memory in which `sum_codes` works."""
    return aligned_rows(width // GROUP * rows + 2, PITCH)


@inlined
def _add_weighted(own: Pointer, place: int, block: Any) -> None:
    sums = splat(own[place], GROUP) * block[0] + load(own + SUMS, GROUP)
    sums = splat(own[place + 1], GROUP) * block[1] + sums
    sums = splat(own[place + 2], GROUP) * block[2] + sums
    store(own + SUMS, splat(own[place + 3], GROUP) * block[3] + sums)


@routine
def sum_codes(values: Bytes, form: int, tile: Tile, scratch: Array, room: Array) -> None:
    """Add a tile's weighted values to the sums, as `sum_tile` does."""
    (first, gap, count), (rows, pitch), stride = tile, scratch.shape, values.strides[0]
    width, apart, start = pitch - EXTRA, gap * stride, address(values) + first * stride
    groups, scales, own = width // GROUP, address(room), address(room) + 2 * PITCH
    for group in range(groups):
        for place in range(0, count, BLOCK):
            row = start + (place >> 2) * stride
            scale, offset = _load_scales(row, apart, stride, form, width, group)
            store(scales + place, scale)
            store(scales + (TILE + place), offset)
        for r in range(rows):
            weights = load(address(scratch) + (r * pitch + width), TILE)
            store(own, weights * load(scales, TILE))
            store(own + SUMS, splat(0, GROUP))
            own[OFFSET], own = total(weights * load(scales + TILE, TILE)), own + PITCH
    pace = stride // groups
    for place in range(0, count, 4):
        row, own = start + (place >> 2) * stride, address(room) + 2 * PITCH
        for group in range(groups):
            _prefetch_quarters(row + group * pace, apart, group_bytes(form))
            block = _load_block(row, apart, stride, form, width, group, False)
            _add_weighted(own, place, block)
            for r in range(1, rows):
                _add_weighted(own + r * PITCH, place, block)
            own = own + rows * PITCH
    own = address(room) + 2 * PITCH
    for group in range(groups):
        for r in range(rows):
            sums = address(scratch) + r * pitch
            added = _by_column(load(own + SUMS, GROUP), form) + splat(own[OFFSET], GROUP)
            column, own = sums + group * GROUP, own + PITCH
            store(column, load(column, GROUP) * splat(sums[width + RESCALE], GROUP) + added)

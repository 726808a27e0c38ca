"""Products with a whole tile of a cache's integer codes, which are never turned into floats.

A query, or a tile's attention weights, is rounded to 16 bits with one unit for each group. That
moves a result by a few parts in a million. One instruction then multiplies 16 pairs and adds their
neighbours. A *block* is one group of eight rows. It is unpacked once for all the queries of a head,
and each lane sums over one key or one column of the values, so that scales stay outside the loop.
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
from workers.kernels.cpu.readers import LONG, Builder, Integers, Value, group_bytes, reader_of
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

BLOCK = 8  # rows
AHEAD = 1024  # bytes to prefetch ahead in each quarter of the cache
INTS, SHORTS = ir.VectorType(INT, 8), ir.VectorType(SHORT, 16)
UNPACKED = types.UniTuple(Vector(16, SHORT), 16)
# Each query has so many floats for each group: 32 or 64 shorts, then its unit and its sum.
UNIT, SUM, SUMS, PITCH = 32, 33, 48, 80
# The lane of a reader's codes that each operand meets, in `_by_key` and in `_by_column`.
KEY_LANES = [lane + odd + pair for lane in range(0, GROUP, 4) for odd in (0, 1) for pair in (0, 2)]
VALUE_LANES = [
    16 * (lane // 4) + 8 * half + 2 * (lane % 4) + odd
    for half in (0, 1)
    for odd in (0, 1)
    for lane in range(8)
]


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


def _by_column(b: Builder, rows: Sequence[Value]) -> list[Value]:
    """Pair a block's rows, so that each lane holds one column of two of them."""
    pairs = (_zipped(b, rows[n], rows[n + 1], 16) for n in range(0, BLOCK, 2))
    return _widened(b, [x for pair in pairs for x in pair])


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
    reader, arrange = reader_of(form), _by_key if of_keys.literal_value else _by_column

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        start = reader.places(b, *args[4:6])[0]
        rows = [reader.codes(b, b.gep(row, [start])) for row in _rows(b, *args[:3])]
        return context.make_tuple(b, UNPACKED, arrange(b, rows))

    return UNPACKED(first, apart, stride, form, width, types.int64, of_keys), emit


@intrinsic(prefer_literal=True)
def _load_scales(
    _: object, first: Type, apart: Type, stride: Type, form: Type, width: Type, group: Type
) -> Definition:
    """Return each row's scale, and the number that its middle code stands for."""
    reader, result = reader_of(form), types.UniTuple(Vector(BLOCK), 2)

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        scale, middle = reader.scales(b, _rows(b, *args[:3]), *args[4:])
        if steps := _middle_code(reader) - reader.zero:
            middle = b.fadd(middle, b.fmul(scale, filled(scale.type, float(steps))))
        return context.make_tuple(b, result, (scale, middle))

    return result(first, apart, stride, form, width, types.int64), emit


def _middle_code(reader: Integers) -> float:
    """Codes are counted from here, or rounding a factor would cost in proportion to an offset."""
    return reader.zero or 2 ** (reader.bits - 1)


@intrinsic(prefer_literal=True)
def _middle(_: object, form: Type) -> Definition:
    return types.float32(form), lambda *_: FLOAT(_middle_code(reader_of(form)))


@intrinsic(prefer_literal=True)
def _has_centres(_: object, form: Type) -> Definition:
    return types.boolean(form), lambda *_: ir.IntType(1)(reader_of(form).has_offset)


@intrinsic
def _dots(_: object, block: Type, shorts: Type) -> Definition:
    """Return the products of a block's eight keys with one query."""

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        terms = (_times_pair(b, b.extract_value(args[0], n), args[1], n) for n in range(16))
        return b.sitofp(reduce(b.add, terms), ir.VectorType(FLOAT, 8))

    return Vector(BLOCK)(block, shorts), emit


@intrinsic
def _add_weighted(_: object, sums: Type, block: Type, shorts: Type) -> Definition:
    """Add a block's eight values, times their weights, to 32 integer sums."""

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        places = [b.gep(args[0], [LONG(8 * part)]) for part in range(4)]
        sums = [read(b, place, INTS) for place in places]
        for n in range(16):
            term = _times_pair(b, b.extract_value(args[1], n), args[2], n // 4)
            sums[n % 4] = b.add(sums[n % 4], term)
        for place, each in zip(places, sums, strict=True):
            write(b, place, each)

    return types.void(sums, block, shorts), emit


@intrinsic(prefer_literal=True)
def _load_sums(_: object, sums: Type, form: Type) -> Definition:
    columns = [reader_of(form).order[lane] for lane in VALUE_LANES]

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        found = b.sitofp(read(b, args[0], ir.VectorType(INT, GROUP)), ir.VectorType(FLOAT, GROUP))
        return shuffle(b, found, found, map(columns.index, range(GROUP)))

    return Vector(GROUP)(sums, form), emit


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


@inlined
def _round(factors: Any, lanes: int, own: Pointer) -> None:
    """Store factors as shorts, with their unit and their sum."""
    size = max(largest(larger(factors, splat(0, lanes) - factors)), np.float32(1e-30))
    own[UNIT] = size / np.float32(32767)
    whole = _store_shorts(own, factors * splat(np.float32(32767) / size, lanes))
    own[SUM] = total(whole) * own[UNIT]


@routine
def rounded_queries(query: Array, form: int) -> Array:
    """Return the queries [rows, width] for `score_codes`, one group after another."""
    rows, width = query.shape
    out = aligned_rows(width // GROUP * rows, PITCH)
    for n in range(len(out)):
        group = load(address(query[n % rows]) + n // rows * GROUP, GROUP)
        _round(_for_keys(group, form), GROUP, address(out[n]))
    return out


@inlined
def _prefetch_block(first: Pointer, apart: int, form: int) -> None:
    """Prefetch as much of each quarter as a block holds."""
    for line in range(0, 2 * group_bytes(form) + 1, 64):
        for quarter in range(4):
            prefetch(first + (quarter * apart + line + AHEAD))


@inlined
def _add_scores(found: Pointer, block: Any, scales: Any, own: Pointer, form: int) -> None:
    codes = _dots(block, own) * splat(own[UNIT], BLOCK) - splat(_middle(form) * own[SUM], BLOCK)
    scores = load(found, BLOCK) + scales[0] * codes
    store(found, scores + scales[1] * splat(own[SUM], BLOCK) if _has_centres(form) else scores)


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
            _prefetch_block(row + group * pace, apart, form)
            scales = _load_scales(row, apart, stride, form, width, group)
            block = _load_block(row, apart, stride, form, width, group, True)
            _add_scores(scores + place, block, scales, own, form)
            for r in range(1, rows):
                _add_scores(scores + (r * pitch + place), block, scales, own + r * PITCH, form)
            own = own + rows * PITCH


@routine
def room_for(rows: int, width: int) -> Array:
    """Return the memory in which `sum_codes` works."""
    return aligned_rows(width // GROUP * rows + 2, PITCH)


@routine
def sum_codes(values: Bytes, form: int, tile: Tile, scratch: Array, room: Array) -> None:
    """Add a tile's weighted values to the sums, as `sum_tile` does."""
    (first, gap, count), (rows, pitch), stride = tile, scratch.shape, values.strides[0]
    width, apart, start = pitch - EXTRA, gap * stride, address(values) + first * stride
    groups, scales, own = width // GROUP, address(room), address(room) + 2 * PITCH
    for group in range(groups):
        for place in range(0, count, BLOCK):
            row = start + (place >> 2) * stride
            scale, centre = _load_scales(row, apart, stride, form, width, group)
            store(scales + place, scale)
            store(scales + (TILE + place), centre)
        for r in range(rows):
            weights = load(address(scratch) + (r * pitch + width), TILE)
            _round(weights * load(scales, TILE), TILE, own)
            own[SUM] *= -_middle(form)
            if _has_centres(form):
                own[SUM] += total(weights * load(scales + TILE, TILE))
            store(own + SUMS, splat(0, GROUP))
            own = own + PITCH
    pace = 2 * stride // groups
    for place in range(0, count, BLOCK):
        row, own = start + (place >> 2) * stride, address(room) + 2 * PITCH
        for group in range(groups):
            _prefetch_block(row + group * pace, apart, form)
            block = _load_block(row, apart, stride, form, width, group, False)
            _add_weighted(own + SUMS, block, own + (place >> 1))
            own = own + PITCH
            for _ in range(rows - 1):
                _add_weighted(own + SUMS, block, own + (place >> 1))
                own = own + PITCH
    own = address(room) + 2 * PITCH
    for group in range(groups):
        for r in range(rows):
            sums = address(scratch) + r * pitch
            added = _load_sums(own + SUMS, form) * splat(own[UNIT], GROUP) + splat(own[SUM], GROUP)
            column, own = sums + group * GROUP, own + PITCH
            store(column, load(column, GROUP) * splat(sums[width + RESCALE], GROUP) + added)

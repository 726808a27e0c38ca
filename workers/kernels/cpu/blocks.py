"""The instructions that unpack a *block* of a cache's integer codes, and multiply it.

A block is one group of eight keys or of four values, from all quarters of a tile.
"""

from functools import partial, reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workers.cache.formats.base import GROUP
from workers.kernels.cpu.emitting import (
    FLOAT,
    INT,
    SHORT,
    Values,
    concatenated,
    filled,
    hidden,
    read,
    shuffle,
    transposed_halves,
    vector_of,
    write,
    zipped,
)
from workers.kernels.cpu.readers import BYTE, LONG, Builder, Integers, Value, reader_of
from workers.kernels.cpu.simd import (
    AVX2,
    Definition,
    Type,
    Vector,
)

BLOCK = 8  # keys
INTS, SHORTS, FLOATS = ir.VectorType(INT, 8), ir.VectorType(SHORT, 16), ir.VectorType(FLOAT, 8)
BYTES = ir.VectorType(BYTE, 32)
WORDS = 64  # of 32 bits, in a block of four values and in its sums. They travel as floats' bits.
QUERY_WORDS = 128  # that `store_query` may write
BASE = 254  # A whole number has two digits, from -127 to 127.


def _paired(b: Builder, codes: Value, factors: Value) -> Value:
    """Multiply bytes or shorts by signed factors, and add each two products in a wider lane."""
    factors, count = b.bitcast(factors, codes.type), codes.type.count
    result, name = (SHORTS, "pmadd.ub.sw") if codes.type == BYTES else (INTS, "pmadd.wd")
    if AVX2:  # LLVM finds these by itself, but then widens and narrows the codes again.
        kind = ir.FunctionType(result, [codes.type] * 2)
        function = b.module.declare_intrinsic(f"llvm.x86.avx2.{name}", fnty=kind)
        return b.call(function, [codes, factors])
    products = b.mul(*(b.sext(x, vector_of(result.element, x)) for x in (codes, factors)))
    return b.add(*(shuffle(b, products, products, range(odd, count, 2)) for odd in (0, 1)))


def _dot(b: Builder, codes: Values, query: Value, first: int) -> Value:
    words = (read(b, b.gep(query, [LONG(8 * (first + n))]), INTS) for n in range(len(codes)))
    return reduce(b.add, map(partial(_paired, b), codes, words))


def _halves_added(b: Builder, first: Value, second: Value) -> Value:
    halves = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)
    return b.add(*(shuffle(b, first, second, half) for half in halves))


def _eighths(b: Builder, words: Value, kind: ir.Type) -> list[Value]:
    return [b.bitcast(shuffle(b, words, words, range(n, n + 8)), kind) for n in range(0, WORDS, 8)]


def _as_words(b: Builder, eighths: Values) -> Value:
    return concatenated(b, [b.bitcast(each, FLOATS) for each in eighths])


def _both_bytes(b: Builder, vectors: Values) -> list[Value]:
    low, high = filled(SHORTS, 255), filled(SHORTS, 8)
    words = (b.bitcast(each, SHORTS) for each in vectors)
    return [x for each in words for x in (b.and_(each, low), b.lshr(each, high))]


class _Bytes:
    """Unpacks codes that a reader gives as one byte each. Its lanes are those of `Reader.codes`."""

    key_lanes = (*range(0, GROUP, 2), *range(1, GROUP, 2))
    """The code that each number of a query meets."""
    key_block = types.UniTuple(Vector(16, SHORT), 16)
    value_lanes = tuple(
        16 * half + 8 * high + 2 * short + odd
        for high, odd, half, short in product(range(2), range(2), range(2), range(4))
    )
    """The code that each of `value_sums` belongs to."""
    value_pairs = ((0,) * 8,) * 4 + ((1,) * 8,) * 4
    """For each lane of each vector of `values`, whether it has the first two rows or the others."""

    def keys(self, b: Builder, reader: Integers, starts: Values) -> list[Value]:
        return _both_bytes(b, [reader.codes(b, start) for start in starts])

    def query(self, b: Builder, whole: Value) -> tuple[Value, Value]:
        """Return a query's words, and whether `dots` has anything to add for the low digits."""
        return b.trunc(whole, vector_of(SHORT, whole)), ir.IntType(1)(0)

    def dots(self, b: Builder, keys: Values, query: Value, low: bool) -> Value:
        if low:
            return filled(INTS, 0)
        sums = [_dot(b, keys[n : n + 2], query, 0) for n in range(0, 2 * BLOCK, 2)]
        for bits in 32, 64:
            pairs = (zipped(b, sums[n], sums[n + 1], bits) for n in range(0, len(sums), 2))
            sums = [b.add(*(b.bitcast(x, INTS) for x in pair)) for pair in pairs]
        return _halves_added(b, *sums)

    def values(self, b: Builder, reader: Integers, starts: Values) -> list[Value]:
        """Interleave four rows in pairs, so that a lane holds the same column of two rows."""
        rows = [reader.codes(b, start) for start in starts]
        return _both_bytes(b, [x for n in (0, 2) for x in zipped(b, rows[n], rows[n + 1], 16)])

    def value_sums(self, b: Builder, sums: Values) -> list[Value]:
        return [b.add(sums[n], sums[n + 4]) for n in range(4)]


class _Nibbles(_Bytes):
    """Codes of 4 bits stay packed for as long as they can, which halves the work on them.

    Keys meet a query's two digits in turn, as bytes. llama.cpp's types round a query to one digit.
    """

    key_lanes = tuple(
        4 * word + 16 * plane + byte for word, plane, byte in product(range(4), range(2), range(4))
    )
    key_block = types.UniTuple(Vector(32, BYTE), 8)
    value_lanes = tuple(2 * short + n // 2 + 16 * (n % 2) for n in range(4) for short in range(8))
    value_pairs = ((0,) * 4 + (1,) * 4,) * 8

    def keys(self, b: Builder, reader: Integers, starts: Values) -> list[Value]:
        """Transpose a block, so that word n of every vector holds four codes of row n."""
        halves = [read(b, start, ir.VectorType(INT, 4)) for start in starts]
        rows = [shuffle(b, halves[n], halves[n + 4], range(8)) for n in range(4)]
        words = (b.bitcast(each, SHORTS) for each in transposed_halves(b, rows))
        planes = (x for each in words for x in (each, b.lshr(each, filled(SHORTS, 4))))
        return [b.and_(b.bitcast(each, BYTES), filled(BYTES, 15)) for each in planes]

    def query(self, b: Builder, whole: Value) -> tuple[Value, Value]:
        base, most = filled(whole.type, BASE), filled(whole.type, 127)
        raised = b.add(whole, filled(whole.type, 127 * BASE + 127))
        high, low = (b.sub(x, most) for x in (b.udiv(raised, base), b.urem(raised, base)))
        digits = [b.trunc(each, BYTES) for each in (high, low)]
        all_low = b.bitcast(digits[1], ir.IntType(256))
        words = b.bitcast(concatenated(b, digits), ir.VectorType(INT, 16))
        spread = shuffle(b, words, words, (n // 8 for n in range(QUERY_WORDS)))
        return spread, b.icmp_unsigned("!=", all_low, all_low.type(0))

    def dots(self, b: Builder, keys: Values, query: Value, low: bool) -> Value:
        """Sixteen products of a code and a digit fit in a short."""
        return _paired(b, _dot(b, keys, query, 8 * low), filled(SHORTS, 1 if low else BASE))

    def values(self, b: Builder, reader: Integers, starts: Values) -> list[Value]:
        """Return a short's lowest code, its two bytes and its highest code. Each takes one step."""
        halves = [read(b, start, ir.VectorType(INT, 4)) for start in starts]
        rows = [shuffle(b, halves[n], halves[n + 2], range(8)) for n in (0, 1)]
        found = []
        for words in zipped(b, rows[0], rows[1], 16):
            lowest, highest = b.and_(words, filled(SHORTS, 15)), b.lshr(words, filled(SHORTS, 12))
            found += [lowest, *_both_bytes(b, [words]), highest]
        return found

    def value_sums(self, b: Builder, sums: Values) -> list[Value]:
        lowest, low, high, highest = (_halves_added(b, sums[n], sums[n + 4]) for n in range(4))
        second = b.ashr(b.sub(low, lowest), filled(INTS, 4))
        return [lowest, second, b.sub(high, b.shl(highest, filled(INTS, 4))), highest]


def _unpacking(form: Type) -> _Bytes:
    return _Nibbles() if reader_of(form).has_nibbles else _Bytes()


def _rows(b: Builder, first: Value, apart: Value, stride: Value) -> list[Value]:
    """A block has two rows of each of a tile's quarters."""
    rows = (hidden(b, row) for row in (first, b.gep(first, [stride])))
    return [b.gep(row, [b.mul(apart, LONG(n))]) for row in rows for n in range(4)]


@intrinsic(prefer_literal=True)
def load_block(
    _: object, first: Type, apart: Type, stride: Type, form: Type, width: Type, group: Type,
    of_keys: Type,
) -> Definition:  # fmt: skip
    """Return eight keys or four values."""
    reader = reader_of(form)
    result = _unpacking(form).key_block if of_keys.literal_value else Vector(WORDS)

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        start = reader.places(b, *args[4:6])[0]
        starts = _rows(b, b.gep(args[0], [start]), *args[1:3])
        if of_keys.literal_value:
            return context.make_tuple(b, result, _unpacking(form).keys(b, reader, starts))
        return _as_words(b, _unpacking(form).values(b, reader, starts[:4]))

    return result(first, apart, stride, form, width, types.int64, of_keys), emit


@intrinsic(prefer_literal=True)
def load_scales(
    _: object, first: Type, apart: Type, stride: Type, form: Type, width: Type, group: Type
) -> Definition:
    """Return the scales of eight rows, and the numbers that their codes of 0 stand for."""
    reader, result = reader_of(form), types.UniTuple(Vector(BLOCK), 2)

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        first = b.gep(args[0], [reader.places(b, *args[4:])[1]])
        scale, offset = reader.scales(b, _rows(b, first, *args[1:3]), args[4])
        if reader.zero:
            offset = b.fadd(offset, b.fmul(scale, filled(FLOATS, -float(reader.zero))))
        return context.make_tuple(b, result, (scale, offset))

    return result(first, apart, stride, form, width, types.int64), emit


@intrinsic(prefer_literal=True)
def block_dots(_: object, block: Type, query: Type, form: Type, low: Type) -> Definition:
    """Return the products of a block's eight keys with one query, or what its low digits add."""

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        keys = [b.extract_value(args[0], n) for n in range(len(block))]
        return b.sitofp(_unpacking(form).dots(b, keys, args[1], low.literal_value), FLOATS)

    return Vector(BLOCK)(block, query, form, low), emit


@intrinsic(prefer_literal=True)
def add_values(_: object, sums: Type, block: Type, shorts: Type, form: Type) -> Definition:
    """Add a block's four values, times their weights, to integer sums."""

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        pairs = read(b, args[2], ir.VectorType(INT, 2))
        weights = (shuffle(b, pairs, pairs, order) for order in _unpacking(form).value_pairs)
        terms = map(partial(_paired, b), _eighths(b, args[1], SHORTS), weights)
        return _as_words(b, [*map(b.add, _eighths(b, args[0], INTS), terms)])

    return sums(sums, block, shorts, form), emit


@intrinsic(prefer_literal=True)
def by_column(_: object, sums: Type, form: Type) -> Definition:
    columns = [reader_of(form).order[lane] for lane in _unpacking(form).value_lanes]

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        found = concatenated(b, _unpacking(form).value_sums(b, _eighths(b, args[0], INTS)))
        found = b.sitofp(found, vector_of(FLOAT, found))
        return shuffle(b, found, found, map(columns.index, range(GROUP)))

    return Vector(GROUP)(sums, form), emit


@intrinsic(prefer_literal=True)
def middle_code(_: object, form: Type) -> Definition:
    middle = reader_of(form).zero or 2 ** (reader_of(form).bits - 1)
    return types.float32(form), lambda *_: FLOAT(middle)


@intrinsic(prefer_literal=True)
def store_query(_: object, words: Type, whole: Type, form: Type) -> Definition:
    """Store whole numbers for `block_dots`, and return 1 if their low digits count."""
    columns = [reader_of(form).order[lane] for lane in _unpacking(form).key_lanes]

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        numbers = b.fptosi(shuffle(b, args[1], args[1], columns), vector_of(INT, args[1]))
        found, has_low = _unpacking(form).query(b, numbers)
        write(b, args[0], found)
        return b.uitofp(has_low, FLOAT)

    return types.float32(words, whole, form), emit


@intrinsic
def store_shorts(_: object, shorts: Type, vector: Type) -> Definition:
    """Round to whole numbers, store those as shorts, and return them."""

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        large = filled(args[1].type, 1.5 * 2**23)  # Beside this, a float's last bit counts ones.
        shifted = b.fadd(args[1], large)
        bits = b.bitcast(shifted, vector_of(INT, shifted))
        write(b, args[0], b.trunc(bits, vector_of(SHORT, bits)))
        return b.fsub(shifted, large)

    return vector(shorts, vector), emit

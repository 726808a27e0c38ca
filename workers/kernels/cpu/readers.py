"""A reader for each cache format, which says where a row's codes and scales lie and what they mean.

A reader emits LLVM IR for one group of 32 numbers. A kernel has its formats as constants, so it is
compiled with their readers alone. The formats in `workers.cache.formats` describe the layouts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workers.cache.formats.base import GROUP
from workers.cache.formats.llama_cpp import IQ4_NL_LEVELS
from workers.kernels.cpu.emitting import (
    FLOAT,
    FUSED,
    INT,
    SHORT,
    Values,
    filled,
    from_bfloat16,
    hidden,
    read,
    shuffle,
    vector_of,
)
from workers.kernels.cpu.simd import AVX2, Definition, Type, Vector

BYTE, HALF, LONG = ir.IntType(8), ir.HalfType(), ir.IntType(64)
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value


def _one_from_each(b: Builder, starts: Values, kind: ir.Type) -> Value:
    stored = SHORT if kind == HALF else kind
    found = ir.VectorType(stored, len(starts))(ir.Undefined)
    for lane, start in enumerate(starts):
        found = b.insert_element(found, read(b, start, stored), INT(lane))
        if (
            AVX2 and kind == HALF and len(starts) == 8
        ):  # LLVM would build a tree, of twice the size.
            found = hidden(b, found, "x")
    if kind != HALF:
        return found
    return b.fpext(b.bitcast(found, vector_of(HALF, found)), vector_of(FLOAT, found))


@dataclass(frozen=True)
class Reader:
    """A row holds its codes side by side, and then its scales, if it has any."""

    bits: int
    scale: ir.Type | None = None
    scale_step: int = 0
    """The bytes from one group's scale to the next. It is 0 if the whole row has one scale."""
    has_offset: bool = False
    """Whether a 16-bit offset follows each scale."""

    def places(self, b: Builder, width: Value, group: Value) -> tuple[Value, Value]:
        """Return where in a row a group's codes start, and where its scale does."""
        scales = b.lshr(b.add(b.mul(width, LONG(self.bits)), LONG(7)), LONG(3))
        step = b.mul(group, LONG(self.scale_step))
        return b.mul(group, LONG(GROUP * self.bits // 8)), b.add(scales, step)

    def scales(self, b: Builder, starts: Values, width: Value) -> tuple[Value, Value]:
        """Return the scale and the offset at each start. An offset of -0.0 costs no addition."""
        floats = ir.VectorType(FLOAT, len(starts))
        if self.has_offset:
            both = _one_from_each(b, starts, INT)
            halves = b.bitcast(both, ir.VectorType(HALF, count := 2 * len(starts)))
            scale, offset = (shuffle(b, halves, halves, range(n, count, 2)) for n in (0, 1))
            return b.fpext(scale, floats), b.fpext(offset, floats)
        scale = _one_from_each(b, starts, self.scale) if self.scale else filled(floats, 1.0)
        return scale, filled(floats, -0.0)

    def numbers(self, b: Builder, codes: Value, lanes: int) -> Value:
        """Return the numbers that the first codes stand for, before the scale and the offset."""
        raise NotImplementedError

    def number(self, b: Builder, row: Value, column: Value) -> Value:
        """Return one of `numbers`, as a vector of one lane."""
        return self.numbers(b, b.gep(row, [b.mul(column, LONG(self.bits // 8))]), 1)


class Float32(Reader):
    def numbers(self, b: Builder, codes: Value, lanes: int) -> Value:
        return read(b, codes, ir.VectorType(FLOAT, lanes))


class Float16(Reader):
    def numbers(self, b: Builder, codes: Value, lanes: int) -> Value:
        return b.fpext(read(b, codes, ir.VectorType(HALF, lanes)), ir.VectorType(FLOAT, lanes))


class BFloat16(Reader):
    def numbers(self, b: Builder, codes: Value, lanes: int) -> Value:
        return from_bfloat16(b, read(b, codes, ir.VectorType(SHORT, lanes)))


class Float8(Reader):
    """Inside a float16, the bits of an e4m3 number mean a 256th of it."""

    def numbers(self, b: Builder, codes: Value, lanes: int) -> Value:
        shorts = ir.VectorType(SHORT, lanes)
        bits = b.shl(b.sext(read(b, codes, ir.VectorType(BYTE, lanes)), shorts), filled(shorts, 7))
        bits = b.and_(bits, filled(shorts, ~0x4000))  # the sign's copy
        return b.fpext(b.bitcast(bits, vector_of(HALF, bits)), vector_of(FLOAT, bits))

    def scales(self, b: Builder, starts: Values, width: Value) -> tuple[Value, Value]:
        scale, offset = super().scales(b, starts, width)
        return b.fmul(scale, filled(scale.type, 256.0)), offset


@dataclass(frozen=True)
class Integers(Reader):
    """Evenly spaced codes, lowest bit first. `blocks.py` multiplies them as they are."""

    zero: float = 0
    """The code that stands for 0, once a signed byte has had 128 added."""
    is_signed: bool = False

    @property
    def has_nibbles(self) -> bool:
        """Whether the two halves of each byte are codes as they stand."""
        return self.bits == 4

    @property
    def order(self) -> Sequence[int]:
        """The column of each lane of `codes`. Shifts separate codes that share a byte in planes."""
        share = 8 // self.bits if self.bits in (2, 4) else 1
        return [lane % (GROUP // share) * share + lane * share // GROUP for lane in range(GROUP)]

    def codes(self, b: Builder, start: Value) -> Value:
        """Return a group's codes as unsigned bytes."""
        if self.bits in (2, 4):
            return _planes(b, start, self.bits)
        stored = read(b, start, ir.VectorType(BYTE, GROUP * self.bits // 8))
        if self.bits == 8:
            return b.xor(stored, filled(stored.type, -128 if self.is_signed else 0))
        firsts = range(0, GROUP * self.bits, self.bits)
        ends = (bit // 8 for first in firsts for bit in (first, first + self.bits - 1))
        words = b.bitcast(shuffle(b, stored, stored, ends), ir.VectorType(SHORT, GROUP))
        words = b.shl(words, words.type([16 - self.bits - first % 8 for first in firsts]))
        return b.trunc(b.lshr(words, filled(words.type, 16 - self.bits)), vector_of(BYTE, words))

    def numbers(self, b: Builder, codes: Value, lanes: int) -> Value:
        found = self.codes(b, codes)
        return self._levels(b, shuffle(b, found, found, map(self.order.index, range(lanes))))

    def number(self, b: Builder, row: Value, column: Value) -> Value:
        first = b.mul(column, LONG(self.bits))  # A scale follows, so both bytes are in the row.
        word = b.zext(read(b, b.gep(row, [b.lshr(first, LONG(3))]), SHORT), LONG)
        code = b.and_(b.lshr(word, b.and_(first, LONG(7))), LONG(2**self.bits - 1))
        code = b.xor(b.trunc(code, BYTE), BYTE(-128 if self.is_signed else 0))
        return self._levels(b, b.bitcast(code, ir.VectorType(BYTE, 1)))

    def _levels(self, b: Builder, codes: Value) -> Value:
        floats = vector_of(FLOAT, codes)
        return b.fsub(b.uitofp(codes, floats), filled(floats, float(self.zero)))


def _planes(b: Builder, start: Value, bits: int) -> Value:
    """Return the lowest code of each byte, then the next of each, and so on."""
    words = read(b, start, ir.VectorType(INT, bits))
    words = shuffle(b, words, words, (lane % bits for lane in range(8)))
    words = b.lshr(words, words.type([lane // bits * bits for lane in range(8)]))
    words = b.and_(words, filled(words.type, 0x01010101 * (2**bits - 1)))
    return b.bitcast(words, ir.VectorType(BYTE, GROUP))


class Blocks(Integers):
    """In llama.cpp's types, each group has its scale and its minimum before its codes."""

    order = range(GROUP)

    def places(self, b: Builder, width: Value, group: Value) -> tuple[Value, Value]:
        head = 4 if self.has_offset else 2
        block = b.mul(group, LONG(head + GROUP * self.bits // 8))
        return b.add(block, LONG(head)), block

    def codes(self, b: Builder, start: Value) -> Value:
        if self.bits != 5:
            return super().codes(b, start)
        low = _planes(b, b.gep(start, [LONG(4)]), 4)
        is_high = b.bitcast(read(b, start, INT), ir.VectorType(ir.IntType(1), GROUP))
        return b.or_(low, b.select(is_high, filled(low.type, 16), filled(low.type, 0)))


class NonLinear(Blocks):
    has_nibbles = False

    def codes(self, b: Builder, start: Value) -> Value:
        indices = found = super().codes(b, start)
        table = ir.VectorType(BYTE, 16)([level ^ -128 for level in IQ4_NL_LEVELS])
        for lane in map(INT, range(GROUP)):
            level = b.extract_element(table, b.extract_element(indices, lane))
            found = b.insert_element(found, level, lane)
        return found


class ZeroInScale(Integers):
    """vLLM keeps the code of 0 in the scale's last four bits, and lets its rows grow."""

    def scales(self, b: Builder, starts: Values, width: Value) -> tuple[Value, Value]:
        both = _one_from_each(b, starts, INT)
        floats, root = vector_of(FLOAT, both), b.module.declare_intrinsic("llvm.sqrt", [FLOAT])
        growth = b.call(root, [b.sitofp(b.and_(width, b.neg(width)), FLOAT)])
        shrink = b.bitcast(b.fdiv(FLOAT(1), growth), ir.VectorType(FLOAT, 1))
        scale = b.bitcast(b.and_(both, filled(both.type, -16)), floats)
        scale = b.fmul(scale, shuffle(b, shrink, shrink, [0] * len(starts)))
        return scale, b.fmul(b.fneg(b.sitofp(b.and_(both, filled(both.type, 15)), floats)), scale)


READERS: dict[str, Reader] = {
    "float32": Float32(32),
    "float16": Float16(16),
    "bfloat16": BFloat16(16),
    "float8": Float8(8, HALF),
    "fp8": Float8(8),
    "fp8_per_token_head": Float8(8, FLOAT),
    "int8": Integers(8, HALF, 2, zero=128, is_signed=True),
    "int4": Integers(4, HALF, 4, has_offset=True),
    "int3": Integers(3, HALF, 4, has_offset=True),
    "int2": Integers(2, HALF, 4, has_offset=True),
    "q8_0": Blocks(8, HALF, zero=128, is_signed=True),
    "q5_1": Blocks(5, HALF, has_offset=True),
    "q5_0": Blocks(5, HALF, zero=16),
    "q4_1": Blocks(4, HALF, has_offset=True),
    "q4_0": Blocks(4, HALF, zero=8),
    "iq4_nl": NonLinear(4, HALF, zero=128),
    "int8_per_token_head": Integers(8, FLOAT, zero=128, is_signed=True),
    "int4_per_token_head": ZeroInScale(4, FLOAT, has_offset=True),
}


def number_of(name: str | None) -> int:
    """Return the constant by which the kernels know a format."""
    return [*READERS].index("float16" if name == "f16" else name or "float32")


def holds_integers(form: int) -> bool:
    return isinstance([*READERS.values()][form], Integers)


def reader_of(form: Type) -> Any:
    """Return the reader for a kernel's constant, as an intrinsic receives it."""
    return [*READERS.values()][form.literal_value]


@intrinsic(prefer_literal=True)
def group_bytes(_: object, form: Type) -> Definition:
    """Return the bytes of a group's codes."""
    count = GROUP * reader_of(form).bits // 8
    return types.int64(form), lambda *_: LONG(count)


@intrinsic(prefer_literal=True)
def load_group(_: object, row: Type, form: Type, width: Type, column: Type) -> Definition:
    """Return the 32 numbers from a column on, apart from a factor, and that factor."""
    reader, result = reader_of(form), types.Tuple((Vector(GROUP), types.float32))

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        places = reader.places(b, args[2], b.udiv(args[3], LONG(GROUP)))
        codes, scale = (b.gep(args[0], [place]) for place in places)
        numbers, scales = reader.numbers(b, codes, GROUP), reader.scales(b, [scale], args[2])
        if reader.has_offset:
            return context.make_tuple(b, result, (_scaled(b, numbers, *scales), FLOAT(1)))
        return context.make_tuple(b, result, (numbers, b.extract_element(scales[0], INT(0))))

    return result(row, form, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def load_number(_: object, row: Type, form: Type, width: Type, column: Type) -> Definition:
    reader = reader_of(form)

    def emit(context: Any, b: Builder, _: object, args: Values) -> Value:
        place = reader.places(b, args[2], b.udiv(args[3], LONG(GROUP)))[1]
        scales = reader.scales(b, [b.gep(args[0], [place])], args[2])
        return b.extract_element(_scaled(b, reader.number(b, args[0], args[3]), *scales), INT(0))

    return types.float32(row, form, types.int64, types.int64), emit


def _scaled(b: Builder, numbers: Value, scale: Value, offset: Value) -> Value:
    scale, offset = (shuffle(b, x, x, [0] * numbers.type.count) for x in (scale, offset))
    return b.fadd(b.fmul(numbers, scale, flags=FUSED), offset, flags=FUSED)

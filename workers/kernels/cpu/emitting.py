"""Emits the LLVM IR that several intrinsics share."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from llvmlite import ir

Values: TypeAlias = Sequence[ir.Value]
FLOAT, INT, SHORT = ir.FloatType(), ir.IntType(32), ir.IntType(16)
FUSED = ("contract",)


def shuffle(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: Iterable[int]
) -> ir.Value:
    order = list(order)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(order)), order))


def concatenated(builder: ir.IRBuilder, parts: Values) -> ir.Value:
    """Join vectors of one type, whose number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    first, second = concatenated(builder, parts[:half]), concatenated(builder, parts[half:])
    return shuffle(builder, first, second, range(2 * first.type.count))


def vector_of(element: ir.Type, like: ir.Value) -> ir.Type:
    return ir.VectorType(element, like.type.count)


def filled(kind: ir.Type, value: float) -> ir.Value:
    return kind([value] * kind.count)


def read(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


def write(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def hidden(builder: ir.IRBuilder, value: ir.Value, register: str = "r") -> ir.Value:
    """Return a value unchanged, but hide from the compiler where it came from.

    In a loop, the compiler gives each address that follows from a pointer its own counter, and
    soon runs out of registers. From a hidden pointer, it reaches them by fixed distances.
    """
    kind = ir.FunctionType(value.type, [value.type])
    return builder.asm(kind, "", f"={register},0", [value], side_effect=False)


def from_bfloat16(builder: ir.IRBuilder, shorts: ir.Value) -> ir.Value:
    count = shorts.type.count
    order = (lane for n in range(count) for lane in (count, n))
    high = shuffle(builder, shorts, filled(shorts.type, 0), order)
    return builder.bitcast(high, vector_of(FLOAT, shorts))


def zipped(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, bits: int) -> list[ir.Value]:
    """Interleave pieces of `bits` bits within each 128 bits: the low halves, and the high ones."""
    each, kind = 128 // bits, ir.VectorType(ir.IntType(bits), 256 // bits)
    low = [
        part + n + side for part in (0, each) for n in range(each // 2) for side in (0, 2 * each)
    ]
    pair = builder.bitcast(first, kind), builder.bitcast(second, kind)
    return [shuffle(builder, *pair, (lane + half for lane in low)) for half in (0, each // 2)]


def transposed_halves(builder: ir.IRBuilder, rows: Values) -> list[ir.Value]:
    """Transpose four vectors of 32-bit words within each 128 bits."""
    pairs = (zipped(builder, rows[n], rows[n + 1], 32) for n in (0, 2))
    return [x for p, q in zip(*pairs, strict=True) for x in zipped(builder, p, q, 64)]


def transposed(builder: ir.IRBuilder, rows: Values) -> list[ir.Value]:
    """Transpose eight vectors of eight 32-bit words."""
    fours = (transposed_halves(builder, rows[n : n + 4]) for n in (0, 4))
    both = list(zip(*fours, strict=True))
    return [shuffle(builder, p, q, half) for half in ((0, 1, 4, 5), (2, 3, 6, 7)) for p, q in both]

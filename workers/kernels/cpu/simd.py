"""Explicit vectors and pointers for Numba.

A loop that the compiler vectorises by itself cannot be told to keep a block of sums in
registers. These are LLVM's portable vectors: 32 lanes become four AVX2 or eight NEON registers.

Each function takes Numba's types and returns a signature with the code that emits its IR.
"""

import math
import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

Pointer: TypeAlias = Any
FLOAT, INT = ir.FloatType(), ir.IntType(32)
FUSED = ("contract",)


class Vector(types.Type):
    def __init__(self, lanes):
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector):
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.lanes))


def _shuffle(builder, first, second, order):
    order = list(order)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(order)), order))


def _load(builder, pointer, lanes):
    kind = ir.VectorType(FLOAT, lanes)
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4, typ=kind)


def _larger(builder, first, second):
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _halve(builder, value, combine):
    """Combine the lanes, half with half, down to one."""
    while (lanes := value.type.count) > 1:
        low = _shuffle(builder, value, value, range(lanes // 2))
        value = combine(low, _shuffle(builder, value, value, range(lanes // 2, lanes)))
    return builder.extract_element(value, INT(0))


@intrinsic
def address(_, array):
    """A pointer to an array's first element. Adding to it counts in elements."""

    def emit(context, builder, signature, args):
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def _advance(_, pointer, count):
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(
        args[0], args[1:]
    )


@overload(operator.add)
def _pointer_plus(pointer, count):
    if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer):
        return lambda pointer, count: _advance(pointer, count)
    return None


@intrinsic
def prefetch(_, pointer):
    """Start to load a cache line. Any address is harmless."""

    def emit(context, builder, signature, args):
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep_close, data = INT(0), INT(3), INT(1)
        line = builder.bitcast(args[0], cgutils.voidptr_t)
        builder.call(function, [line, read, keep_close, data])

    return types.void(pointer), emit


@intrinsic(prefer_literal=True)
def load(_, pointer, lanes):
    def emit(context, builder, signature, args):
        return _load(builder, args[0], lanes.literal_value)

    return Vector(lanes.literal_value)(pointer, lanes), emit


@intrinsic
def load_rows(_, pointer, stride):
    """Eight columns of each of four rows; with a stride of 0, the same eight four times."""

    def emit(context, builder, signature, args):
        steps = (builder.mul(args[1], args[1].type(row)) for row in range(4))
        a, b, c, d = (_load(builder, builder.gep(args[0], [step]), 8) for step in steps)
        halves = _shuffle(builder, a, b, range(16)), _shuffle(builder, c, d, range(16))
        return _shuffle(builder, *halves, range(32))

    return Vector(32)(pointer, types.int64), emit


@intrinsic
def store(_, pointer, vector):
    def emit(context, builder, signature, args):
        builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=4)

    return types.void(pointer, vector), emit


@intrinsic(prefer_literal=True)
def splat(_, value, lanes):
    def emit(context, builder, signature, args):
        one = builder.insert_element(ir.VectorType(FLOAT, 1)(ir.Undefined), args[0], INT(0))
        return _shuffle(builder, one, one, [0] * lanes.literal_value)

    return Vector(lanes.literal_value)(types.float32, lanes), emit


def _define(python_operator, instruction):
    @intrinsic
    def apply(_, left, right):
        def emit(context, builder, signature, args):
            return getattr(builder, instruction)(*args, flags=FUSED)

        return left(left, right), emit

    @overload(python_operator)
    def _(left, right):
        if isinstance(left, Vector) and left == right:
            return lambda left, right: apply(left, right)
        return None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic
def row_sums(_, vector):
    """The four sums of what `load_rows` laid out."""

    def emit(context, builder, signature, args):
        def add_lanes(value, low, high):
            return builder.fadd(*(_shuffle(builder, value, value, side) for side in (low, high)))

        # In this order, most shuffles stay within the 128-bit halves of a register.
        low = [pair + half + n for pair in (0, 16) for half in (0, 4) for n in (0, 8, 1, 9)]
        value = add_lanes(args[0], low, [lane + 2 for lane in low])
        low = [half + n for half in (0, 4) for n in (0, 1, 8, 9)]
        value = add_lanes(value, low, [lane + 2 for lane in low])
        return add_lanes(value, range(4), range(4, 8))

    return Vector(4)(vector), emit


@intrinsic
def total(_, vector):
    return types.float32(vector), lambda _, builder, __, args: _halve(builder, *args, builder.fadd)


@intrinsic
def larger(_, left, right):
    return left(left, right), lambda _, builder, __, args: _larger(builder, *args)


@intrinsic
def largest(_, vector):
    def emit(context, builder, signature, args):
        return _halve(builder, args[0], lambda a, b: _larger(builder, a, b))

    return types.float32(vector), emit


@intrinsic
def exp(_, vector):
    """e^x to about one part in a million. x is held within ±60, which keeps subnormal numbers away."""

    def emit(context, builder, signature, args):
        floats, ints = args[0].type, ir.VectorType(INT, vector.lanes)

        def constant(value, kind=floats):
            return ir.Constant(kind, [value] * vector.lanes)

        def multiply_add(a, b, c):
            return builder.fadd(builder.fmul(a, b, flags=FUSED), c, flags=FUSED)

        x = _larger(builder, constant(-60.0), args[0])
        x = builder.select(builder.fcmp_ordered("<", constant(60.0), x), constant(60.0), x)
        # e^x = 2^n·e^r, n being x / ln 2 rounded. The offset makes truncation round down.
        offset = builder.fptosi(multiply_add(x, constant(1 / math.log(2)), constant(128.5)), ints)
        n = builder.sub(offset, constant(128, ints))
        r = multiply_add(builder.sitofp(n, floats), constant(-math.log(2)), x)
        series = constant(1 / math.factorial(6))
        for order in range(5, -1, -1):
            series = multiply_add(series, r, constant(1 / math.factorial(order)))
        exponent = builder.shl(n, constant(23, ints))
        return builder.bitcast(builder.add(builder.bitcast(series, ints), exponent), floats)

    return vector(vector), emit

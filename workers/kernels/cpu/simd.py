"""Explicit SIMD vectors and pointers for Numba.

When the compiler vectorises a loop by itself, we cannot make it keep a block of sums in registers.
These are LLVM's portable vectors: 32 lanes become four AVX2 registers or eight NEON registers.

Each intrinsic takes Numba types, and returns a signature and a function that emits its LLVM IR.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from workers.kernels.cpu.emitting import (
    FLOAT,
    FUSED,
    INT,
    Values,
    concatenated,
    filled,
    from_bfloat16,
    hidden,
    read,
    shuffle,
    transposed,
    vector_of,
    write,
)

Pointer: TypeAlias = Any
Type: TypeAlias = Any
Definition: TypeAlias = tuple[Any, Callable[..., ir.Value]]
BYTE_POINTER = ir.IntType(8).as_pointer()
AVX2 = bool(binding.get_host_cpu_features().get("avx2"))
AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))
"""Whether the registers hold four times as many numbers as AVX2's, and need more sums at once."""
PREFETCHES_FAR = AVX512 and binding.get_host_cpu_name() != "znver4"
"""Zen 5 gains by a long reach. On Zen 3 and Zen 4, it hinders the processor's own prefetcher."""


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int, element: ir.Type = FLOAT) -> None:
        self.lanes, self.element = lanes, element
        super().__init__(name=f"{element}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: object, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(vector.element, vector.lanes))


def _load(builder: ir.IRBuilder, kind: Type, pointer: ir.Value, lanes: int) -> ir.Value:
    """Numba has no 16-bit floats, so int16 stands for bfloat16, and uint16 for float16."""
    if kind.dtype == types.uint16:
        halves = read(builder, pointer, ir.VectorType(ir.HalfType(), lanes))
        return builder.fpext(halves, vector_of(FLOAT, halves))
    found = read(builder, pointer, ir.VectorType(pointer.type.pointee, lanes))
    return from_bfloat16(builder, found) if kind.dtype == types.int16 else found


def _larger(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _halve(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    """Reduce a vector to one number by repeatedly combining its two halves."""
    while (lanes := value.type.count) > 1:
        low = shuffle(builder, value, value, range(lanes // 2))
        value = combine(low, shuffle(builder, value, value, range(lanes // 2, lanes)))
    return builder.extract_element(value, INT(0))


@intrinsic
def address(_: object, array: Type) -> Definition:
    """Return a pointer to an array's first element. Adding n to it moves it by n elements."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def keep_alive(_: object, arrays: Type) -> Definition:
    """Numba frees an array after its last use, and using its address does not count as one."""
    return types.void(arrays), lambda *_: None


@intrinsic
def floats_at(_: object, number: Type) -> Definition:
    """Return the pointer for what `Tensor.data_ptr` gave."""
    return types.CPointer(types.float32)(
        types.int64
    ), lambda _, builder, __, args: builder.inttoptr(args[0], FLOAT.as_pointer())


@intrinsic
def _advance(_: object, pointer: Type, count: Type) -> Definition:
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(
        args[0], args[1:]
    )


# With `strict`, Numba would require the same type annotations on the lambda.
@overload(operator.add, strict=False)
def _pointer_plus(pointer: Type, count: Type) -> Callable[..., Any] | None:
    if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer):
        return lambda pointer, count: _advance(pointer, count)
    return None


@intrinsic
def opaque(_: object, pointer: Type) -> Definition:
    """Return a pointer `hidden`."""
    return pointer(pointer), lambda _, builder, __, args: hidden(builder, args[0])


@intrinsic
def prefetch(_: object, pointer: Type) -> Definition:
    """Start loading a cache line. An invalid address does no harm."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        kind = ir.FunctionType(ir.VoidType(), [BYTE_POINTER, INT, INT, INT])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        read, keep_close, data = INT(0), INT(3), INT(1)
        line = builder.bitcast(args[0], BYTE_POINTER)
        builder.call(function, [line, read, keep_close, data])

    return types.void(pointer), emit


@intrinsic(prefer_literal=True)
def load(_: object, pointer: Type, lanes: Type) -> Definition:
    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        return _load(builder, pointer, args[0], lanes.literal_value)

    return Vector(lanes.literal_value)(pointer, lanes), emit


@intrinsic(prefer_literal=True)
def load_rows(_: object, pointer: Type, stride: Type, columns: Type) -> Definition:
    """Load 2 to 16 columns of each of four rows, and repeat them to fill 16 lanes for each row.

    A stride of 0 repeats one row four times.
    """

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        count = columns.literal_value
        steps = (builder.mul(args[1], args[1].type(row)) for row in range(4))
        rows = (_load(builder, pointer, builder.gep(args[0], [step]), count) for step in steps)
        order = [lane % count for lane in range(16)]
        return concatenated(builder, [shuffle(builder, row, row, order) for row in rows])

    return Vector(64)(pointer, types.int64, columns), emit


@intrinsic
def store(_: object, pointer: Type, vector: Type) -> Definition:
    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        write(builder, *args)

    return types.void(pointer, vector), emit


@intrinsic
def store_quarters(_: object, pointer: Type, gap: Type, vector: Type) -> Definition:
    """Store every fourth lane side by side, from lane n at `pointer` + n·`gap`."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        for n in range(4):
            place = builder.gep(args[0], [builder.mul(args[1], args[1].type(n))])
            write(builder, place, shuffle(builder, args[2], args[2], range(n, vector.lanes, 4)))

    return types.void(pointer, types.int64, vector), emit


@intrinsic
def transpose(_: object, source: Type, stride: Type, target: Type, pitch: Type) -> Definition:
    """Copy eight rows of eight numbers, as columns."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        def row(pointer: ir.Value, step: ir.Value, n: int) -> ir.Value:
            return builder.gep(pointer, [builder.mul(step, step.type(n))])

        rows = [read(builder, row(args[0], args[1], n), ir.VectorType(FLOAT, 8)) for n in range(8)]
        for n, column in enumerate(transposed(builder, rows)):
            write(builder, row(args[2], args[3], n), column)

    return types.void(source, types.int64, target, types.int64), emit


@intrinsic(prefer_literal=True)
def splat(_: object, value: Type, lanes: Type) -> Definition:
    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        one = builder.insert_element(ir.VectorType(FLOAT, 1)(ir.Undefined), args[0], INT(0))
        return shuffle(builder, one, one, [0] * lanes.literal_value)

    return Vector(lanes.literal_value)(types.float32, lanes), emit


def _define(python_operator: object, instruction: str) -> None:
    @intrinsic
    def apply(_: object, left: Type, right: Type) -> Definition:
        def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
            return getattr(builder, instruction)(*args, flags=FUSED)

        return left(left, right), emit

    def call(left: Any, right: Any) -> Any:
        return apply(left, right)

    call.__qualname__ = instruction  # Different code needs different names: see `jit._named`.

    @overload(python_operator, strict=False)
    def _(left: Type, right: Type) -> Callable[..., Any] | None:
        return call if isinstance(left, Vector) and left == right else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic(prefer_literal=True)
def store_sums(_: object, pointer: Type, pitch: Type, vector: Type, columns: Type) -> Definition:
    """Add up each run of `columns` lanes in a vector of four rows.

    The four rows' sums of run n are stored side by side, at `pointer` + n·`pitch`.
    """

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        count, lanes = columns.literal_value, vector.lanes // 4

        def add(first: ir.Value, second: ir.Value, low: list[int], distance: int) -> ir.Value:
            high = [lane + distance for lane in low]
            return builder.fadd(*(shuffle(builder, first, second, side) for side in (low, high)))

        # In this order, the shuffles stay within the 128-bit parts of a register, and are cheap.
        evens = [part + n for part in range(0, lanes, 4) for n in (0, 2, lanes, lanes + 2)]
        a, b, c, d = (
            shuffle(builder, args[2], args[2], range(n * lanes, (n + 1) * lanes)) for n in range(4)
        )
        pairs = add(a, b, evens, 1), add(c, d, evens, 1)
        if count == 2:
            order = (
                [lane + odd for lane in evens[n : n + 4]]
                for n in range(0, lanes, 4)
                for odd in (0, 1)
            )
            runs = [shuffle(builder, *pairs, each) for each in order]
        else:
            value = add(*pairs, evens, 1)
            while value.type.count > 4 * lanes // count:
                value = add(value, value, [n for n in range(value.type.count) if not n & 4], 4)
            runs = [
                shuffle(builder, value, value, range(4 * n, 4 * n + 4))
                for n in range(lanes // count)
            ]
        for n, run in enumerate(runs):
            write(builder, builder.gep(args[0], [builder.mul(args[1], args[1].type(n))]), run)

    return types.void(pointer, types.int64, vector, columns), emit


@intrinsic
def plus_multiples(_: object, sums: Type, factors: Type, pitch: Type, vector: Type) -> Definition:
    """Add `vector` times factors[n·pitch] to vector n of a tuple.

    It takes a register's worth of `vector` at a time, which leaves the most registers for sums.
    """
    each = min(vector.lanes, 16 if AVX512 else 8)

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        places = (builder.mul(args[2], args[2].type(n)) for n in range(len(sums)))
        ones = [read(builder, builder.gep(args[1], [e]), ir.VectorType(FLOAT, 1)) for e in places]
        spread = [shuffle(builder, one, one, [0] * each) for one in ones]
        found: list[list[ir.Value]] = [[] for _ in spread]
        for first, (n, factor) in product(range(0, vector.lanes, each), enumerate(spread)):
            both = builder.extract_value(args[0], n), args[3]
            own, part = (shuffle(builder, x, x, range(first, first + each)) for x in both)
            found[n].append(builder.fadd(own, builder.fmul(factor, part, flags=FUSED), flags=FUSED))
        return context.make_tuple(builder, sums, [concatenated(builder, row) for row in found])

    return sums(sums, factors, types.int64, vector), emit


@intrinsic
def folded_product(_: object, left: Type, right: Type) -> Definition:
    """Multiply two vectors of 32 lanes, and add up the four quarters of the result."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        quarters = (
            [shuffle(builder, x, x, range(n, n + 8)) for x in args] for n in range(0, 32, 8)
        )
        products = (builder.fmul(*pair, flags=FUSED) for pair in quarters)
        return reduce(partial(builder.fadd, flags=FUSED), products)

    return Vector(8)(left, right), emit


@intrinsic
def joined(_: object, a: Type, b: Type, c: Type, d: Type) -> Definition:
    """Join four vectors of 8 lanes, for `store_sums`."""
    return Vector(32)(a, b, c, d), lambda _, builder, __, args: concatenated(builder, args)


@intrinsic
def at_least(_: object, left: Type, right: Type) -> Definition:
    """Return 1 in the lanes where `left` ≥ `right`, and 0 in the others."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        return builder.uitofp(builder.fcmp_ordered(">=", *args), args[0].type)

    return left(left, right), emit


@intrinsic
def total(_: object, vector: Type) -> Definition:
    return types.float32(vector), lambda _, builder, __, args: _halve(
        builder, args[0], builder.fadd
    )


@intrinsic
def larger(_: object, left: Type, right: Type) -> Definition:
    return left(left, right), lambda _, builder, __, args: _larger(builder, *args)


@intrinsic
def largest(_: object, vector: Type) -> Definition:
    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        return _halve(builder, args[0], lambda a, b: _larger(builder, a, b))

    return types.float32(vector), emit


def _exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    floats, ints = x.type, vector_of(INT, x)

    def multiply_add(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return builder.fadd(builder.fmul(a, b, flags=FUSED), c, flags=FUSED)

    x, most = _larger(builder, filled(floats, -60.0), x), filled(floats, 60.0)
    x = builder.select(builder.fcmp_ordered("<", most, x), most, x)
    # e^x = 2^n·e^r, where n is x / ln 2 rounded. Beside `large`, a float's last bits are n.
    large = filled(floats, 1.5 * 2**23)
    shifted = multiply_add(x, filled(floats, 1 / math.log(2)), large)
    r = multiply_add(builder.fsub(shifted, large), filled(floats, -math.log(2)), x)
    series = filled(floats, 1 / math.factorial(6))
    for order in range(5, -1, -1):
        series = multiply_add(series, r, filled(floats, 1 / math.factorial(order)))
    exponent = builder.shl(builder.bitcast(shifted, ints), filled(ints, 23))
    return builder.bitcast(builder.add(builder.bitcast(series, ints), exponent), floats)


@intrinsic
def exp(_: object, vector: Type) -> Definition:
    """Return e^x to about one part in a million. x is clamped to ±60 to avoid subnormals."""
    return vector(vector), lambda _, builder, __, args: _exp(builder, args[0])


@intrinsic
def sigmoid(_: object, vector: Type) -> Definition:
    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        one = filled(args[0].type, 1.0)
        return builder.fdiv(one, builder.fadd(one, _exp(builder, builder.fneg(args[0]))))

    return vector(vector), emit


@intrinsic
def turned(_: object, pairs: Type, cos_sin: Type) -> Definition:
    """Rotate each pair of lanes by the angle whose cosine and sine lie in the same two lanes."""

    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        (x, angles), lanes = args, range(pairs.lanes)
        cos, sin = (
            shuffle(builder, angles, angles, (n & ~1 | odd for n in lanes)) for odd in (0, 1)
        )
        signs = ir.Constant(x.type, [1.0 if n % 2 else -1.0 for n in lanes])
        partners = builder.fmul(shuffle(builder, x, x, (n ^ 1 for n in lanes)), signs)
        return builder.fadd(
            builder.fmul(x, cos, flags=FUSED), builder.fmul(partners, sin, flags=FUSED), flags=FUSED
        )

    return pairs(pairs, cos_sin), emit


@intrinsic
def swapped(_: object, pairs: Type) -> Definition:
    """Exchange the two lanes of each pair."""
    order = [n ^ 1 for n in range(pairs.lanes)]
    return pairs(pairs), lambda _, builder, __, args: shuffle(builder, args[0], args[0], order)

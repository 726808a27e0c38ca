"""Packs single rows of a cache, as `workers.cache.formats` do.

A row comes in its format's basis, and its bytes start as zeros.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workers.cache.formats import FORMATS
from workers.cache.formats.base import FLOAT16_MAX, FLOAT16_TINY, GROUP
from workers.cache.formats.float8 import FLOAT8_MAX
from workers.cache.formats.int4 import SmallInts
from workers.cache.formats.llama_cpp import IQ4_NL_LEVELS, Blocks
from workers.cache.formats.vllm import LEAST_SCALE
from workers.kernels.cpu.emitting import FLOAT, Values, write
from workers.kernels.cpu.jit import Array, Bytes, Indices, kernel, routine
from workers.kernels.cpu.simd import Definition, Pointer, Type, address

Writer = Callable[[Array, Pointer], None]
F = np.float32
LEVELS = np.array(IQ4_NL_LEVELS, np.float32)


@intrinsic
def _store_half(_: object, pointer: Type, value: Type) -> Definition:
    def emit(context: Any, builder: ir.IRBuilder, _: object, args: Values) -> ir.Value:
        write(builder, args[0], half := builder.fptrunc(args[1], ir.HalfType()))
        return builder.fpext(half, FLOAT)

    return types.float32(pointer, types.float32), emit


@routine
def stored_half(place: Pointer, value: Any, least: float) -> np.float32:
    """Store a scale or an offset, and return it as it was rounded."""
    rounded: np.float32 = _store_half(place, F(min(max(value, least), FLOAT16_MAX)))
    return rounded


@routine
def put(row: Pointer, first: int, code: int) -> None:
    """Store an unsigned code from bit number `first` on."""
    byte, bits = first >> 3, code << (first & 7)
    while bits:
        row[byte] |= bits & 255
        byte, bits = byte + 1, bits >> 8


@routine
def _bits_of(value: Any) -> int:
    return int(F(value).view(np.uint32))


@routine
def _extreme(x: Array) -> np.float32:
    """Return the first number of the largest size."""
    found = F(0)
    for value in x:
        found = value if abs(value) > abs(found) else found
    return found


@routine
def _inverse(scale: np.float32) -> np.float32:
    return F(0) if math.isinf(F(1) / scale) else F(1) / scale


@routine
def _code(value: float, low: int, high: int) -> int:
    return int(min(max(np.rint(value), low), high))


@routine
def _e4m3(value: Any) -> int:
    size = min(abs(value), FLOAT8_MAX)
    exponent = math.frexp(max(size, 2.0**-6))[1] - 1
    steps = int(np.rint(math.ldexp(size, 3 - exponent)))  # 16 carries into the exponent
    return (exponent + 6) * 8 + steps + (128 if value < 0 else 0)


@routine
def _float16(x: Array, row: Pointer) -> None:
    for i in range(len(x)):
        stored_half(row + 2 * i, x[i], -FLOAT16_MAX)


@routine
def _bfloat16(x: Array, row: Pointer) -> None:
    for i in range(len(x)):
        bits = _bits_of(x[i])
        rounded = bits + 0x7FFF + (bits >> 16 & 1)  # to the nearest, and a tie to the even
        row[2 * i], row[2 * i + 1] = rounded >> 16 & 255, rounded >> 24 & 255


@routine
def _float8(x: Array, row: Pointer) -> None:
    scale = stored_half(row + len(x), abs(_extreme(x)) / F(FLOAT8_MAX), FLOAT16_TINY)
    for i in range(len(x)):
        row[i] = _e4m3(x[i] / scale)


@routine
def _int8(x: Array, row: Pointer) -> None:
    for start in range(0, len(x), GROUP):
        size = abs(_extreme(x[start : start + GROUP]))
        scale = stored_half(row + (len(x) + start // GROUP * 2), size / F(127), FLOAT16_TINY)
        for i in range(start, min(start + GROUP, len(x))):
            row[i] = _code(x[i] / scale, -127, 127) & 255


def _small_ints(bits: int, covered: float) -> Writer:
    top = 2**bits - 1

    @routine
    def pack(x: Array, row: Pointer) -> None:
        width = len(x)
        size, last = min(GROUP, width), width - 1  # a short last group is filled with its last
        for start in range(0, width, GROUP):
            low, high = x[start : start + size].min(), x[start : start + size].max()
            step = max(covered * (high - low) / top, FLOAT16_TINY)
            codes = numbers = squares = products = 0.0
            for i in range(start, start + size):
                value = x[min(i, last)]
                code = _code((value - (high + low) / 2) / step + top / 2, 0, top)
                codes, numbers = codes + code, numbers + value
                squares, products = squares + code * code, products + code * value
            spread = max(squares - codes * codes / size, 1e-6)
            place = row + ((width * bits + 7) // 8 + start // GROUP * 4)
            scale = stored_half(place, (products - codes * numbers / size) / spread, FLOAT16_TINY)
            offset = stored_half(place + 2, (numbers - scale * codes) / size, -FLOAT16_MAX)
            for i in range(start, min(start + size, width)):
                put(row, i * bits, _code((x[i] - offset) / scale, 0, top))

    return pack


@routine
def _put_in_block(codes: Pointer, bits: int, i: int, code: int) -> None:
    """A byte holds the codes i and i + 16, after a mask of the fifth bits."""
    put(codes, i, code >> 4)
    put(codes, (bits - 4) * GROUP + i % 16 * 8 + i // 16 * 4, code & 15)


def _blocks(bits: int, has_minimum: bool, is_linear: bool) -> Writer:
    head, top = 4 if has_minimum else 2, 2**bits - 1

    @routine
    def pack(x: Array, row: Pointer) -> None:
        for start in range(0, len(x), GROUP):
            block, codes = x[start : start + GROUP], row + head
            if has_minimum:
                low = block.min()
                scale = (block.max() - low) / F(top)
                stored_half(row + 2, low, -FLOAT16_MAX)
                for i in range(GROUP):
                    _put_in_block(codes, bits, i, int((block[i] - low) * _inverse(scale) + F(0.5)))
            elif bits == 8:
                scale = abs(_extreme(block)) / F(127)
                for i in range(GROUP):
                    scaled = np.float64(block[i] * _inverse(scale))
                    codes[i] = int(scaled + math.copysign(0.5, scaled)) & 255
            elif is_linear:
                scale = _extreme(block) / F(-(top + 1) / 2)
                for i in range(GROUP):
                    code = int(block[i] * _inverse(scale) + F(top / 2 + 1))
                    _put_in_block(codes, bits, i, min(code, top))
            else:
                inverse, match, norm = _inverse(_extreme(block) / LEVELS[0]), F(0), F(0)
                for i, value in enumerate(block):
                    code = 0
                    for n in range(top):
                        code += value * inverse >= (LEVELS[n] + LEVELS[n + 1]) / 2
                    weighted = value * value * LEVELS[code]
                    match, norm = match + weighted * value, norm + weighted * LEVELS[code]
                    _put_in_block(codes, bits, i, code)
                scale = match * _inverse(norm)
            stored_half(row, scale, -FLOAT16_MAX)
            row = codes + GROUP * bits // 8

    return pack


@routine
def _fp8(x: Array, row: Pointer) -> None:
    for i in range(len(x)):
        row[i] = _e4m3(x[i])


def _per_token_head(largest: float) -> Writer:
    @routine
    def pack(x: Array, row: Pointer) -> None:
        scale = max(abs(_extreme(x)) / F(largest), F(LEAST_SCALE))
        put(row, 8 * len(x), _bits_of(scale))
        for i in range(len(x)):
            scaled = x[i] * (F(1) / scale)
            whole = int(scaled + F(0.5) * np.sign(scaled)) & 255
            row[i] = _e4m3(scaled) if largest == FLOAT8_MAX else whole

    return pack


@routine
def _int4_per_token_head(x: Array, row: Pointer) -> None:
    grown = x * F((len(x) & -len(x)) ** 0.5)
    low = min(grown.min(), F(0))
    scale = max((max(grown.max(), F(0)) - low) / F(15), F(LEAST_SCALE))
    zero = min(int(F(0.5) - low / scale), 15)
    put(row, 4 * len(x), _bits_of(scale) & -16 | zero)
    for i, value in enumerate(grown):
        put(row, 4 * i, int(min(max(value * (F(1) / scale) + F(zero) + F(0.5), 0), 15)))


WRITERS: dict[str, Writer] = {
    **{"float16": _float16, "f16": _float16, "bfloat16": _bfloat16},
    **{"float8": _float8, "int8": _int8, "fp8": _fp8},
    **{n: _small_ints(f.bits, f.covered) for n, f in FORMATS.items() if isinstance(f, SmallInts)},
    **{
        name: _blocks(form.bits, form.has_minimum, name != "iq4_nl")
        for name, form in FORMATS.items()
        if isinstance(form, Blocks)
    },
    "int8_per_token_head": _per_token_head(127.0),
    "fp8_per_token_head": _per_token_head(FLOAT8_MAX),
    "int4_per_token_head": _int4_per_token_head,
}


@cache
def appender(name: str) -> Callable[..., None]:
    pack = WRITERS[name]

    @kernel("f4[:, :, :], i8[::1], u1[:, :, :, ::1]")
    def append(rows: Array, position: Indices, slot: Bytes) -> None:
        place = position[0] % slot.shape[2]
        for b in range(rows.shape[0]):
            for h in range(rows.shape[1]):
                slot[b, h, place] = 0
                pack(rows[b, h], address(slot[b, h, place]))

    return append

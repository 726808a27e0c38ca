"""Reads and writes the rows of a cache in the formats of `workers.cache.formats`.

An `int4` row comes and goes in its rotated form. Rows of 16 bits or more are ordinary tensors.
"""

import triton
import triton.language as tl

from workers.cache.formats import base, float8, int4

NUMBERS = {"int8": 1, "int4": 2, "float8": 3}
INT8, INT4, FLOAT8 = map(tl.constexpr, NUMBERS.values())
GROUP, INT4_RANGE = tl.constexpr(base.GROUP), tl.constexpr(int4.INT4_RANGE)
FLOAT8_MAX, FLOAT16_MAX = tl.constexpr(float8.FLOAT8_MAX), tl.constexpr(base.FLOAT16_MAX)
FLOAT16_TINY = tl.constexpr(base.FLOAT16_TINY)


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _load_half(place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """It loads single bytes, since a scale may lie at an odd address."""
    low, high = tl.load(place, mask, other=0), tl.load(place + 1, mask, other=0)
    return _as_half(low.to(tl.int32) | high.to(tl.int32) << 8)


@triton.jit
def load_numbers(
    rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """Return some columns of the rows that start at the pointers `rows`, with 0 outside `mask`."""
    if FORM == INT8:
        codes = tl.load(rows + columns, mask, other=0).to(tl.int8, bitcast=True).to(tl.float32)
        numbers = codes * _load_half(rows + WIDTH + columns // GROUP * 2, mask)
    elif FORM == INT4:
        codes = tl.load(rows + columns // 2, mask, other=0).to(tl.int32) >> columns % 2 * 4 & 15
        own = rows + (WIDTH + 1) // 2 + columns // GROUP * 4
        numbers = codes.to(tl.float32) * _load_half(own, mask) + _load_half(own + 2, mask)
    elif FORM == FLOAT8:  # Inside a float16, the bits of an e4m3 number mean a 256th of it.
        codes = tl.load(rows + columns, mask, other=0).to(tl.int32)
        scale = 256 * _load_half(rows + WIDTH + 0 * columns, mask)
        numbers = _as_half((codes & 128) << 8 | (codes & 127) << 7) * scale
    else:
        numbers = tl.load(rows + columns, mask, other=0.0)
    return numbers


@triton.jit
def unpack(
    packed: tl.tensor, out: tl.tensor, count: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr,
    FORM: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    mask = (rows < count) & (columns < WIDTH)
    numbers = load_numbers(packed + rows * stride, columns, mask, WIDTH, FORM)
    tl.store(out + rows * WIDTH + columns, numbers, mask)


@triton.jit
def _store_half(place: tl.tensor, value: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """Store a scale or an offset, and return it as it was rounded."""
    half = tl.minimum(tl.maximum(value, LEAST), FLOAT16_MAX).to(tl.float16)
    bits = half.to(tl.uint16, bitcast=True).to(tl.int32)
    tl.store(place, (bits & 255).to(tl.uint8))
    tl.store(place + 1, (bits >> 8).to(tl.uint8))
    return half.to(tl.float32)


@triton.jit
def _code(value: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """Round to the nearest, and a tie to the even. A float32 near 1.5·2^23 has no fraction."""
    return (tl.minimum(tl.maximum(value, LOW), HIGH) + 12582912.0 - 12582912.0).to(tl.int32)


@triton.jit
def _pack_int4(
    x: tl.tensor, row: tl.tensor, group: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> None:
    used = tl.arange(0, GROUP) < SIZE
    low, high = tl.min(x, 0), tl.max(x, 0)
    step = tl.maximum(INT4_RANGE * (high - low) / 15, FLOAT16_TINY)
    first = tl.where(used, _code((x - (high + low) / 2) / step + 7.5, 0.0, 15.0), 0).to(tl.float32)
    mean_code = tl.sum(first, 0) / SIZE
    centred = tl.where(used, first - mean_code, 0.0)
    slope = tl.sum(centred * x, 0) / tl.maximum(tl.sum(centred * centred, 0), 1e-6)
    own = row + (WIDTH + 1) // 2 + group * 4
    scale = _store_half(own, slope, FLOAT16_TINY)
    mean = tl.sum(tl.where(used, x, 0.0), 0) / SIZE
    offset = _store_half(own + 2, mean - scale * mean_code, -FLOAT16_MAX)
    even, odd = tl.split(tl.reshape(_code((x - offset) / scale, 0.0, 15.0), (GROUP // 2, 2)))
    places = group * (GROUP // 2) + tl.arange(0, GROUP // 2)
    tl.store(row + places, (even | odd << 4).to(tl.uint8), 2 * places < WIDTH)


@triton.jit
def append_packed(
    rows: tl.tensor, position: tl.tensor, slot: tl.tensor, capacity: tl.tensor,
    rows_batch: tl.tensor, rows_head: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr,
    FORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program packs BLOCK numbers that share a scale. The last number fills a short group."""
    b, h, group = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    columns = group * BLOCK + tl.arange(0, BLOCK)
    source = rows + b * rows_batch + h * rows_head
    x = tl.load(source + tl.minimum(columns, WIDTH - 1)).to(tl.float32)
    row = slot + ((b * tl.num_programs(1) + h) * capacity + tl.load(position) % capacity) * stride
    if FORM == INT4:
        _pack_int4(x, row, group, WIDTH, min(GROUP, WIDTH))
    else:
        largest = tl.div_rn(tl.max(tl.abs(x), 0), 127.0 if FORM == INT8 else FLOAT8_MAX)
        scaled = tl.div_rn(x, _store_half(row + WIDTH + group * 2, largest, FLOAT16_TINY))
        if FORM == INT8:
            codes = _code(scaled, -127.0, 127.0) & 255
        else:
            size = tl.minimum(tl.abs(scaled), FLOAT8_MAX)
            exponent = tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - 127, -6)
            steps = size * ((130 - exponent) << 23).to(tl.float32, bitcast=True)
            codes = (exponent + 6) * 8 + _code(steps, 0.0, 16.0) + tl.where(x < 0, 128, 0)
        tl.store(row + columns, codes.to(tl.uint8), columns < WIDTH)

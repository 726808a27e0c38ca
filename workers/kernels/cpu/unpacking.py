"""Turns a tile of stored rows into floats: in a buffer, or in registers for a single query."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from workers.cache.formats.base import GROUP
from workers.kernels.cpu.attention import (
    RESCALE,
)
from workers.kernels.cpu.jit import (
    Array,
    Bytes,
    borrowing,
    inlined,
    kernel,
    routine,
)
from workers.kernels.cpu.products import (
    TILE,
    Tile,
    tile_row,
)
from workers.kernels.cpu.readers import (
    group_bytes,
    load_group,
    load_number,
    number_of,
)
from workers.kernels.cpu.simd import (
    Pointer,
    address,
    folded_product,
    joined,
    load,
    prefetch,
    splat,
    store,
    store_sums,
    swapped,
    turned,
)

AHEAD = 1024  # bytes to prefetch ahead in each quarter of the cache
GAP = TILE // 4  # between the quarters of a tile in its buffer
Ring = tuple[int, int, int]
"""The present position, the rows of the slot, and how many of them are sinks."""


@inlined
def _angles_of(angles: Array, row: int, ring: Ring) -> Pointer:
    """A ring's rows after its sinks hold the latest positions."""
    now, size, sinks = ring
    if now >= size and row >= sinks:
        row = now - (now - row) % (size - sinks)
    return address(angles) + row * angles.shape[1]


@inlined
def _group_at(row: Pointer, form: int, width: int, i: int) -> Any:
    """Return what `load_group` does, and prefetch further along the cache."""
    for line in range(0, group_bytes(form), 64):
        prefetch(row + ((i >> 5) * group_bytes(form) + line + AHEAD))
    return load_group(row, form, width, i)


@inlined
def unpack_row(row: Pointer, form: int, width: int, out: Pointer) -> None:
    for i in range(0, width & -GROUP, GROUP):
        numbers, scale = _group_at(row, form, width, i)
        store(out + i, numbers * splat(scale, GROUP))
    for i in range(width & -GROUP, width):
        out[i] = load_number(row, form, width, i)


@borrowing
def unpack_tile(rows: Bytes, form: int, tile: Tile, width: int, out: Pointer) -> None:
    first, gap, count = tile
    for place in range(count):
        row = address(rows) + (first + tile_row(place, gap)) * rows.strides[0]
        unpack_row(row, form, width, out + tile_row(place, GAP) * width)


@borrowing
def rotate_tile(keys: Pointer, tile: Tile, angles: Array, ring: Ring) -> None:
    (first, gap, count), width = tile, angles.shape[1]
    for place in range(count):
        row = keys + tile_row(place, GAP) * width
        own = _angles_of(angles, first + tile_row(place, gap), ring)
        for i in range(0, width - 15, 16):
            store(row + i, turned(load(row + i, 16), load(own + i, 16)))
        for i in range(width & -16, width - 1, 2):
            store(row + i, turned(load(row + i, 2), load(own + i, 2)))


@inlined
def _score_group(sums: Any, query: Pointer, row: Pointer, form: int, width: int, i: int) -> Any:
    codes, scale = _group_at(row, form, width, i)
    return sums + splat(scale, 8) * folded_product(load(query + i, GROUP), codes)


@borrowing
def score_alone(
    query: Pointer, width: int, keys: Bytes, form: int, tile: Tile, scores: Pointer
) -> None:
    (first, gap, count), stride = tile, keys.strides[0]
    last, apart = min(3, count - 1), gap * stride  # A tile of under four rows repeats its last.
    second, third, fourth = min(1, last) * apart, min(2, last) * apart, last * apart
    for place in range(0, count, 4):
        row = address(keys) + (first + (place >> 2)) * stride
        a = b = c = d = splat(-0.0, 8)
        for i in range(0, width, GROUP):
            a = _score_group(a, query, row, form, width, i)
            b = _score_group(b, query, row + second, form, width, i)
            c = _score_group(c, query, row + third, form, width, i)
            d = _score_group(d, query, row + fourth, form, width, i)
        store_sums(scores + place, 0, joined(a, b, c, d), 8)


@routine
def for_unrotated(query: Array) -> Array:
    """Return A and B, with which a key's score is (cos, sin)·(A·key + B·swapped key)."""
    out = np.empty((2, query.shape[1]), np.float32)
    for i in range(0, query.shape[1] - 1, 2):
        out[0, i], out[0, i + 1] = query[0, i], -query[0, i]
        out[1, i] = out[1, i + 1] = query[0, i + 1]
    return out


@inlined
def _score_unrotated_group(
    sums: Any, query: Pointer, row: Pointer, angles: Pointer, form: int, width: int, i: int
) -> Any:
    codes, scale = _group_at(row, form, width, i)
    terms = codes * load(query + i, GROUP) + swapped(codes) * load(query + (width + i), GROUP)
    return sums + splat(scale, 8) * folded_product(load(angles + i, GROUP), terms)


@borrowing
def score_unrotated(
    query: Pointer, keys: Bytes, form: int, tile: Tile, angles: Array, ring: Ring, scores: Pointer
) -> None:
    (first, gap, count), width, stride = tile, angles.shape[1], keys.strides[0]
    last, row = min(3, count - 1), address(keys)
    for place in range(0, count, 4):
        p = first + (place >> 2)
        q, r, s = p + min(1, last) * gap, p + min(2, last) * gap, p + last * gap
        own = (
            _angles_of(angles, p, ring), _angles_of(angles, q, ring),
            _angles_of(angles, r, ring), _angles_of(angles, s, ring),
        )  # fmt: skip
        a = b = c = d = splat(-0.0, 8)
        for i in range(0, width, GROUP):
            a = _score_unrotated_group(a, query, row + p * stride, own[0], form, width, i)
            b = _score_unrotated_group(b, query, row + q * stride, own[1], form, width, i)
            c = _score_unrotated_group(c, query, row + r * stride, own[2], form, width, i)
            d = _score_unrotated_group(d, query, row + s * stride, own[3], form, width, i)
        store_sums(scores + place, 0, joined(a, b, c, d), 8)


@borrowing
def sum_alone(values: Bytes, form: int, tile: Tile, width: int, sums: Pointer) -> None:
    (first, gap, count), weights, stride = tile, sums + width, values.strides[0]
    for i in range(0, width, GROUP):
        added = splat(0, GROUP)
        for quarter in range(4):
            row = address(values) + (first + quarter * gap) * stride
            for place in range(quarter, count, 4):
                codes, scale = _group_at(row, form, width, i)
                added, row = added + splat(weights[place] * scale, GROUP) * codes, row + stride
        store(sums + i, load(sums + i, GROUP) * splat(weights[RESCALE], GROUP) + added)


@cache
def unpacker(name: str) -> Callable[..., None]:
    form = number_of(name)

    @kernel("u1[:, ::1], f4[:, ::1]")
    def unpack(packed: Bytes, out: Array) -> None:
        for r in range(len(out)):
            row = address(packed) + r * packed.shape[1]
            unpack_row(row, form, out.shape[1], address(out) + r * out.shape[1])

    return unpack

"""Decode attention for a cache that is packed or has tiers, or whose keys are not yet rotated.

Memory is read once, in its stored form, and whole tiles of integers are multiplied as they are.
Otherwise a single query uses each row as it is unpacked, in registers, and for several a tile is
unpacked into a buffer that stays in the processor's cache.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import prange

from workers.cache.formats.base import GROUP, CacheFormat
from workers.cache.formats.fitted import Fitted
from workers.kernels.cpu import fitted
from workers.kernels.cpu.attention import (
    EXTRA,
    LAST_ARGUMENTS,
    RESCALE,
    copy_rows,
    merge_splits,
    online_softmax,
    own_splits,
    start_split,
    sum_tile,
    weigh_tile,
)
from workers.kernels.cpu.codes import (
    QUERY,
    ROOM,
    rounded_queries,
    score_codes,
    sum_codes,
)
from workers.kernels.cpu.jit import (
    Array,
    Bytes,
    Indices,
    aligned_rows,
    borrowing,
    kernel,
    routine,
)
from workers.kernels.cpu.products import (
    TILE,
    Tile,
    in_order,
    interleaved,
    tile_at,
    tile_count,
)
from workers.kernels.cpu.readers import (
    holds_integers,
    number_of,
)
from workers.kernels.cpu.simd import (
    Pointer,
    address,
    keep_alive,
)
from workers.kernels.cpu.unpacking import (
    GAP,
    Ring,
    for_unrotated,
    rotate_tile,
    score_alone,
    score_unrotated,
    sum_alone,
    unpack_tile,
)


@borrowing
def _keep_weights(scratch: Array, tile: Tile, weights: Array) -> None:
    """Store a tile's weights by row. All that are stored are relative to the highest score."""
    for r in range(len(scratch)):
        own, row = address(scratch[r]) + (scratch.shape[1] - EXTRA), address(weights[r])
        if not tile[0] or own[RESCALE] != 1:
            factor = own[RESCALE]
            for s in range(weights.shape[1]):
                row[s] = row[s] * factor if tile[0] else 0
        in_order(own, tile[1], tile[2], row + tile[0])


def _split_attender(key_name: str | None, value_name: str | None) -> Callable[..., None]:
    # Numba compiles no branch that one of these constants rules out.
    fitted_keys, fitted_values = key_name == "fitted", value_name == "fitted"
    key_form, value_form = (number_of(None if e == "fitted" else e) for e in (key_name, value_name))
    integer_keys, integer_values = holds_integers(key_form), holds_integers(value_form)

    @borrowing
    def attend_tiles(
        queries: Array, rounded: Pointer, keys: Bytes, values: Bytes, bits: Any, shared: bool,
        angles: Array, ring: Ring, start: int, end: int, scale: float, scratch: Array,
        weights: Array, buffer: Pointer, room: Pointer,
    ) -> None:  # fmt: skip
        heads, key_width, (all_rows, pitch) = len(keys), queries.shape[1], scratch.shape
        rows, width = all_rows // heads, pitch - EXTRA
        for index in range(tile_count(end - start)):
            first, gap, count = tile_at(end - start, index)
            tile, has_values = (start + first, gap, count), False
            for h in range(heads):
                own = scratch[h * rows : (h + 1) * rows]
                query = queries[h * (rows + 1) : h * (rows + 1) + rows]
                scores, in_groups = address(own) + width, key_width % GROUP == 0
                if fitted_keys:
                    fitted.unpack_tile(keys[h], bits[0][h], tile, room, buffer)
                    weigh_tile(query, buffer, key_width, GAP, count, scale, own, buffer, 0)
                    has_values = shared
                elif integer_keys and count == TILE and in_groups and not len(angles):
                    shorts = rounded + h * rows * (key_width // GROUP) * QUERY
                    score_codes(shorts, keys[h], key_form, tile, key_width, own)
                    for r in range(rows):
                        online_softmax(scores + r * pitch, count, scale)
                elif rows == 1 and in_groups:
                    single = address(query)
                    if len(angles):
                        score_unrotated(single, keys[h], key_form, tile, angles, ring, scores)
                    else:
                        score_alone(single, key_width, keys[h], key_form, tile, scores)
                    online_softmax(scores, count, scale)
                else:
                    unpack_tile(keys[h], key_form, tile, key_width, buffer)
                    if len(angles):
                        rotate_tile(buffer, tile, angles, ring)
                    weigh_tile(query, buffer, key_width, GAP, count, scale, own, buffer, 0)
                    has_values = shared
            if weights.shape[1]:
                _keep_weights(scratch, tile, weights[:, :end])
            if fitted_values:
                if not has_values:
                    fitted.unpack_tile(values, bits[1], tile, room, buffer)
                sum_tile(buffer, width, GAP, count, scratch, buffer, 0)
            elif integer_values and count == TILE and width % GROUP == 0:
                sum_codes(values, value_form, tile, scratch, room)
            elif all_rows == 1 and width % GROUP == 0:
                sum_alone(values, value_form, tile, width, address(scratch))
            else:
                if not has_values:
                    unpack_tile(values, value_form, tile, width, buffer)
                sum_tile(buffer, width, GAP, count, scratch, buffer, 0)

    @routine
    def attend_split(
        query: Array, keys: Bytes, values: Bytes, bits: Any, shared: bool, angles: Array,
        ring: Ring, start: int, end: int, scale: float, out: Array, weights: Array,
    ) -> None:  # fmt: skip
        """Attend with query [key heads, rows, dim] to keys that all have one head of values."""
        (heads, rows, key_width), width = query.shape, out.shape[1] - EXTRA
        queries = rounded = aligned_rows(heads * (rows + 1), key_width)
        for h in range(heads):
            unrotated = rows == 1 and key_width % GROUP == 0 and len(angles) > 0
            own = for_unrotated(query[h]) if unrotated else interleaved(query[h])
            copy_rows(own, queries[h * (rows + 1) :])
        if integer_keys:
            rounded = rounded_queries(query, key_form)
        held, room = aligned_rows(TILE, max(key_width, width)), aligned_rows(1, ROOM)
        scratch = start_split(out)
        attend_tiles(
            queries, address(rounded), keys, values, bits, shared, angles, ring, start, end, scale,
            scratch, weights, address(held), address(room),
        )  # fmt: skip
        copy_rows(scratch, out)
        keep_alive((rounded, held, room))

    return attend_split


def attender(key: CacheFormat | None, value: CacheFormat | None) -> Callable[..., None]:
    return _attender(*("fitted" if isinstance(e, Fitted) else e and e.name for e in (key, value)))


@cache
def _attender(key_name: str | None, value_name: str | None) -> Callable[..., None]:
    attend_split = _split_attender(key_name, value_name)

    @kernel(
        "f4[:, :, :, :], u1[:, :, :, :], u1[:, :, :, :], i4[:, :], i4[:, :], b1, f4[:, ::1], i8, "
        f"f4[:, :, :, :], {LAST_ARGUMENTS}",
        parallel=True,
    )
    def attend(
        query: Array, keys: Bytes, values: Bytes, key_bits: Any, value_bits: Any, shared: bool,
        angles: Array, sinks: int, weights: Array, position: Indices, scale: float, scratch: Array,
        out: Array, threads: int,
    ) -> None:  # fmt: skip
        """Attend as `attention.attender` does. The values may have fewer heads than the keys.

        The bits [heads, width] are those of a fitted format. With `shared`, the keys are the values
        too. `angles` has the cosine and sine of each pair of a key, for every position, or is empty
        if the keys are stored rotated. If `weights` has columns, there must be one split, and it
        receives each row's weight before the division by their sum.
        """
        size, now, heads = keys.shape[2], position[0], keys.shape[1] // values.shape[1]
        length = max(0, min(now + 1, size))
        for part in prange(threads):
            for b, g, split, start, end in own_splits(scratch, length, part, threads):
                own = slice(g * heads, (g + 1) * heads)
                attend_split(
                    query[b, own], keys[b, own], values[b, g], (key_bits[own], value_bits[g]),
                    shared, angles, (now, size, sinks), start, end, scale, scratch[b, g, split],
                    weights[b, g],
                )  # fmt: skip
        merge_splits(scratch, out)

    return attend

"""The sinks and the recent tokens, which a layer holds in 16 bits beside its packed rows."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import prange

from workers.kernels.cpu.attention import MAXIMUM, SUM
from workers.kernels.cpu.jit import Array, Bytes, Indices, aligned_rows, kernel, routine, signed
from workers.kernels.cpu.readers import load_number, number_of
from workers.kernels.cpu.rowwise import mean_product
from workers.kernels.cpu.simd import address
from workers.kernels.cpu.unpacking import unpack_row
from workers.kernels.cpu.writers import WRITERS


@cache
def admitter(name: str) -> Callable[..., None]:
    form, pack = number_of(name), WRITERS[name]

    @kernel("f4[:, :, :], u1[:, :, :, ::1], i8[::1], i8, f4[:, :, ::1]")
    def admit(new: Array, exact: Bytes, last: Indices, sinks: int, leaving: Array) -> None:
        """Store the new rows, and return those that are no longer recent, for the row `last`."""
        rows, size = exact.shape[2:]
        for b in range(len(new)):
            for h in range(new.shape[1]):
                own, out = address(exact[b, h]), address(leaving[b, h])
                place = own + (rows + min(last[0], -1)) * size
                if last[0] >= 0 and sinks == rows:  # None is recent, so the new one leaves at once.
                    place = address(leaving[b, h].view(np.uint8))
                    pack(new[b, h], place)
                    for i in range(new.shape[2] - 1, -1, -1):
                        out[i] = load_number(place, form, new.shape[2], i)
                    continue
                if last[0] >= 0:
                    oldest = own + sinks * size
                    unpack_row(oldest, form, new.shape[2], out)
                    for i in range((rows - sinks - 1) * size):
                        oldest[i] = oldest[i + size]
                pack(new[b, h], place)

    return admit


@routine
def _join_row(
    query: Array, keys: Array, values: Array, splits: Array, offset: float, out: Array,
    weights: Array,
) -> np.float32:  # fmt: skip
    """Write the exact rows' weights, and return the factor of those of the packed rows."""
    width, highest, packed = len(out), np.float32(-np.inf), np.float32(0)
    for split in splits:
        highest = max(highest, split[width + MAXIMUM] + offset)
    maximum = highest
    for j in range(len(keys)):
        weights[j] = mean_product(query, keys[j]) * np.float32(len(query))
        maximum = max(maximum, weights[j])
    for split in splits:
        packed += split[width + SUM] * math.exp(split[width + MAXIMUM] + offset - maximum)
    total = packed
    for j in range(len(keys)):
        weights[j] = math.exp(weights[j] - maximum)
        total += weights[j]
    result = address(out)
    for i in range(width):
        result[i] = result[i] * (packed / total) if packed else 0  # Without a row, it is NaN.
    for j in range(len(keys)):
        weights[j] /= total
        weight, value = weights[j], address(values[j])
        for i in range(width):
            result[i] += weight * value[i]
    return np.float32(math.exp(highest - maximum) / total)


@cache
def joiner(name: str) -> Callable[..., None]:
    form = number_of(name)

    @routine
    def unpacked(rows: Bytes, count: int, width: int) -> Array:
        out = aligned_rows(count, width)
        for j in range(count):
            unpack_row(address(rows[j]), form, width, address(out[j]))
        return out

    @routine
    def join_group(
        query: Array, keys: Bytes, values: Bytes, last: int, sinks: int, scratch: Array,
        offsets: Array, out: Array, weights: Array,
    ) -> None:  # fmt: skip
        count, packed = len(keys) + min(0, last + 1), max(0, last + 1)
        held = unpacked(keys, count, query.shape[1]), unpacked(values, count, out.shape[1])
        own = np.empty(count, np.float32)
        for r in range(len(query)):
            factor = _join_row(query[r], held[0], held[1], scratch[:, r], offsets[r], out[r], own)
            if weights.shape[1]:
                row = address(weights[r])
                for s in range(sinks, sinks + packed):
                    row[s] *= factor
                for j in range(count):
                    row[j if j < sinks else j + packed] = own[j]

    @kernel(
        "f4[:, :, :, ::1], u1[:, :, :, :], u1[:, :, :, :], i8[::1], i8, f4[:, :, :, :, ::1], "
        "f4[:, :, :], f4[:, :, :, ::1], f4[:, :, :, :]",
        parallel=True,
    )
    def join(
        query: Array, keys: Bytes, values: Bytes, last: Indices, sinks: int, scratch: Array,
        offsets: Array, out: Array, weights: Array,
    ) -> None:  # fmt: skip
        """Add the exact rows to `out`, which is the attention over the packed ones up to `last`.

        The query is scaled. The packed rows' scores in `scratch` lack their `offsets`. Unless they
        have no columns, the `weights` of the packed rows become those of all the rows, in order.
        """
        for item in prange(len(out) * out.shape[1]):
            b, g = divmod(signed(item), out.shape[1])
            join_group(
                query[b, g], keys[b, g], values[b, g], last[0], sinks, scratch[b, g],
                offsets[b, g], out[b, g], weights[b, g],
            )  # fmt: skip

    return join

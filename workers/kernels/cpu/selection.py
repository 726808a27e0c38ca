"""The decode step of DSA's indexer: score every token, then read only the chosen entries."""

import numpy as np
from numba import prange

from workers.kernels.cpu.attention import LAST_ARGUMENTS, attend_split, merge_splits, own_splits
from workers.kernels.cpu.jit import Array, Bytes, Indices, aligned_rows, kernel, routine, share_of
from workers.kernels.cpu.products import (
    AHEAD,
    TILE,
    dots,
    in_order,
    interleaved,
    tile_at,
    tile_count,
)
from workers.kernels.cpu.simd import address, at_least, larger, load, prefetch, splat, store, total

INFINITY_RANK = 0x7F800000
SAMPLED = 16  # One score in this many is in the sample.


@routine
def _score(query: Array, weights: Array, keys: Array, scores: Array) -> None:
    """Compute Σ_j w_j·ReLU(q_j·k_s) for one sequence and a range of its keys."""
    stride, queries = keys.strides[0] // 4, interleaved(query)
    products = aligned_rows(len(query), TILE)
    for index in range(tile_count(len(keys))):
        first, gap, count = tile_at(len(keys), index)
        tile, row = address(keys) + first * stride, address(products)
        dots(queries, tile, stride, gap, count, row, TILE, tile + AHEAD, 0)
        summed = zeros = splat(0.0, TILE)
        for j in range(len(query)):
            summed = summed + splat(weights[j], TILE) * larger(load(row + j * TILE, TILE), zeros)
        store(address(products), summed)
        in_order(address(products), gap, count, address(scores) + first)
    products[0, 0] = 0  # This keeps the buffer alive, since the loop only uses its address.


@routine
def _number_at(rank: int) -> np.float32:
    """Return the float32 that lies `rank` places above zero in the order of all of them."""
    found: np.float32 = np.uint32(rank if rank >= 0 else 2**31 - rank).view(np.float32)
    return found


@routine
def _count_from(scores: Array, least: np.float32) -> int:
    row, whole, counts = address(scores), len(scores) - len(scores) % 32, splat(0, 32)
    for i in range(0, whole, 32):
        counts = counts + at_least(load(row + i, 32), splat(least, 32))
    count = int(total(counts))
    for i in range(whole, len(scores)):
        count += row[i] >= least
    return count


@routine
def _threshold(scores: Array, wanted: int) -> tuple[int, int, int]:
    """Return two ranks that enclose the least score chosen, and the scores from the upper one on.

    Bisection counts without branches, unlike a heap.
    """
    low, high, above = -INFINITY_RANK, INFINITY_RANK + 1, 0
    while high - low > 1 and above < wanted:
        middle = (low + high) // 2
        count = _count_from(scores, _number_at(middle))
        if count > wanted:
            low = middle
        else:
            high, above = middle, count
    return low, high, above


@routine
def _rows_from(scores: Array, least: np.float32) -> Indices:
    rows, count = np.empty(len(scores) + 1, np.int64), 0
    found, row = address(rows), address(scores)
    for i in range(len(scores)):
        found[count] = i
        count += row[i] >= least
    return rows[:count]


@routine
def _choose(scores: Array, chosen: Indices) -> None:
    """Fill `chosen` with the rows that score highest. Among equal scores, the later row wins.

    A sample gives a score that half as many rows again should reach. If too few do, all compete.
    """
    sample = scores[::SAMPLED].copy()
    guess, _, _ = _threshold(sample, 3 * len(chosen) // (2 * SAMPLED) + 8)
    rows = _rows_from(scores, _number_at(guess))
    if len(rows) < len(chosen):
        rows = _rows_from(scores, np.float32(-np.inf))
    best = np.empty(len(rows), np.float32)
    for n in range(len(rows)):
        best[n] = address(scores)[rows[n]]
    low, high, above = _threshold(best, len(chosen))
    least, ties, left = _number_at(low), len(chosen) - above, len(chosen)
    sure = _number_at(high) if high <= INFINITY_RANK else np.float32(np.nan)
    chosen[:] = 0  # Scores that are NaN leave places unfilled.
    for n in range(len(rows) - 1, -1, -1):
        if not left:
            break
        chosen[left - 1] = rows[n]
        tied = (ties > 0) & (best[n] == least)
        left, ties = left - (tied | (best[n] >= sure)), ties - tied


@routine
def _gather(entries: Bytes, chosen: Indices, out: Bytes) -> None:
    width = entries.shape[1]
    for n in range(len(chosen)):
        later = address(entries[chosen[min(n + 8, len(chosen) - 1)]])
        for i in range(0, width + 63, 64):
            prefetch(later + i)
        source, target = address(entries[chosen[n]]), address(out[n])
        for i in range(width):
            target[i] = source[i]


@kernel("f4[:, :, :], f4[:, :], f4[:, :, :], i8[::1], i8, f4[:, ::1], i8[:, ::1]", parallel=True)
def choose(
    query: Array,
    weights: Array,
    keys: Array,
    position: Indices,
    threads: int,
    scores: Array,
    chosen: Indices,
) -> None:
    """Fill `chosen` with the rows whose keys score highest. `scores` is scratch."""
    length = min(position[0] + 1, keys.shape[1])
    for part in prange(threads):
        start, end = share_of(length, part, threads)
        for b in range(len(query)):
            _score(query[b], weights[b], keys[b, start:end], scores[b, start:end])
    for b in prange(len(query)):
        _choose(scores[b, :length], chosen[b, :length])


@kernel("u1[:, :, :, :], i8[:, ::1], i8[::1], u1[:, :, :, ::1]", parallel=True)
def gather(entries: Bytes, chosen: Indices, position: Indices, out: Bytes) -> None:
    for b in prange(len(entries)):
        for head in range(entries.shape[1]):
            _gather(entries[b, head], chosen[b, : position[0] + 1], out[b, head])


@kernel(f"f4[:, :, :, :], u1[:, :, :, :], i8[:, ::1], {LAST_ARGUMENTS}", parallel=True)
def attend(
    query: Array,
    entries: Bytes,
    chosen: Indices,
    position: Indices,
    scale: float,
    scratch: Array,
    out: Array,
    threads: int,
) -> None:
    """Attend as `attention.attender` does, to chosen rows whose first columns are the values.

    A thread gathers one split at a time, so that its copy never leaves the processor's cache.
    """
    length = min(position[0] + 1, chosen.shape[1])
    for part in prange(threads):
        held = aligned_rows(length, query.shape[3])
        for b, g, split, start, end in own_splits(scratch, length, part, threads):
            rows = held[: end - start]
            _gather(entries[b, g], chosen[b, start:end], rows.view(np.uint8))
            attend_split(query[b, g], rows, rows, True, scale, scratch[b, g, split])
    merge_splits(scratch, out)

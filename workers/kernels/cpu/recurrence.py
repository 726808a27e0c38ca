"""The recurrence and the short convolution of `workers.kernels.recurrence`, for one token."""

from collections.abc import Callable

import numpy as np
from numba import prange

from workers.kernels.cpu.jit import Array, kernel, routine, share_of
from workers.kernels.cpu.simd import Pointer, address, exp, load, prefetch, splat, store


def _updater(lanes: int) -> Callable[..., None]:
    @routine
    def update(
        state: Pointer, rows: int, width: int, query: Pointer, key: Pointer, value: Pointer,
        decay: Pointer, beta: Array, out: Pointer, upcoming: Pointer,
    ) -> None:  # fmt: skip
        """Update `lanes` columns of a state, and prefetch as many numbers from `upcoming` on.

        Columns do not depend on each other, so their sums stay in registers.
        """
        u = load(value, lanes)
        if len(beta):
            for i in range(rows):
                u = u - splat(key[i] * decay[i], lanes) * load(state + i * width, lanes)
            u = splat(beta[0], lanes) * u
        result = splat(0, lanes)
        for i in range(rows):
            for j in range(0, lanes, 16):
                prefetch(upcoming + (i * lanes + j))
            row = splat(decay[i], lanes) * load(state + i * width, lanes) + splat(key[i], lanes) * u
            store(state + i * width, row)
            result = result + splat(query[i], lanes) * row
        store(out, result)

    return update


_update_32, _update_8, _update_1 = map(_updater, (32, 8, 1))


@routine
def _exponentiate(log_decay: Array, decay: Array) -> None:
    """Write each row's decay. `decay` has room for a multiple of 16 numbers."""
    for i in range(len(log_decay)):
        decay[i] = log_decay[i]
    for i in range(0, len(log_decay), 16):
        store(address(decay) + i, exp(load(address(decay) + i, 16)))


@routine
def _head(
    state: Array, query: Array, key: Array, value: Array, decay: Array, beta: Array, out: Array
) -> None:
    """Update one head, and prefetch the next."""
    (rows, width), column = state.shape, 0
    while column < width:
        lanes = 32 if width - column >= 32 else 8 if width - column >= 8 else 1
        block = address(state) + column, rows, width, address(query), address(key)
        upcoming = address(state) + rows * (width + column)
        rest = address(value) + column, address(decay), beta, address(out) + column, upcoming
        if lanes == 32:
            _update_32(*block, *rest)
        elif lanes == 8:
            _update_8(*block, *rest)
        else:
            _update_1(*block, *rest)
        column += lanes


@routine
def _heads(
    state: Array, query: Array, key: Array, value: Array, log_decay: Array, beta: Array, out: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    decay = np.zeros(state.shape[2] + 15, np.float32)
    for item in range(first, last):
        at = divmod(item, state.shape[1])
        _exponentiate(log_decay[at], decay)
        _head(state[at], query[at], key[at], value[at], decay, beta[at], out[at])


@kernel("f4[:, :, :, ::1], " + "f4[:, :, :], " * 5 + "f4[:, :, ::1], i8", parallel=True)
def recur(
    state: Array,
    query: Array,
    key: Array,
    value: Array,
    log_decay: Array,
    beta: Array,
    out: Array,
    threads: int,
) -> None:
    """Update every head. If the last dimension of `beta` is empty, there is no delta rule."""
    batch, heads = state.shape[:2]
    for part in prange(threads):
        first, last = share_of(batch * heads, part, threads)
        _heads(state, query, key, value, log_decay, beta, out, first, last)


@kernel("f4[:, :], f4[:, ::1], f4[:, :, ::1], f4[:, ::1]")
def convolve(x: Array, weight: Array, history: Array, out: Array) -> None:
    """Convolve each sequence's `history` and new row, and move the row into the history."""
    kept, width = history.shape[1:]
    for b in range(len(x)):
        new, result, last = address(x[b]), address(out[b]), address(weight[kept])
        for i in range(width):
            result[i] = last[i] * new[i]
        for tap in range(kept):
            row, own = address(history[b, tap]), address(weight[tap])
            later = row + width if tap + 1 < kept else new
            for i in range(width):
                result[i] += own[i] * row[i]
            for i in range(width):
                row[i] = later[i]

"""The decorators that compile the Numba kernels, and the division of work among threads."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
import torch
from numba.extending import is_jitted
from numpy.typing import NDArray

from workers.kernels.cpu.numba_internals import UNCOUNTED, cached_by_content
from workers.spec.base import digest

Array: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]
Indices: TypeAlias = NDArray[np.int64]
Function = TypeVar("Function", bound=Callable[..., Any])

# The compiler may fuse multiply-adds, but not reorder sums. With reordering, a kernel loaded from
# disk rounds differently from one that was just compiled, and jobs do not repeat bit for bit.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
# Python never calls a helper, and its wrappers would take much of the time of compiling it.
_HELPER = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def _named(function: Function) -> Function:
    """Add a hash of a closure's constants to its name, since each set compiles to other code.

    Numba tells functions of one name apart by a counter, which starts anew in each process. Kernels
    that two processes compiled could then share a symbol, and one would call the other's code. The
    name also gives each closure its own files on disk. A constant is a compiled helper or plain
    data, and `digest` fails on any other.
    """
    if values := [cell.cell_contents for cell in function.__closure__ or ()]:
        constants = [each.__qualname__ if is_jitted(each) else each for each in values]
        function.__qualname__ += f"_{digest(*constants)}"
    return function


def inlined(function: Function) -> Function:
    """Compile a small helper into each of its callers, which run it in their inner loops."""
    return cast(Function, numba.njit(forceinline=True, **_HELPER, **UNCOUNTED)(_named(function)))


def routine(function: Function) -> Function:
    """Compile a helper function that only kernels call."""
    return cast(Function, numba.njit(**_HELPER)(_named(function)))


def borrowing(function: Function) -> Function:
    """Compile a `routine` that runs for each tile. It may neither allocate nor return an array."""
    return cast(Function, numba.njit(**_HELPER, **UNCOUNTED)(_named(function)))


def kernel(signature: str, parallel: bool = False) -> Callable[[Function], Function]:
    """Compile a function that Python calls. Its one signature serves every shape."""

    def compile_now(function: Function) -> Function:
        threads = torch.get_num_threads()
        jit = numba.njit(f"void({signature})", cache=True, parallel=parallel, **_OPTIONS)
        try:
            with cached_by_content():
                return cast(Function, jit(_named(function)))
        finally:
            torch.set_num_threads(threads)  # Starting Numba's threads resets OpenMP's count.

    return compile_now


def use_torch_threads() -> int:
    """Give the kernels as many threads as torch has, and return that number."""
    threads: int = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    return threads


@routine
def aligned_rows(rows: int, width: int) -> Array:
    """Return an unfilled matrix that starts a cache line. A load across two lines costs double."""
    memory = np.empty(rows * width + 15, np.float32)
    start = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[start : start + rows * width].reshape(rows, width)


@inlined
def signed(index: int) -> int:
    """Convert to int64. A `prange` index is unsigned, and in Numba that plus an int is a float."""
    return np.int64(index)  # type: ignore[return-value]


@routine
def share_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """Return the start and end of one part, when `count` items are divided into equal parts."""
    return count * signed(part) // parts, count * (signed(part) + 1) // parts

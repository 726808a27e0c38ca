"""How the kernels are compiled, kept between jobs, and given their threads."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from workers.spec.base import digest

Array: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.int64]
Function = TypeVar("Function", bound=Callable[..., Any])

# Multiply-adds may be fused, but sums not reordered: a kernel loaded from the cache would then
# round differently from one just compiled, and a job would not repeat bit for bit.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
# Numba notices edits to a kernel's own file only, so the folder is named after all of them.
_SOURCES = digest(*(file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))))
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qkvbench" / _SOURCES


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def kernel(signature: str, parallel: bool = False) -> Callable[[Function], Function]:
    """An entry point. One signature, with any strides, serves every shape."""

    def compile_now(function: Function) -> Function:
        usual, threads = numba.config.CACHE_DIR, torch.get_num_threads()
        numba.config.CACHE_DIR = usual or str(_CACHE)
        try:
            jit = numba.njit(f"void({signature})", cache=True, parallel=parallel, **_OPTIONS)
            return cast(Function, jit(function))
        finally:
            numba.config.CACHE_DIR = usual
            torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count

    return compile_now


def use_torch_threads() -> int:
    threads: int = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    return threads


@routine
def signed(index: int) -> int:
    """`prange` counts without a sign, and Numba makes a float of a sum with a signed number."""
    return np.int64(index)  # type: ignore[return-value]


@routine
def share_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` items that falls to one of `parts` equal parts."""
    return count * signed(part) // parts, count * (signed(part) + 1) // parts

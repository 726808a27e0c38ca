"""How the kernels are compiled, kept between jobs, and given their threads."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
import torch
from numba.core.caching import UserProvidedCacheLocator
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
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qkvbench"


class Locator(UserProvidedCacheLocator):  # type: ignore[misc]
    """Numba's own goes by the source's path, which is a new one for each run on a cluster."""

    @classmethod
    def get_suitable_cache_subpath(cls, _: str) -> str:
        return _SOURCES


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def kernel(signature: str, parallel: bool = False) -> Callable[[Function], Function]:
    """An entry point. One signature, with any strides, serves every shape."""

    def compile_now(function: Function) -> Function:
        config, threads = numba.config, torch.get_num_threads()
        usual = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
        config.CACHE_DIR = config.CACHE_DIR or str(_CACHE)
        # The second serves where the first cannot write.
        config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator,InTreeCacheLocator"
        try:
            jit = numba.njit(f"void({signature})", cache=True, parallel=parallel, **_OPTIONS)
            return cast(Function, jit(function))
        finally:
            config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = usual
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

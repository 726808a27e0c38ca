"""The one place that uses Numba's internal names and changes its global configuration.

Numba keeps compiled code in a folder named after the path of the source file. On a Ray cluster
that path is new for each run, so each run would compile the kernels again. `numba.njit` has no
argument for the folder: the only way to choose it is a locator class, named in the configuration.

pyproject.toml allows only the versions of Numba up to the newest that we tested. Before you raise
that bound, run tests/workers/kernels/test_internals.py.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numba import config
from numba.core.caching import UserProvidedCacheLocator

from workers.spec.base import digest

# Numba notices edits to a kernel's own file only, so the folder's name is a hash of all the files.
_SOURCES = digest(*(file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))))
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qkvbench"
# Numba counts the references to an array with an atomic operation, even for a slice or an argument.
UNCOUNTED = {"_nrt": False}


class Locator(UserProvidedCacheLocator):  # type: ignore[misc]
    """Names the folder of compiled code after the content of the sources, not their path."""

    @classmethod
    def get_suitable_cache_subpath(cls, _: str) -> str:
        return _SOURCES


@contextmanager
def cached_by_content() -> Iterator[None]:
    """Use `Locator` for what is compiled inside, then restore the configuration for other code."""
    usual = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR = config.CACHE_DIR or str(_CACHE)
    # Numba uses the second locator if it cannot write to the folder of the first.
    config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator,InTreeCacheLocator"
    try:
        yield
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = usual

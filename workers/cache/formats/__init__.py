"""The registry of cache formats. docs/formats.md and docs/engines.md describe them."""

from typing import cast

from workers.cache.formats import fitted, llama_cpp, vllm
from workers.cache.formats.base import PLACEHOLDERS, CacheFormat, KeyOrder, Matrices
from workers.cache.formats.float8 import Float8
from workers.cache.formats.float16 import BFloat16, Float16
from workers.cache.formats.int4 import Int2, Int3, Int4
from workers.cache.formats.int8 import Int8
from workers.errors import InputError

__all__ = ["FORMATS", "PLACEHOLDERS", "CacheFormat", "KeyOrder", "Matrices", "format_named"]

_OURS = Int8(), Int4(), Int3(), Int2(), Float8(), Float16(), BFloat16(), *fitted.FORMATS
FORMATS: dict[str, CacheFormat] = {
    each.name: each for each in (*_OURS, *llama_cpp.FORMATS, *vllm.FORMATS)
}


def format_named(name: object) -> CacheFormat:
    """Return the format of this name, in any letter case."""
    if hasattr(name, "method"):  # a plug-in's name carries its format
        return cast(CacheFormat, name.method(CacheFormat))
    if (found := FORMATS.get(str(name).lower())) is None:
        raise InputError(f'"{name}" is no cache format; choose from {", ".join(FORMATS)}')
    return found

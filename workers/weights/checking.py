"""Checks a variant of a model that `transformers` runs, on its released weights."""

import torch

from workers.backends.loading import released_backend
from workers.cache.formats import PLACEHOLDERS
from workers.data.arrays import Prepared
from workers.devices.hardware import local_hardware
from workers.errors import InputError
from workers.model.checks import Finding
from workers.spec.base import ELEMENT_BYTES, Dtype
from workers.spec.model import ModelSpec

TOKENS = 24


def check_hosted(spec: ModelSpec, files: Prepared) -> tuple[Finding, ...]:
    """The backend proves most of this whenever it is built."""
    device = local_hardware("auto").device
    dtype: Dtype = "float32" if device == "cpu" else "bfloat16"
    try:
        backend = released_backend(spec, files, device, dtype, PLACEHOLDERS)
    except InputError as error:
        return (Finding("backend", False, str(error)),)
    backend.read(torch.arange(TOKENS)[None], cache := backend.new_cache(1, TOKENS))
    held = cache.measured_bytes()
    layout, element = spec.cache_layout(), ELEMENT_BYTES[dtype]
    planned = layout.stored_bytes(TOKENS, element)
    fits = layout.kept_bytes(TOKENS, element) <= held <= planned  # A compression leaves the peak.
    sizes = f"{held:,} bytes after {TOKENS} tokens, and {planned:,} are planned"
    return (
        Finding("backend", True, "it is causal, and each format and window reaches its layers"),
        # A model that cannot go on from a cache keeps the text, and reads it again.
        Finding("cache size", fits if cache.text is None else None, sizes),
    )

"""qkvbench compares attention designs on quality, cache size and decode speed.

    qkvbench.plan("quick").totals   # what a suite will cost
    qkvbench.run("quick")           # run the jobs that the store lacks
    qkvbench.compare("quick")       # each variant against the baseline, with intervals

The functions are the commands, and the classes are for plug-ins and for `transformers`.
docs/python.md describes them. Each loads on first use, so the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qkvbench.api import (
        compare,
        decode_results,
        downstream_results,
        latex,
        load,
        plan,
        prune,
        query,
        remove,
        results,
        run,
        save,
        serving_results,
        shrink,
        submit,
        trend,
    )
    from qkvbench.cache import Cache
    from workers.cache.eviction import Eviction, HeldRows, Queries
    from workers.cache.formats import CacheFormat
    from workers.errors import InputError
    from workers.kernels.step import Step
    from workers.mixers.base import Mixer
    from workers.mixers.layers import Projections, RMSNorm, merge_heads, split_heads
    from workers.spec.cache import Slot
    from workers.spec.mixer import MixerSpec
    from workers.spec.shape import Shape

__all__ = [
    "Cache",
    "CacheFormat",
    "Eviction",
    "HeldRows",
    "InputError",
    "Mixer",
    "MixerSpec",
    "Projections",
    "Queries",
    "RMSNorm",
    "Shape",
    "Slot",
    "Step",
    "compare",
    "decode_results",
    "downstream_results",
    "latex",
    "load",
    "merge_heads",
    "plan",
    "prune",
    "query",
    "remove",
    "results",
    "run",
    "save",
    "serving_results",
    "shrink",
    "split_heads",
    "submit",
    "trend",
]

_MODULES = {
    "Cache": "qkvbench.cache",
    "CacheFormat": "workers.cache.formats",
    **dict.fromkeys(("Eviction", "HeldRows", "Queries"), "workers.cache.eviction"),
    "InputError": "workers.errors",
    "Mixer": "workers.mixers.base",
    "MixerSpec": "workers.spec.mixer",
    "Shape": "workers.spec.shape",
    "Slot": "workers.spec.cache",
    "Step": "workers.kernels.step",
    **dict.fromkeys(
        ("Projections", "RMSNorm", "merge_heads", "split_heads"), "workers.mixers.layers"
    ),
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'qkvbench' has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, "qkvbench.api")), name)


def __dir__() -> list[str]:
    return __all__

"""The candidates of `shrink`: the ways to fit a released model's cache into a budget."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from orchestrator.analysis.display import format_bytes
from orchestrator.units import BYTE_UNITS, read_amount
from workers.cache.formats.base import GROUP
from workers.conversion.targets import released_variant
from workers.errors import InputError
from workers.spec.attention import AttentionSpec
from workers.spec.model import ModelSpec
from workers.spec.variants import RELEASED, Catalogue

SINKS = 4
Variant = dict[str, Any]


def _cache_bytes(model: ModelSpec, variant: Variant) -> int:
    changed = released_variant(Catalogue().design(variant), model).model
    return changed.cache_layout().stored_bytes(model.shape.context)


def read_budget(text: str, model: ModelSpec) -> float:
    """Return a budget in bytes. A share is of the released model's cache at 16 bits."""
    whole = model.cache_layout().stored_bytes(model.shape.context)
    budget = read_amount(text, {**BYTE_UNITS, "%": Fraction(whole, 100)})
    if not budget:
        raise InputError(
            f"--budget: found {text!r:.40}; write a share or a size, such as 50% or 8MiB"
        )
    if budget >= whole:
        raise InputError(
            f"--budget: the cache already fits, with {format_bytes(whole)} at context "
            f"{model.shape.context:,}; lower the budget, or raise --context"
        )
    return float(budget)


def _families(model: ModelSpec) -> Iterator[list[Variant]]:
    """Yield each way to shrink the cache, as its variants from the largest to the smallest."""
    shape, mixer = model.shape, model.pattern[0]
    assert isinstance(mixer, AttentionSpec)
    full, kv_heads = 2 * mixer.kv_width(shape), mixer.kv_heads or shape.heads
    step = min(GROUP, full // 8)
    ranks = [
        {"name": f"rank-{n}", "kind": "low-rank", "rank": n} for n in range(full - step, 0, -step)
    ]
    step = max(1, shape.context // 32)
    windows = [
        {"name": f"window-{n}", "window": n, "sinks": SINKS}
        for n in range(shape.context - step, SINKS, -step)
    ]

    def packed(variants: list[Variant], form: str) -> list[Variant]:
        return [each | {"name": f"{each['name']}-{form}", "cache": form} for each in variants]

    for form in ("int8", "int4"):
        yield [{"name": form, "cache": form}, *packed(ranks, form)]
    yield ranks
    yield windows
    yield [{"name": "q-k=v"}, *packed([{"name": "q-k=v", "kind": "q-k=v"}], "int8")]
    groups = (n for n in range(kv_heads - 1, 0, -1) if kv_heads % n == 0)
    yield [{"name": f"gqa-{n}" if n > 1 else "mqa"} for n in groups]


def candidates(model: ModelSpec, budget: float) -> list[Variant | str]:
    """Return the released model, and the largest variant of each family that fits the budget."""
    found: list[Variant | str] = [RELEASED]
    for family in _families(model):
        if variant := next((v for v in family if _cache_bytes(model, v) <= budget), None):
            found.append(variant if len(variant) > 1 else variant["name"])
    if not found[1:]:
        raise InputError(
            f"--budget: no variant has a cache of only {format_bytes(budget)}; raise it"
        )
    # int8 costs almost nothing, so it is worth knowing about even where it just misses the budget.
    int8 = {"name": "int8", "cache": "int8"}
    if int8 not in found and _cache_bytes(model, int8) <= 1.1 * budget:
        found.insert(1, int8)
    return found

"""The candidates of `shrink`: the variants of a released model that some engine runs today."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import product
from typing import Any

from orchestrator.analysis.budgets import printed_as
from orchestrator.analysis.display import format_bytes
from orchestrator.sizing.engines import ENGINES
from orchestrator.units import BYTE_UNITS, read_amount
from workers.errors import InputError
from workers.spec.attention import AttentionSpec
from workers.spec.cache import CacheLayout
from workers.spec.model import ModelSpec

TRANSFORMERS = "transformers"
TITLES = {name: engine.title for name, engine in ENGINES.items()} | {TRANSFORMERS: TRANSFORMERS}
Variant = dict[str, Any]
# What a candidate may need besides a format. A model can refuse any of these.
BALANCING, CONVERSION, FITTING, EXACT_TOKENS, EVICTION = range(5)
# The bits of keys and of values that `qkvbench.Cache` is offered: alone, and beside eviction.
OWN_BITS = {"fit": "88 77 66 65 55 54 44 43 33 32 22", "int": "88 84 44 43 33"}
EVICTING_BITS = {"fit": "43 33 32 22", "int": "44"}
KEPT_32NDS = 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2  # of the context


def _model_type(model: ModelSpec) -> str:
    """The engines take every family that our own backend runs."""
    return model.hosted.model_type if model.hosted else ""


def _key_heads(model: ModelSpec) -> int | None:
    """Return the number of key heads, if we can merge them and `transformers` can load that."""
    mixer = model.pattern[0]
    if isinstance(mixer, AttentionSpec) and model.shape.style != "gpt2":
        return mixer.kv_heads or model.shape.heads
    return None


def _projections(model: ModelSpec) -> list[AttentionSpec]:
    """Return what decides the weights of attention. Only our own backend changes them."""
    layers = (each for each in model.mixers if isinstance(each, AttentionSpec) and not model.hosted)
    return [each.replace(window=None, sinks=None) for each in layers]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A variant of a released model, with its cache at one context."""

    name: str
    model: ModelSpec
    released: ModelSpec
    context: int
    stored_layout: CacheLayout | None = None
    """That of its run, if only a plug-in could compute it. A store's readers run no plug-in."""

    @cached_property
    def layout(self) -> CacheLayout:
        return self.stored_layout or self.model.cache_layout()

    @cached_property
    def cache_bytes(self) -> int:
        return self.layout.stored_bytes(self.context)

    @cached_property
    def needs(self) -> frozenset[int]:
        model, slots = self.model, self.layout.slots
        needed = {
            BALANCING: model.balanced,
            CONVERSION: _projections(model) != _projections(self.released),
            FITTING: self.layout.shared_bytes(),
            EXACT_TOKENS: any(slot.exact_rows for slot in slots),
            EVICTION: any(slot.budget for slot in slots),
        }
        return frozenset(name for name, is_needed in needed.items() if is_needed)

    @cached_property
    def engine(self) -> str | None:
        """The engine that runs it, if any does and its cache is smaller than the released one."""
        model, released = self.model, self.released
        if self.cache_bytes >= released.cache_layout().stored_bytes(self.context):
            return None
        only_rounds = model.replace(cache=None, balanced=False) == released
        for each in ENGINES.values() if only_rounds and self.needs <= {BALANCING} else ():
            if each.runs(self.layout, _model_type(released)):
                return each.name
        if not self.needs & {BALANCING, CONVERSION}:
            return TRANSFORMERS  # through `qkvbench.Cache`
        if model.cache or not (heads := _key_heads(model)):
            return None
        merged = [each.replace(kv_heads=heads) for each in released.mixers]
        return TRANSFORMERS if model.mixers == merged else None

    @cached_property
    def slowdown(self) -> str | None:
        return ENGINES[self.engine].slowdown(self.layout) if self.engine in ENGINES else None

    @property
    def fault(self) -> str | None:
        engine = ENGINES.get(self.engine or "")
        return engine.fault(self.layout, _model_type(self.released)) if engine else None

    @cached_property
    def bits(self) -> list[float]:
        """The bits of a number in each slot that has rows for tokens."""
        slots = (slot for slot in self.layout.slots if slot.can_be_packed)
        return [8 * slot.row_bytes(2) / (slot.heads * slot.width) for slot in slots]

    def covers(self, other: "Candidate") -> bool:
        """Whether it is larger than `other` and nowhere coarser, so that it should lose less."""
        if (self.needs ^ other.needs) - {EVICTION} or self.cache_bytes <= other.cache_bytes:
            return False
        pairs = zip(self.bits + self._rows, other.bits + other._rows, strict=True)
        return all(ours >= theirs for ours, theirs in pairs)

    @cached_property
    def _rows(self) -> list[int]:
        return [slot.rows(self.context) for slot in self.layout.slots]


def uncovered(candidates: Iterable[Candidate]) -> list[Candidate]:
    listed = list(candidates)
    return [each for each in listed if not any(other.covers(each) for other in listed)]


def _own_caches(released: ModelSpec) -> Iterator[Variant]:
    """Yield our own formats, with exact tokens at both ends, and the smaller ones with eviction."""
    context, slots = released.shape.context, released.cache_layout().slots
    rule = "h2o" if any(slot.name == "latent" for slot in slots) else "echo"  # It needs keys.
    exact = {"recent": min(64, max(2, context // 64)), "sinks": min(4, max(1, context // 64))}
    budgets = sorted({context * share // 32 for share in KEPT_32NDS}, reverse=True)
    for ladder, keeps in (OWN_BITS, [None]), (EVICTING_BITS, budgets):
        for family, listed in ladder.items():
            for bits, keep in product(listed.split(), keeps):
                keys, values = (family + each for each in bits)
                name = keys if keys == values else f"{keys}-{values}"
                cache = keys if keys == values else {"keys": keys, "values": values}
                named = {"name": f"{name}-keep-{keep}" if keep else f"{name}-recent"}
                yield (
                    named
                    | {"cache": cache}
                    | exact
                    | ({"keep": keep, "evict": rule} if keep else {})
                )


def offered_variants(released: ModelSpec, engine: str) -> Iterator[Variant]:
    """Yield all that an engine may run of this model, as a suite writes it."""
    if engine == TRANSFORMERS:
        heads = _key_heads(released) or 1
        yield from (
            {"name": f"gqa-{n}" if n > 1 else "mqa"} for n in range(1, heads) if not heads % n
        )
        yield from _own_caches(released)
        return
    for cache in ENGINES[engine].offers(released.cache_layout(), _model_type(released)):
        if isinstance(cache, str):
            plain: Variant = {"name": cache, "cache": cache}
        else:
            plain = {"name": f"{cache.keys}-{cache.values}", "cache": cache.model_dump()}
        yield plain
        yield plain | {"name": f"{plain['name']}-balanced", "balance": True}


def why_none(released: ModelSpec, engine: str) -> str:
    """Say why an engine has no smaller cache for this model, in a clause."""
    eight_bits = released.replace(cache="fp8" if engine == "vllm" else "q8_0").cache_layout()
    refusal = engine in ENGINES and ENGINES[engine].refusal(eight_bits, _model_type(released))
    return refusal or "the model caches no keys or values"


def read_budget(text: str, whole: int, candidates: Iterable[Candidate]) -> float:
    """Return a budget in bytes. A share is of `whole`, the released model's cache at 16 bits.

    A candidate's size or share, typed as it is printed, admits that candidate.
    """
    if not (budget := read_amount(text, {**BYTE_UNITS, "%": Fraction(whole, 100)})):
        raise InputError(f"found {text!r:.40}; write a share or a size, such as 50% or 8MiB")
    sizes = {each.cache_bytes for each in candidates}
    return max([float(budget), *printed_as(text, sizes, format_bytes, BYTE_UNITS, whole)])

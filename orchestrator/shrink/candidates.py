"""The candidates of `shrink`: the variants of a released model that some engine runs today."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from orchestrator.sizing.engines import ENGINES
from orchestrator.units import BYTE_UNITS, read_amount
from workers.errors import InputError
from workers.spec.attention import AttentionSpec
from workers.spec.cache import CacheLayout
from workers.spec.model import ModelSpec

TRANSFORMERS = "transformers"
TITLES = {name: engine.title for name, engine in ENGINES.items()} | {TRANSFORMERS: TRANSFORMERS}
Variant = dict[str, Any]


def _model_type(model: ModelSpec) -> str:
    """The engines take every family that our own backend runs."""
    return model.hosted.model_type if model.hosted else ""


def _key_heads(model: ModelSpec) -> int | None:
    """Return the number of key heads, if we can merge them and `transformers` can load that."""
    mixer = model.pattern[0]
    if isinstance(mixer, AttentionSpec) and model.shape.style != "gpt2":
        return mixer.kv_heads or model.shape.heads
    return None


@dataclass(frozen=True, eq=False)
class Candidate:
    """A variant of a released model, with its cache at one context."""

    name: str
    model: ModelSpec
    released: ModelSpec
    context: int

    @cached_property
    def layout(self) -> CacheLayout:
        return self.model.cache_layout()

    @cached_property
    def cache_bytes(self) -> int:
        return self.layout.stored_bytes(self.context)

    @cached_property
    def engine(self) -> str | None:
        """The engine that runs it, if any does and its cache is smaller than the released one."""
        model, released = self.model, self.released
        if self.cache_bytes >= released.cache_layout().stored_bytes(self.context):
            return None
        if model.replace(cache=None, balanced=False) == released:
            running = (e for e in ENGINES.values() if e.runs(self.layout, _model_type(released)))
            return next((each.name for each in running), None)
        if model.cache or not (heads := _key_heads(model)):
            return None
        merged = [each.replace(kv_heads=heads) for each in released.mixers]
        return TRANSFORMERS if model.mixers == merged else None

    @cached_property
    def slowdown(self) -> str | None:
        return ENGINES[self.engine].slowdown(self.layout) if self.engine in ENGINES else None

    @cached_property
    def bits(self) -> list[float]:
        """The bits of a number in each slot that has rows for tokens."""
        slots = (slot for slot in self.layout.slots if slot.can_be_packed)
        return [8 * slot.row_bytes(2) / (slot.heads * slot.width) for slot in slots]

    def covers(self, other: "Candidate") -> bool:
        """Whether it is larger than `other` and nowhere coarser, so that it should lose less."""
        if self.model.balanced != other.model.balanced or self.cache_bytes <= other.cache_bytes:
            return False
        return all(ours >= theirs for ours, theirs in zip(self.bits, other.bits, strict=True))


def uncovered(candidates: Iterable[Candidate]) -> list[Candidate]:
    listed = list(candidates)
    return [each for each in listed if not any(other.covers(each) for other in listed)]


def offered_variants(released: ModelSpec, engine: str) -> Iterator[Variant]:
    """Yield all that an engine may run of this model, as a suite writes it."""
    if engine == TRANSFORMERS:
        heads = _key_heads(released) or 1
        yield from (
            {"name": f"gqa-{n}" if n > 1 else "mqa"} for n in range(1, heads) if not heads % n
        )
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
    if engine == TRANSFORMERS:
        return "all that we can save for it is fewer key heads, and this model's cannot be merged"
    eight_bits = released.replace(cache="fp8" if engine == "vllm" else "q8_0").cache_layout()
    refusal = ENGINES[engine].refusal(eight_bits, _model_type(released))
    return refusal or "the model caches no keys or values"


def read_budget(text: str, whole: int) -> float:
    """Return a budget in bytes. A share is of `whole`, the released model's cache at 16 bits."""
    if not (budget := read_amount(text, {**BYTE_UNITS, "%": Fraction(whole, 100)})):
        raise InputError(f"found {text!r:.40}; write a share or a size, such as 50% or 8MiB")
    return float(budget)

"""Prepares the checks of a plug-in's format or rule, which are the same for either backend."""

from collections.abc import Iterator
from dataclasses import dataclass

from workers.spec.attention import AttentionSpec
from workers.spec.cache import Budget
from workers.spec.method import CacheMethod, Method
from workers.spec.model import ModelSpec
from workers.spec.plugin_methods import MethodName
from workers.spec.shape import Shape

SMALL_BUDGET = {"keep": 16, "every": 4, "sinks": 2, "spare": 3}
# What to mend, by check.
FORMAT_ADVICE = {
    "causality": "`encode` and `decode` must treat each row alone, along the last dimension",
    "hidden state": "all that `decode` needs must lie in the bytes that `encode` returns",
    "packed decoding": "a row's bytes may depend on nothing but that row",
}
RULE_ADVICE = {
    "causality": "`score` and `observe` must treat each sequence alone, and draw no random numbers",
    "hidden state": "keep all that it remembers in `row_state` and `head_state`",
    "cached decoding": "`observe` must give the same state however the queries are split",
}


@dataclass(frozen=True)
class Trial:
    """A small attention model that has one of a plug-in's methods, and nothing else."""

    name: str
    model: ModelSpec
    advice: dict[str, str]
    widths: tuple[int, ...] = ()
    """Those of the rows that a format packs in the user's model."""


def shortened(method: Method | None) -> Method | None:
    """Return a method that packs and evicts within the short text of a check."""
    if not isinstance(method, CacheMethod):
        return method
    return method.replace(
        recent=min(method.recent, SMALL_BUDGET["spare"]),
        sinks=min(method.sinks, SMALL_BUDGET["sinks"]),
        budget=method.budget and method.budget.replace(**SMALL_BUDGET),
    )


def _attention(method: Method, head_dim: int) -> ModelSpec:
    sizes = {"layers": 2, "width": 32, "heads": 4, "ffn": 32, "context": 64, "vocab": 64}
    shape = Shape.parse(sizes | {"head_dim": head_dim, "style": "llama"})
    return ModelSpec.of(shape, [AttentionSpec(kv_heads=2)]).replace(cache=method)


def trials(spec: ModelSpec) -> Iterator[Trial]:
    """Yield a trial for each format and rule that the model takes from a plug-in."""
    slots = spec.cache_layout().slots
    for name in dict.fromkeys(e.format for e in slots if isinstance(e.format, MethodName)):
        widths = tuple({slot.width for slot in slots if slot.format == name})
        yield Trial(name, _attention(name, widths[0] * (1 + widths[0] % 2)), FORMAT_ADVICE, widths)
    if isinstance(method := spec.cache, CacheMethod) and isinstance(method.rule, MethodName):
        assert method.budget
        budget = Budget.parse(SMALL_BUDGET | {"settings": method.budget.settings})
        alone = CacheMethod(rule=method.rule, budget=budget)
        yield Trial(method.rule, _attention(alone, 16), RULE_ADVICE)

"""A variant's *method* is all that it does to the cache alone: formats, exact tokens and eviction.

A model trains without its method, and is scored and timed with it.
"""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, field_validator

from workers.cache.eviction import DEFAULT_RULE, rule_named
from workers.cache.formats import format_named
from workers.errors import InputError, located
from workers.spec.base import Size, Spec, Whole, is_none
from workers.spec.cache import Budget, Slot
from workers.spec.plugin_methods import FormatName, MethodName, RuleName, format_name

Tokens = Annotated[Whole, Field(le=2**24)]
LayerFormats = FormatName | tuple[FormatName | None, ...] | None
"""One format for all layers, or a list that repeats over them. None leaves the rows unpacked."""


def runs_in_words(labels: list[str]) -> str:
    """Name the layers of the pattern, or every layer if its last repeat is cut short."""
    depth = len(labels)
    period = next(n for n in range(1, depth + 1) if labels[:n] * (depth // n) == labels)
    runs = [(len(list(run)), label) for label, run in groupby(labels[:period])]
    return ", ".join(f"{n}×{label}" if n > 1 else label for n, label in runs)


class CacheFormats(Spec):
    """The formats of the keys, and those of the values."""

    keys: LayerFormats = None
    values: LayerFormats = None

    @field_validator("keys", "values", mode="before")
    @classmethod
    def _read_list(cls, value: object) -> LayerFormats:
        """A list of equal formats becomes their one name, so that equal models have equal specs."""
        listed = value if isinstance(value, list | tuple) else [value]
        if not listed:
            raise ValueError("the list is empty; write a format for each layer, as in [none, fp8]")
        names = tuple(None if is_none(each) else format_name(each) for each in listed)
        return names if len(set(names)) > 1 else names[0]

    def __str__(self) -> str:
        keys, values = (
            f"[{runs_in_words([name or 'none' for name in each])}]" if type(each) is tuple else each
            for each in (self.keys, self.values)
        )
        if keys == values:
            return f"{keys} by layer"
        return ", ".join(f"{e} {name}" for name, e in (("keys", keys), ("values", values)) if e)


class CacheMethod(Spec):
    """A method that is more than its formats."""

    formats: FormatName | CacheFormats | None = None
    recent: int = 0
    """How many of the newest tokens stay in 16 bits."""
    sinks: int = 0
    """How many of the first tokens do."""
    rule: RuleName | None = None
    budget: Budget | None = None

    def applied(self, slot: Slot, is_packed: bool) -> Slot:
        """Give a slot its budget and, if its layer packs any rows, its exact tokens."""
        if is_packed:
            recent = min(self.recent, slot.limit - slot.sinks) if slot.limit else self.recent
            sinks = max(self.sinks, slot.sinks if self.recent else 0)
            slot = slot.replace(recent=recent, exact_sinks=sinks)
        if not self.budget or 0 < (slot.most_rows or 0) <= self.budget.keep:
            return slot
        rule = rule_named(self.rule)
        budget = self.budget.replace(
            sinks=max(self.budget.sinks, slot.sinks),
            rule=self.rule,
            row_state=rule.row_state,
            head_state=rule.head_state(slot.width),
        )
        return slot.replace(budget=budget)

    def __str__(self) -> str:
        words = [str(self.formats)] if self.formats else []
        exact = {"last": self.recent, "first": self.sinks}
        if ends := " and ".join(f"{end} {count}" for end, count in exact.items() if count):
            words.append(f"{ends} exact")
        if budget := self.budget:
            usual = _budget(self.rule, budget.keep, self.recent, self.sinks)
            unusual = json.loads(budget.settings) | {
                key: getattr(budget, key)
                for key in ("every", "sinks", "spare")
                if getattr(budget, key) != getattr(usual, key)
            }
            details = ", ".join(f"{key} {value}" for key, value in unusual.items())
            words.append(
                f"keep {budget.keep} by {self.rule}" + (f" ({details})" if details else "")
            )
        return ", ".join(words)


Method = FormatName | CacheFormats | CacheMethod
"""A method in its simplest form, so that equal models have equal specs."""


def in_formats(slots: Iterable[Slot], method: Method | None, layer: int = 0) -> tuple[Slot, ...]:
    """Apply a method to each of a layer's slots that has rows for tokens.

    A latent counts as keys, and a borrowed slot has the format of the layer that stores it.
    """
    if method is None:
        return tuple(slots)
    cache = method.formats if isinstance(method, CacheMethod) else method
    keys, values = (cache.keys, cache.values) if isinstance(cache, CacheFormats) else (cache, cache)

    def packed(slot: Slot) -> Slot:
        named = values if slot.name == "value" else keys
        names = named if isinstance(named, tuple) else (named,)
        name = names[(layer - slot.layers_back) % len(names)]
        own = format_named(name).row_bytes(slot.width) if isinstance(name, MethodName) else None
        return slot.replace(format=name, plugin_bytes=own)

    slots = tuple(packed(slot) if slot.can_be_packed else slot for slot in slots)
    if not isinstance(method, CacheMethod):
        return slots
    is_packed = any(slot.format for slot in slots)
    return tuple(method.applied(slot, is_packed) if slot.holds_tokens else slot for slot in slots)


def with_method(layers: str, method: Method | None) -> str:
    """Add a method to the layers in words, as in "30×full in int4"."""
    if isinstance(method, CacheMethod) and not method.formats:
        return f"{layers}, {method}"
    return f"{layers} in {method}" if method else layers


def _budget(rule: str | None, keep: int, recent: int, sinks: int) -> Budget:
    """Return the default budget beside so many exact tokens."""
    every, spare = max(1, min(32, keep // 8)), int(keep * rule_named(rule).spared)
    sinks = sinks or min(4, keep // 8)
    return Budget(keep=keep, every=every, sinks=sinks, spare=max(recent, spare))


class Evict(BaseModel):
    """An eviction rule. Any other key is one of the rule's own settings."""

    model_config = ConfigDict(extra="allow", frozen=True)
    name: RuleName
    spare: Tokens | None = None
    """How many of the newest tokens are never evicted."""


class MethodKeys(Spec):
    """The keys of a variant that give its method."""

    cache: FormatName | CacheFormats | None = None
    recent: Tokens | None = None
    sinks: Tokens | None = None
    keep: Size | None = None
    evict: Evict | None = None
    every: Size | None = None

    @field_validator("cache", mode="before", json_schema_input_type=LayerFormats | CacheFormats)
    @classmethod
    def _read_formats(cls, value: object) -> object:
        """Equal formats become their one name, so that equal models have equal specs."""
        if isinstance(value, list | tuple):
            value = {"keys": value, "values": value}
        if not isinstance(value, Mapping):
            return TypeAdapter(FormatName | None).validate_python(value)
        formats = CacheFormats.model_validate(value)
        is_one = formats.keys == formats.values and not isinstance(formats.keys, tuple)
        return formats.keys if is_one else formats

    @field_validator("evict", mode="before", json_schema_input_type=RuleName | Evict | None)
    @classmethod
    def _read_rule(cls, value: object) -> object:
        if isinstance(value, Mapping) or is_none(value):
            return value
        return {"name": rule_named(value).name}

    def method(self, has_window: bool) -> Method | None:
        """Beside a window, `sinks` are the window's, and are exact only if `recent` is written."""
        if not self.keep and (self.evict or self.every):
            key = "evict" if self.evict else "every"
            raise InputError(
                f"{key}: nothing is evicted without a budget; add `keep`, as in keep: 256"
            )
        if self.recent is not None and not (self.cache or self.keep):
            raise InputError(
                "recent: these tokens stay in 16 bits while the others are packed or evicted; "
                "add a format, as in cache: int4, or `keep`"
            )
        recent = sinks = 0
        if self.cache and not (has_window and self.recent is None):
            recent, sinks = self.recent or 0, self.sinks or 0
        exact = CacheMethod(formats=self.cache, recent=recent, sinks=sinks)
        if not self.keep:
            return exact if recent or sinks else self.cache
        evict = self.evict or Evict(name=DEFAULT_RULE)
        if evict.spare is not None and evict.spare < (self.recent or 0):
            raise InputError(
                f"evict: spare is {evict.spare}, but recent tokens are never evicted; "
                f"raise it to {self.recent}"
            )
        spare = evict.spare if self.cache or evict.spare is not None else self.recent
        written = {"every": self.every, "sinks": self.sinks, "spare": spare}
        budget = _budget(evict.name, self.keep, recent, sinks).replace(
            **{key: value for key, value in written.items() if value is not None},
            settings=_settings(evict),
        )
        return exact.replace(rule=evict.name, budget=budget)


def _settings(evict: Evict) -> str:
    """Return those of a rule's settings that are not its defaults, as JSON."""
    rule, written = rule_named(evict.name), evict.model_extra or {}
    with located("evict"):
        changed = rule.with_settings(written)
    own = {key: getattr(changed, key) for key in written}
    unusual = {key: value for key, value in own.items() if value != getattr(rule, key, None)}
    return json.dumps(unusual, sort_keys=True)

"""`match: cache`: sizes a variant's free setting to the baseline's cache.

A number that the user wrote is never changed. The free setting is the one written as `match`, or
else `keep` beside `evict`, or else the one that the variant's kind names.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from statistics import mode

from orchestrator.suite.match import NOTHING_CHOSEN, cache_gap
from workers.errors import InputError, UnsuitedError
from workers.spec.base import is_none
from workers.spec.design import Change, Design
from workers.spec.variants import Catalogue, Variant

MARK = "match"
FREE_SETTINGS = {"swa": "window", "low-rank": "rank"}  # these two kinds share one spec class
SIZES = [2**power for power in range(25)]
WIDEST_GAP = 128  # between two allowed sizes, such as the widths that fill a format's blocks

Apply = Callable[[Design], Variant]
"""Applies a design to one scale's shape, or to its released model."""


@dataclass(frozen=True)
class Sized:
    """A variant at one scale, with what `match: cache` made of it."""

    variant: Variant
    chosen: str | None = None
    """The setting that was chosen, such as "latent: 56"."""
    remark: str = ""
    is_matched: bool = True


def cache_bytes(variant: Variant) -> int:
    return variant.model.cache_layout().stored_bytes(variant.model.shape.context)


def marked_keys(entry: object) -> Iterator[str]:
    """Yield the keys that are written as `match`, in the variant and in its `layers`."""
    for key, value in entry.items() if isinstance(entry, Mapping) else ():
        if key == "layers" and isinstance(value, list):
            yield from (each for layer in value for each in marked_keys(layer))
        elif key not in ("name", "kind") and str(value).lower() == MARK:
            yield key


def _with_marks_as(size: int, entry: object) -> object:
    if not isinstance(entry, Mapping):
        return entry
    filled = {**entry, **dict.fromkeys(marked_keys({**entry, "layers": None}), size)}
    if isinstance(layers := entry.get("layers"), list):
        filled["layers"] = [_with_marks_as(size, layer) for layer in layers]
    return filled


def _free_setting(change: Change) -> str | None:
    if "free_setting" in change.spec.model_fields:
        raise InputError('in the plug-in, write `free_setting = "..."` without a type')
    return FREE_SETTINGS.get(change.kind) or change.spec.free_setting


def _open_setting(change: Change) -> str | None:
    """Return the layer's free setting, unless a number is written for it."""
    key = _free_setting(change)
    return key if key and change.settings.get(key) in (None, "half") else None


def _with_open_settings_as(size: int, design: Design) -> Design:
    def filled(change: Change) -> Change:
        key = _open_setting(change)
        return replace(change, settings={**change.settings, key: size}) if key else change

    return replace(design, pattern=tuple(map(filled, design.pattern)))


def largest_within(target: int, bytes_of: Callable[[int], int]) -> int:
    """Return the largest size whose cache is at most `target`, or else the smallest size.

    `bytes_of` refuses some sizes: small ones, large ones, and some in between. A cache may stop
    growing, as a window's does at the context, and then the size goes no further.
    """
    refusals: list[str] = []

    @cache
    def bytes_at(size: int) -> int:
        try:
            return bytes_of(size)
        except UnsuitedError:
            raise
        except InputError as error:
            refusals.append(str(error))
            return 0

    if not (known := next(filter(bytes_at, [*range(1, WIDEST_GAP), *SIZES]), 0)):
        raise InputError(mode(refusals))  # the one that does not depend on the size

    def allowed(size: int) -> int:
        """Return the nearest allowed size that is no larger, or 0."""
        return next(filter(bytes_at, range(size, max(0, size - WIDEST_GAP), -1)), 0)

    def first_beyond(limit: int) -> int:
        def is_beyond(size: int) -> bool:
            return bytes_at(near) > limit if (near := allowed(size)) else size > known

        top = next(filter(is_beyond, SIZES), SIZES[-1] + 1)
        return bisect_left(range(top), True, 1, key=is_beyond)

    if first_beyond(bytes_at(first_beyond(0))) > SIZES[-1]:
        raise InputError("match: its cache is the same at every size, so write a number")
    if (beyond := first_beyond(target)) > SIZES[-1]:
        return first_beyond(bytes_at(allowed(SIZES[-1])) - 1)
    return allowed(beyond - 1) or beyond


@dataclass(frozen=True)
class Matcher:
    catalogue: Catalogue
    apply: Apply
    baseline: Variant

    def sized(self, entry: object) -> Sized:
        if isinstance(entry, Mapping) and not is_none(entry.get("evict")):
            entry = entry if any(marked_keys(entry)) else {"keep": MARK, **entry}
        if keys := set(marked_keys(entry)):
            return self._chosen(keys, lambda n: self.catalogue.design(_with_marks_as(n, entry)))
        design = self.catalogue.design(entry)
        if keys := set(filter(None, map(_open_setting, design.pattern))):
            return self._chosen(keys, lambda n: _with_open_settings_as(n, design), design)
        written = [*filter(None, map(_free_setting, design.pattern))]
        if isinstance(entry, Mapping):
            written = [key for key in ("keep", "window", "rank") if key in entry] + written
        why = f"write `{written[0]}: {MARK}` to size it" if written else "it has no free setting"
        return self._judged(self.apply(design), NOTHING_CHOSEN, why)

    def _chosen(
        self, keys: set[str], design_at: Callable[[int], Design], default: Design | None = None
    ) -> Sized:
        key, *others = sorted(keys)
        if others:
            raise InputError(
                f"match: both {key} and {others[0]} are free; write a number for one of them"
            )
        target = cache_bytes(self.baseline)
        size = largest_within(target, lambda n: cache_bytes(self.apply(design_at(n))))
        variant, chosen = self.apply(design_at(size)), f"{key}: {size}"
        if cache_bytes(variant) > target and default:
            why = f"even {chosen} is too large, so it keeps its default"
            return self._judged(self.apply(default), NOTHING_CHOSEN, why)
        why = "is the smallest" if cache_bytes(variant) > target else "is the nearest that fits"
        return self._judged(variant, chosen, f"{chosen} {why}")

    def _judged(self, variant: Variant, chosen: str, why_not: str) -> Sized:
        own, target, baseline = cache_bytes(variant), cache_bytes(self.baseline), self.baseline.name
        if own != target:
            remark = f"not matched, its cache is {cache_gap(own, target, baseline)}; {why_not}"
            return Sized(variant, chosen, remark, is_matched=False)
        remark = "" if chosen == NOTHING_CHOSEN else f"{chosen} gives the cache of {baseline}"
        return Sized(variant, chosen, remark)

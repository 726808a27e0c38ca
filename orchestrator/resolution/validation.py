"""Checks a suite's variants before any data is fetched or prepared, which can take hours."""

from collections.abc import Callable, Collection, Iterable
from functools import partial

from orchestrator.resolution.matching import MARK, Apply, Matcher, Sized, cache_bytes, marked_keys
from orchestrator.resolution.plugins import suite_catalogue
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.match import NOTHING_CHOSEN
from orchestrator.suite.settings import Scale, Suite, check_label
from workers.errors import InputError, UnsuitedError, located, suggest
from workers.spec.data import BYTES_VOCAB
from workers.spec.variants import Catalogue, canonical_name, variant_name

PLACEHOLDER_CONTEXT = 128  # for a scale with no context, until its task sets one


def check_variants(file: SuiteFile) -> tuple[Catalogue, str]:
    """Make the checks that need no data, and return the catalogue and the baseline's name."""
    suite, names = file.suite, dict[str, str]()
    catalogue = suite_catalogue(file)
    for index, entry in enumerate(suite.variants):
        with located(f"variants[{index}]"):
            name = check_label(variant_name(entry))
            if name.lower() in names:
                raise InputError(f"{name} is listed twice; remove or rename one")
        names[name.lower()] = name
    for label, scale in suite.scales.items():
        with located(f"scales.{label}.variants"):
            _require_listed(map(canonical_name, scale.variants or ()), names.values(), str.lower)
        with located(f"scales.{label}.tasks"):
            _require_listed(scale.tasks or (), suite.tasks or (), str)
    baseline = canonical_name(suite.baseline or next(iter(names.values())))
    if "baseline" in suite.model_fields_set and not suite.baseline:  # a variant may be named none
        baseline = names.get("none", baseline)
    if baseline.lower() not in names:
        way_out = suggest(baseline, names.values())
        raise InputError(f'baseline: "{baseline}" is not among the variants; {way_out}')
    baseline = names[baseline.lower()]
    for label, scale in suite.scales.items():
        if isinstance(scale, Scale):  # a released model is checked once its config is read
            apply = partial(catalogue.resolve, shape=scale.shape(BYTES_VOCAB, PLACEHOLDER_CONTEXT))
            apply_variants(suite, catalogue, baseline, label, apply)
    return catalogue, baseline


def _require_listed(
    chosen: Iterable[str], listed: Collection[str], fold: Callable[[str], str]
) -> None:
    for name in chosen:
        if fold(name) not in map(fold, listed):
            way_out = suggest(name, listed) if listed else "add it there"
            raise InputError(f'the suite lists no "{name}"; {way_out}')


def variants_at(suite: Suite, scale: str) -> list[tuple[int, object]]:
    """Return the variants that run at a scale, each with its index in the suite's list."""
    chosen = {canonical_name(name).lower() for name in suite.scales[scale].variants or ()}
    return [
        (index, entry)
        for index, entry in enumerate(suite.variants)
        if not chosen or variant_name(entry).lower() in chosen
    ]


def apply_variants(
    suite: Suite, catalogue: Catalogue, baseline: str, scale: str, apply: Apply
) -> tuple[list[Sized], dict[str, UnsuitedError]]:
    """Return a scale's variants, which `match: cache` has sized, and those that do not suit it."""
    listed, matcher = variants_at(suite, scale), None
    applied: dict[int, Sized] = {}
    unsuited: dict[str, UnsuitedError] = {}
    for index, entry in sorted(listed, key=lambda each: variant_name(each[1]) != baseline):
        name = variant_name(entry)
        try:
            with located(f'variants[{index}] at scale "{scale}"'):
                if matcher:
                    applied[index] = matcher.sized(entry)
                    continue
                _refuse_marks(entry, suite, name == baseline)
                variant = apply(catalogue.design(entry))
                if suite.matches("cache") and name == baseline and cache_bytes(variant):
                    matcher = Matcher(catalogue, apply, variant)
                applied[index] = Sized(variant, NOTHING_CHOSEN if matcher else None)
        except UnsuitedError as error:
            unsuited[name] = error
    return [applied[index] for index in sorted(applied)], unsuited


def _refuse_marks(entry: object, suite: Suite, is_baseline: bool) -> None:
    """Refuse a setting that is written as `match`, where there is no cache to size it to."""
    for key in marked_keys(entry):
        if suite.matches("cache") and not is_baseline:
            raise UnsuitedError(f"`{key}: {MARK}` needs the baseline's cache, which is not here")
        if suite.matches("cache"):
            raise InputError(f"{key}: the baseline sets the cache for the others; write a number")
        if not suite.plugins:  # a plug-in's setting may take that word
            raise InputError(f"{key}: `{MARK}` needs the suite's key `match: cache`; add it")

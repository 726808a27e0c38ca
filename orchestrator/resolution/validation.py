"""Checks a suite's variants before any data is fetched or prepared, which can take hours."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from orchestrator.resolution.plugins import suite_catalogue
from orchestrator.suite.loading import SuiteFile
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
        if not isinstance(scale, Scale):  # a released model is checked once its config is read
            continue
        for index, entry in variants_at(suite, label):
            with suppress(UnsuitedError), located(f'variants[{index}] at scale "{label}"'):
                catalogue.resolve(entry, scale.shape(BYTES_VOCAB, PLACEHOLDER_CONTEXT))
    baseline = canonical_name(suite.baseline or next(iter(names.values())))
    if "baseline" in suite.model_fields_set and not suite.baseline:  # a variant may be named none
        baseline = names.get("none", baseline)
    if baseline.lower() not in names:
        way_out = suggest(baseline, names.values())
        raise InputError(f'baseline: "{baseline}" is not among the variants; {way_out}')
    return catalogue, names[baseline.lower()]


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

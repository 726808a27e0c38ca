"""The `check` command."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qkvbench.cli.options import Form
from qkvbench.output.formats import Format, print_records, say
from workers.data.paths import expand_home
from workers.errors import InputError, located, suggest

if TYPE_CHECKING:
    from workers.model.checks import Finding
    from workers.spec.shape import Shape
    from workers.spec.variants import Catalogue, Variant

# Deep enough for the pattern of every hybrid.
SCALE = {"layers": 8, "width": 64, "heads": 8, "head_dim": 16, "context": 64}


def _named(wanted: str, plugins: list[Path]) -> tuple["Catalogue", list["Variant"]]:
    """`wanted` is a name, a YAML mapping, or a plug-in's file for all that it defines."""
    from orchestrator.resolution.plugins import load_catalogue
    from orchestrator.suite.settings import Scale
    from orchestrator.suite.yaml_parser import parse_yaml
    from workers.cache.eviction import Eviction
    from workers.spec.data import BYTES_VOCAB

    shape = Scale.parse(SCALE).shape(BYTES_VOCAB)
    if wanted.endswith(".py"):
        catalogue = load_catalogue([expand_home(wanted)])
        if not catalogue.plugins:  # a format is usually written for rows as wide as a real head
            shape = shape.replace(head_dim=64)
        entries: list[object] = [*catalogue.plugins]
        for name, method in catalogue.methods.items():
            is_rule = isinstance(method, Eviction)
            entries.append({"name": name, "keep": 16, "evict": name} if is_rule else name)
        return catalogue, [catalogue.resolve(entry, shape) for entry in entries]
    catalogue, entry = load_catalogue(map(expand_home, plugins)), parse_yaml(wanted)
    entry = {"name": "variant"} | entry if isinstance(entry, dict) else entry
    return catalogue, [catalogue.resolve(entry, shape)]


def _from_suite(wanted: str, path: Path) -> list[tuple[str, tuple["Finding", ...]]]:
    """Check a suite's variant at each of its scales."""
    from orchestrator.resolution.released_model import open_config, with_weights
    from orchestrator.resolution.validation import apply_variants, check_variants, variants_at
    from orchestrator.suite.loading import load_suite
    from orchestrator.suite.settings import Scale
    from workers.conversion.targets import released_variant
    from workers.data.source import Request
    from workers.model.checks import check_methods
    from workers.spec.data import BYTES_VOCAB
    from workers.spec.variants import canonical_name, variant_name
    from workers.weights.checking import check_hosted

    file, name, found = load_suite(path), canonical_name(wanted).lower(), []
    with located(path):
        catalogue, baseline = check_variants(file)
        entries = {variant_name(entry).lower(): entry for entry in file.suite.variants}
        if name not in entries:
            raise InputError(f'variants: there is no "{name}"; {suggest(name, entries)}')
        for label, scale in file.suite.scales.items():
            if entries[name] not in dict(variants_at(file.suite, label)).values():
                continue
            if isinstance(scale, Scale):
                apply = partial(catalogue.resolve, shape=scale.shape(BYTES_VOCAB, SCALE["context"]))
            else:
                request = Request(file.path.parent, announce=say)
                released = open_config(scale.model, scale.context, request, scale.backend)
                apply = partial(released_variant, released=released.config.model)
            sized, _ = apply_variants(file.suite, catalogue, baseline, label, apply)
            for variant in (each.variant for each in sized if each.variant.name.lower() == name):
                if variant.model.hosted and (files := with_weights(released, request)[0].files):
                    own = check_methods(variant.model)
                    found.append((variant.name, own + check_hosted(variant.model, files)))
                else:
                    found.append(_check(variant, None))
        if not found:
            raise InputError(f"{name} is no decoder at any of its scales, so it cannot be checked")
    return found


def _patterns_with(kind: str, catalogue: "Catalogue", shape: "Shape") -> list["Variant"]:
    """Return `kind` after and before each other kind of its file, and then all of them in order."""
    source = catalogue.plugins.get(kind)
    kinds = [each for each, own in catalogue.plugins.items() if own == source]
    pairs = [pair for k in kinds if k != kind for pair in ([k, kind], [kind, k])]
    patterns = [*pairs, kinds] if 2 < len(kinds) <= shape.layers else pairs
    return [catalogue.resolve({"name": ", ".join(p), "layers": p}, shape) for p in patterns]


def _check(variant: "Variant", catalogue: "Catalogue | None") -> tuple[str, tuple["Finding", ...]]:
    """Check a variant. A kind that fails alone may be half of a pair, so its partners are tried."""
    from workers.devices.hardware import local_hardware
    from workers.model.checks import check_methods, check_model, failed

    device = local_hardware("auto").device
    if (own := check_methods(variant.model, device)) and not variant.model.has_plugin:
        return variant.name, own
    name, findings = variant.name, check_model(variant.model, device)
    for pattern in _patterns_with(name, catalogue, variant.model.shape) if catalogue else ():
        if failed(findings):
            found = check_model(pattern.model, device)
            if len(failed(found)) < len(failed(findings)):
                name, findings = pattern.name, found
    if name != variant.name:
        say(f"{variant.name} does not work alone, so it was checked as `layers: [{name}]`.")
    return name, own + findings


def check(
    variant: Annotated[str, typer.Argument(help="A name, a YAML mapping, or a plug-in's file.")],
    plugin: Annotated[list[Path] | None, typer.Option(help="A plug-in that it needs.")] = None,
    suite: Annotated[Path | None, typer.Option(help="Take it from this suite.")] = None,
    form: Form = Format.TABLE,
) -> None:
    """Test a variant's causality, cache, decoding and gradients."""
    if suite:
        checked = _from_suite(variant, suite)
    else:
        catalogue, variants = _named(variant, plugin or [])
        checked = list(dict(_check(each, catalogue) for each in variants).items())
    rows = [{"variant": name} | asdict(each) for name, findings in checked for each in findings]
    print_records(rows, form)
    if any(row["passed"] is False for row in rows):
        raise typer.Exit(1)

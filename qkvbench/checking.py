"""Finding the models that `check` is asked about."""

from pathlib import Path

from orchestrator.entries import check_variants, load_catalogue
from orchestrator.suite import Scale, load_suite
from orchestrator.yaml_text import parse_yaml
from workers.errors import InputError, located, suggest
from workers.spec.data import BYTES_VOCAB
from workers.spec.variants import Variant, canonical_name, variant_name

# Deep enough for every preset's pattern.
SCALE = Scale(layers=8, width=64, heads=8, head_dim=16, context=64)


def variants_to_check(wanted: str, plugins: list[Path], suite: Path | None) -> list[Variant]:
    """`wanted` is a name, a YAML mapping, or a plug-in's file for all that it defines."""
    if suite:
        return _from_suite(canonical_name(wanted).lower(), suite)
    shape = SCALE.shape(BYTES_VOCAB)
    if wanted.endswith(".py"):
        catalogue = load_catalogue([Path(wanted)])
        return [catalogue.resolve(kind, shape) for kind in catalogue.plugin_sources]
    entry = parse_yaml(wanted)
    entry = {"name": "variant"} | entry if isinstance(entry, dict) else entry
    return [load_catalogue(plugins).resolve(entry, shape)]


def _from_suite(name: str, path: Path) -> list[Variant]:
    file = load_suite(path)
    with located(path):
        catalogue, _ = check_variants(file)
        entries = {variant_name(entry).lower(): entry for entry in file.suite.variants}
        if name not in entries:
            raise InputError(f'variants: there is no "{name}"; {suggest(name, entries)}')
        shapes = (scale.shape(BYTES_VOCAB, SCALE.context) for scale in file.suite.scales.values())
        return [catalogue.resolve(entries[name], shape) for shape in shapes]

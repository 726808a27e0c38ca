"""Finds what a stored run read, its released model and its corpus, in this machine's data cache."""

from collections.abc import Iterator
from contextlib import suppress

from orchestrator.resolution.released_model import open_config, with_weights
from workers.data.arrays import Prepared, cache_root, is_prepared
from workers.data.source import Request
from workers.errors import InputError, located
from workers.released.files import holds_weights
from workers.released.pretrained import CONFIG_FILE
from workers.spec.data import LanguageData
from workers.spec.jobs import ReleasedWeights


def _entries() -> Iterator[Prepared]:
    keys = (path.name for path in cache_root().glob("*") if not path.suffix)  # and no drafts
    for key in filter(is_prepared, keys):
        with suppress(OSError):  # not every entry holds arrays
            yield Prepared(key)


def released_files(weights: ReleasedWeights) -> Prepared:
    """Return a released model's files, which are fetched again if this machine lacks them."""
    if is_prepared(weights.files) and CONFIG_FILE in (files := Prepared(weights.files)):
        return files
    model = weights.model
    # A run of format 0003 names an entry in an earlier layout, and its folder may have moved since.
    for entry in _entries():
        if holds_weights(entry, model, weights.fingerprint):
            return entry
    with located(f"its model {weights.location} must be read again"):
        config = open_config(weights.location, model.shape.context, Request(), model.backend)
        found, _ = with_weights(config, Request())
        if not (found.files and found.weights and found.weights.fingerprint == weights.fingerprint):
            raise InputError("its weights are no longer those that were scored")
    return found.files


def cached_corpus(corpus: LanguageData) -> Prepared | None:
    """Return the prepared corpus with this training split, if the data cache still has it."""
    for entry in _entries():
        if corpus.fingerprint in map(entry.facts.get, ("fingerprint", "training_fingerprint")):
            return entry
    return None

"""Writes the model of a stored run as a folder that `transformers` loads."""

import json
from contextlib import suppress
from pathlib import Path

from orchestrator.models.data_cache import released_files
from orchestrator.models.loading import StoredModel
from orchestrator.resolution.model_tokens import GENERATION_FILE
from workers.cache.formats import format_named
from workers.conversion.balance import fold, stored_dtype
from workers.data.hub import model_file
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import Request
from workers.data.tokens import MODEL_TOKENIZER_FILES, TOKENIZER_FILE
from workers.devices.hardware import local_hardware
from workers.errors import InputError, located
from workers.model.decoder import Decoder
from workers.released.files import Checkpoint
from workers.released.pretrained import CONFIG_FILE, read_pretrained
from workers.released.saving import (
    expressed,
    require_new_folder,
    save_model,
    save_released,
    tokenizer_files,
)
from workers.spec.base import digest
from workers.spec.jobs import ReleasedWeights
from workers.spec.method import CacheMethod
from workers.spec.model import ModelSpec
from workers.spec.plugin_methods import plugins_in
from workers.weights.building import ModelBuilder


def save_run(
    run: StoredModel, folder: Path, storage: str | None = None, tokenizer: str | None = None
) -> str | None:
    """Write the folder. Return a warning if the model's cache is larger there."""
    job, context = run.job, run.job.context
    model = job.model.replace(cache=None, balanced=False)
    require_new_folder(folder)
    if job.calibration:
        run.announce("A checkpoint holds no fitted format, so pass this run to qkvbench.Cache.")
    elif job.model.cache and not _has_engine(job.model):
        run.announce("A checkpoint holds no such cache, so pass this run to qkvbench.Cache.")
    elif job.model.cache:
        run.announce("A checkpoint holds no cache format, so set that in your engine.")
    if job.released and digest(model) == digest(job.released.model):
        _save_in_its_own_class(run, job.released, folder, storage)
        return None
    with located(f"{run.row.variant} cannot be saved"):
        if model.hosted:
            raise InputError(
                "its config cannot hold a window; save a variant without one, and give the window "
                "to qkvbench.Cache"
            )
        written = expressed(model)
    loaded = run.load(storage, "cpu", tokenizer)
    assert isinstance(loaded.module, Decoder)
    save_model(loaded.module, loaded.tokenizer, folder)
    ours, theirs = (each.cache_layout().stored_bytes(context) for each in (model, written))
    if theirs == ours:
        return None
    return (
        f"the saved model computes the same, but no longer has the smaller cache of "
        f"{run.row.variant}: transformers keeps the equal keys and values apart, so its cache "
        f"is {theirs / ours:.3g} times as large"
    )


def _has_engine(model: ModelSpec) -> bool:
    """Return whether an engine has the model's method. This runs no plug-in."""
    if isinstance(model.cache, CacheMethod) or [*plugins_in(model)]:
        return False
    return all(format_named(e.format).engine for e in model.cache_layout().slots if e.format)


def _save_in_its_own_class(
    run: StoredModel, released: ReleasedWeights, folder: Path, storage: str | None
) -> None:
    """Write a released model, balanced or not, in its own dtype and with its own files."""
    with located(f"run {run.row.id}"):
        files = released_files(released)
        model = read_pretrained(files.folder, stored_dtype(files))
        if run.job.conversion:
            builder = ModelBuilder(run.job, local_hardware("auto").device, files)
            fold(model, run.weights(builder, storage).tensors, files)
    tokenizer = _published_files(released, ModelTokenizer.of_arrays(files))
    save_released(model, json.loads(files[CONFIG_FILE].tobytes()), tokenizer, folder)


def _published_files(released: ReleasedWeights, scored: ModelTokenizer) -> dict[str, bytes]:
    """Return the tokenizer's own files or, if they are gone, the tokenizer that the run read."""
    with suppress(InputError):
        checkpoint = Checkpoint.named(released.location, Request())
        for name in filter(None, (checkpoint.adapter, checkpoint.base)):
            found = {}
            for file in (*MODEL_TOKENIZER_FILES, GENERATION_FILE):
                with suppress(InputError):
                    found[file] = model_file(name, file, Request()).read_bytes()
            whole = found.get(TOKENIZER_FILE, b"")  # Its line ends may differ.
            if found and whole.split() == scored.published.encode().split():
                return found
    return tokenizer_files(scored)

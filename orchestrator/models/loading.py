"""Loads the model of a stored run, with its tokenizer."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import select

from orchestrator.driver.storage_location import choose_storage
from orchestrator.resolution.model_tokens import GENERATION_FILE
from orchestrator.resolution.plugins import is_users_own
from orchestrator.resolution.released_model import open_config, with_weights
from orchestrator.store.connection import locate
from orchestrator.store.reader import Reader
from orchestrator.store.tables import jobs, planned_runs, plans, runs
from orchestrator.suite.settings import split_task_label
from workers.backends.native import NativeBackend
from workers.conversion.balance import fold, stored_dtype
from workers.data.arrays import Facts, Prepared, cache_root, is_prepared
from workers.data.hub import model_file
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import Request
from workers.data.tokens import MODEL_TOKENIZER_FILES, TOKENIZER_FILE, load_tokenizer
from workers.devices.hardware import local_hardware
from workers.errors import InputError, located
from workers.model.blocks import Stack
from workers.model.decoder import Decoder
from workers.released.files import Checkpoint, holds_weights
from workers.released.pretrained import CONFIG_FILE, read_pretrained
from workers.released.saving import (
    expressed,
    require_new_folder,
    save_model,
    save_released,
    tokenizer_files,
)
from workers.scoring.generation import LanguageModel
from workers.spec.base import digest
from workers.spec.data import LanguageData
from workers.spec.jobs import ReleasedWeights, RunJob
from workers.spec.plugin import PluginSpec
from workers.storage import SavedWeights, StorageError, find_weights
from workers.tasks.base import Watched
from workers.weights.building import ModelBuilder

SHORTEST_ID = 6
_JOB: TypeAdapter[RunJob] = TypeAdapter(RunJob)


@dataclass(frozen=True)
class StoredModel:
    """A finished run, whose model can be loaded."""

    reader: Reader
    job: RunJob
    row: Any
    """Its id, status and device, the location of its weights, and its labels in the latest plan."""
    announce: Callable[[str], None]

    @classmethod
    def find(
        cls, run_id: str, db: str, announce: Callable[[str], None] = lambda _: None
    ) -> "StoredModel":
        """Look a run up by its id, or by the start of its id."""
        reader, wanted = Reader(db), run_id.strip().lower()
        way_out = "the column run_id of the view `results` and the Runs page have the ids"
        matching = (
            select(planned_runs.c.run_id).where(planned_runs.c.run_id.startswith(wanted)).distinct()
        )
        is_id = wanted.isalnum() and len(wanted) >= SHORTEST_ID
        ids = reader.rows(matching.limit(2)) if is_id else []
        if len(ids) != 1:
            problem = "several runs whose id starts with" if ids else "no run"
            raise InputError(f"the store has {problem} {run_id!r:.40}; {way_out}")
        labels = planned_runs.c.variant, planned_runs.c.task, plans.c.settings
        (row,) = reader.rows(
            select(runs.c.id, runs.c.weights, jobs.c.status, jobs.c.device, jobs.c.spec, *labels)
            .select_from(runs.join(jobs).join(planned_runs).join(plans))
            .where(runs.c.id == ids[0].run_id)
            .order_by(plans.c.id.desc())
            .limit(1)
        )
        job = _JOB.validate_python(row.spec)
        if job.training and (kind := job.training.data.kind) != "language":
            raise InputError(
                f"run {row.id} is of a {kind} task, and only language models can be loaded"
            )
        if (job.training or job.conversion) and row.status != "done":
            raise InputError(f"run {row.id} has no final weights, since its status is {row.status}")
        return cls(reader, job, row, announce)

    def load(
        self,
        storage: str | None = None,
        device: str = "auto",
        tokenizer: str | None = None,
        trust_code: bool = False,
    ) -> LanguageModel:
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f"device: found {device!r:.40}; choose from auto, cpu and cuda")
        job, saved = self.job, None
        with located(f"run {self.row.id}"):
            self._allow_plugins(trust_code)
            files = _released_files(job.released) if job.released else None
            builder = ModelBuilder(job, local_hardware(device).device, files)
            if job.training or job.conversion:
                saved = self._saved_weights(storage) or self._converted_again(builder)
                module = builder.with_weights(saved.tensors)
            else:
                module = builder.as_released(job.model)
            backend = NativeBackend(module) if isinstance(module, Decoder) else module
            assert not isinstance(backend, Stack)
            words = ModelTokenizer.of_arrays(files) if files else self._tokenizer(saved, tokenizer)
            return LanguageModel(backend, words)

    def _allow_plugins(self, trust_code: bool) -> None:
        for mixer in self.job.model.pattern:
            if not isinstance(mixer, PluginSpec):
                continue
            if not (trust_code or is_users_own(mixer.code)):
                raise InputError(
                    f"loading it would run the plug-in {mixer.file!r:.60} from the store, with "
                    "your rights, and you have not used that code on this machine; read it in the "
                    "job's spec on the Runs page, and if you trust it pass --trust-code "
                    "(trust_code=True in Python)"
                )
            mixer.code.allow()

    def _saved_weights(self, storage: str | None) -> SavedWeights | None:
        """Return the run's weights, or the same weights as another run has trained them again."""
        same = select(runs.c.weights).where(runs.c.weights_id == self.job.weights_id)
        locations = dict.fromkeys([self.row.weights, *(x.weights for x in self.reader.rows(same))])
        try:
            chosen = choose_storage(storage, locate(self.reader.db))
            found = (find_weights(location, chosen) for location in locations if location)
            return next(filter(None, found), None)
        except StorageError as error:
            raise InputError(f"--storage {error}") from None

    def _converted_again(self, builder: ModelBuilder) -> SavedWeights:
        """Make missing weights in memory, if a conversion gives the very ones that were scored."""
        job = self.job
        # The id changes with the method of conversion.
        is_exact = job.id == self.row.id and builder.device == self.row.device
        corpus = job.conversion and not job.training and is_exact and _cached(job.conversion.corpus)
        if corpus:
            self.announce("Its weights are missing, so the model is converted again.")
            return SavedWeights(Watched(builder.convert(corpus)).finish(), None)
        command = "run its suite with --rebuild-weights"
        if not self.row.weights:
            raise InputError(
                f"its weights were not kept, or have been pruned; {command} to make them again"
            )
        raise InputError(
            f"its weights are missing or damaged at {self.row.weights}; if they have moved, name "
            "their new place with --storage, and otherwise delete what is left of the file and "
            f"{command}"
        )

    def _tokenizer(self, saved: SavedWeights | None, name: str | None) -> ModelTokenizer:
        if saved and saved.tokenizer:
            return ModelTokenizer.model_validate_json(saved.tokenizer)
        # Weights of format 0002 come without it, so it is read again from where the suite names it.
        tasks = self.row.settings["tasks"]
        name = name or tasks[split_task_label(tasks, self.row.task)[0]].get("tokenizer", "bytes")
        with located(
            "its weights were stored without their tokenizer, so name it with --tokenizer"
        ):
            tokenizer, _ = load_tokenizer(name, Request())
            data = self.job.training and self.job.training.data
            if not isinstance(data, LanguageData) or tokenizer.name != data.tokenizer:
                raise InputError(f"{name} is not the one that it was trained with")
        return ModelTokenizer.of_trained(
            tokenizer, tokenizer.separator if tokenizer.description else ord("\n")
        )

    def save(
        self, folder: Path, storage: str | None = None, tokenizer: str | None = None
    ) -> str | None:
        """Write a folder for `transformers`. Return a warning if its cache there is larger."""
        job, context = self.job, self.job.context
        model = job.model.replace(cache=None, balanced=False)
        require_new_folder(folder)
        if job.model.cache:
            self.announce("A checkpoint holds no cache format, so set that in your engine.")
        if job.released and digest(model) == digest(job.released.model):
            self._save_in_its_own_class(job.released, folder, storage)
            return None
        with located(f"{self.row.variant} cannot be saved"):
            if model.hosted:
                raise InputError("its config cannot hold a window; save a variant without one")
            written = expressed(model)
        loaded = self.load(storage, "cpu", tokenizer)
        assert isinstance(loaded.module, Decoder)
        save_model(loaded.module, loaded.tokenizer, folder)
        ours, theirs = (each.cache_layout().stored_bytes(context) for each in (model, written))
        if theirs == ours:
            return None
        return (
            f"the saved model computes the same, but no longer has the smaller cache of "
            f"{self.row.variant}: transformers keeps the equal keys and values apart, so its cache "
            f"is {theirs / ours:.3g} times as large"
        )

    def _save_in_its_own_class(
        self, released: ReleasedWeights, folder: Path, storage: str | None
    ) -> None:
        """Write a released model, balanced or not, in its own dtype and with its own files."""
        with located(f"run {self.row.id}"):
            files = _released_files(released)
            model = read_pretrained(files.folder, stored_dtype(files))
            if self.job.conversion:
                builder = ModelBuilder(self.job, local_hardware("auto").device, files)
                saved = self._saved_weights(storage) or self._converted_again(builder)
                fold(model, saved.tensors, files)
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


def _released_files(weights: ReleasedWeights) -> Prepared:
    """Return a released model's files, which are fetched again if this machine lacks them."""
    if is_prepared(weights.files) and CONFIG_FILE in (files := Prepared(weights.files)):
        return files
    model = weights.model
    # A run of format 0003 names an entry in an earlier layout, and its folder may have moved since.
    for entry, _ in _cache_entries():
        if holds_weights(entry, model, weights.fingerprint):
            return entry
    with located(f"its model {weights.location} must be read again"):
        config = open_config(weights.location, model.shape.context, Request(), model.backend)
        found, _ = with_weights(config, Request())
        if not (found.files and found.weights and found.weights.fingerprint == weights.fingerprint):
            raise InputError("its weights are no longer those that were scored")
    return found.files


def _cache_entries() -> Iterator[tuple[Prepared, Facts]]:
    keys = (path.name for path in cache_root().glob("*") if not path.suffix)  # and no drafts
    for key in filter(is_prepared, keys):
        with suppress(OSError):  # not every entry holds arrays
            yield (entry := Prepared(key)), entry.facts


def _cached(corpus: LanguageData) -> Prepared | None:
    """Return the prepared corpus with this training split, if the data cache still has it."""
    for entry, facts in _cache_entries():
        if corpus.fingerprint in (facts.get("fingerprint"), facts.get("training_fingerprint")):
            return entry
    return None

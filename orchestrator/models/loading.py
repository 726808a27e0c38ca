"""Loads the model of a stored run, with its tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import select

from orchestrator.driver.storage_location import choose_storage
from orchestrator.resolution.released_model import open_config, with_weights
from orchestrator.store.connection import locate
from orchestrator.store.reader import Reader
from orchestrator.store.tables import jobs, planned_runs, plans, runs
from orchestrator.suite.settings import split_task_label
from workers.conversion.model import with_mixers
from workers.data.arrays import Prepared, is_prepared
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import Request
from workers.data.tokens import load_tokenizer
from workers.devices.hardware import local_hardware
from workers.errors import InputError, located
from workers.model.decoder import Decoder
from workers.model.language_model import LanguageModel
from workers.model.weights import job_model, restore_trained
from workers.released.loading import load_released
from workers.released.saving import expressed, require_new_folder, save_model
from workers.spec.data import LanguageData
from workers.spec.jobs import ReleasedWeights, RunJob, TrainJob
from workers.storage import SavedWeights, StorageError, find_weights

SHORTEST_ID = 6
_JOB: TypeAdapter[RunJob] = TypeAdapter(RunJob)


@dataclass(frozen=True)
class StoredModel:
    """A finished run, whose model can be loaded."""

    reader: Reader
    job: RunJob
    row: Any
    """Its id and status, the location of its weights, and its labels in the latest plan."""

    @classmethod
    def find(cls, run_id: str, db: str) -> "StoredModel":
        """Look a run up by its id, or by the start of its id."""
        reader, wanted = Reader(db), run_id.strip().lower()
        way_out = "the column run_id of the view `results` and the Runs page have the ids"
        matching = select(runs.c.id).where(runs.c.id.startswith(wanted, autoescape=True))
        ids = (
            reader.rows(matching.limit(2))
            if wanted.isalnum() and len(wanted) >= SHORTEST_ID
            else []
        )
        if len(ids) != 1:
            problem = "several runs whose id starts with" if ids else "no run"
            raise InputError(f"the store has {problem} {run_id!r:.40}; {way_out}")
        labels = planned_runs.c.variant, planned_runs.c.task, plans.c.settings
        (row,) = reader.rows(
            select(runs.c.id, runs.c.weights, jobs.c.status, jobs.c.spec, *labels)
            .select_from(runs.join(jobs).join(planned_runs).join(plans))
            .where(runs.c.id == ids[0].id)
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
        return cls(reader, job, row)

    def load(
        self, storage: str | None = None, device: str = "auto", tokenizer: str | None = None
    ) -> LanguageModel:
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f"device: found {device!r:.40}; choose from auto, cpu and cuda")
        job, kind = self.job, local_hardware(device).device
        with located(f"run {self.row.id}"):
            if job.released:
                files = _released_files(job.released)
                spec = job.released.model if job.conversion else job.model
                module = load_released(spec, files, kind, job.dtype)
                if job.conversion:
                    module = with_mixers(module, job.model, self._saved_weights(storage).tensors)
                return LanguageModel(module, ModelTokenizer.of_arrays(files))
            assert job.training
            saved, model = (
                self._saved_weights(storage),
                job_model(job.training, cache=job.model.cache),
            )
            trained = restore_trained(model, job.training, saved.tensors)
            assert isinstance(trained, Decoder)
            return LanguageModel(trained.to(kind), self._tokenizer(job.training, saved, tokenizer))

    def _saved_weights(self, storage: str | None) -> SavedWeights:
        """Return the run's weights, or the same weights as another run has trained them again."""
        same = select(runs.c.weights).where(runs.c.weights_id == self.job.weights_id)
        locations = dict.fromkeys(
            [self.row.weights, *(row.weights for row in self.reader.rows(same))]
        )
        try:
            chosen = choose_storage(storage, locate(self.reader.db))
            for location in filter(None, locations):
                if saved := find_weights(location, chosen):
                    return saved
        except StorageError as error:
            raise InputError(f"--storage {error}") from None
        if not self.row.weights:
            raise InputError(
                "its weights were not kept, or have been pruned; the Runs page has the command "
                "that makes them again"
            )
        raise InputError(
            f"its weights are missing or damaged at {self.row.weights}; if they have moved, "
            "name their new place with --storage"
        )

    def _tokenizer(self, job: TrainJob, saved: SavedWeights, name: str | None) -> ModelTokenizer:
        if saved.tokenizer:
            return ModelTokenizer.model_validate_json(saved.tokenizer)
        # Weights of format 0002 come without it, so it is read again from where the suite names it.
        tasks = self.row.settings["tasks"]
        name = name or tasks[split_task_label(tasks, self.row.task)[0]].get("tokenizer", "bytes")
        with located(
            "its weights were stored without their tokenizer, so name it with --tokenizer"
        ):
            tokenizer, _ = load_tokenizer(name, Request())
            if not isinstance(job.data, LanguageData) or tokenizer.name != job.data.tokenizer:
                raise InputError(f"{name} is not the one that it was trained with")
        return ModelTokenizer.of_trained(
            tokenizer, tokenizer.separator if tokenizer.description else ord("\n")
        )

    def save(
        self, folder: Path, storage: str | None = None, tokenizer: str | None = None
    ) -> str | None:
        """Write a folder for `transformers`. Return a warning if its cache there is larger."""
        model, context = self.job.model, self.job.context
        with located(f"{self.row.variant} cannot be saved"):
            written = expressed(model)
        require_new_folder(folder)
        loaded = self.load(storage, "cpu", tokenizer)
        save_model(loaded.module, loaded.tokenizer, folder)
        ours, theirs = (each.cache_layout().stored_bytes(context) for each in (model, written))
        if theirs == ours:
            return None
        return (
            f"the saved model computes the same, but no longer has the smaller cache of "
            f"{self.row.variant}: transformers keeps the equal keys and values apart, so its cache "
            f"is {theirs / ours:.3g} times as large"
        )


def _released_files(weights: ReleasedWeights) -> Prepared:
    """Return a released model's files, which are fetched again if this machine lacks them."""
    if is_prepared(weights.files):
        return Prepared(weights.files)
    with located(f"its model {weights.location} must be read again"):
        config = open_config(weights.location, weights.model.shape.context, Request())
        found, _ = with_weights(config, Request())
        if not (found.files and found.weights and found.weights.fingerprint == weights.fingerprint):
            raise InputError("its weights are no longer those that were scored")
    return found.files

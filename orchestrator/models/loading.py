"""Loads the model of a stored run, with its tokenizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import select
from torch import Tensor

from orchestrator.driver.storage_location import choose_storage
from orchestrator.models.data_cache import cached_corpus, released_files
from orchestrator.resolution.plugins import allow_stored
from orchestrator.store.connection import locate
from orchestrator.store.reader import Reader
from orchestrator.store.tables import jobs, planned_runs, plans, runs
from orchestrator.suite.settings import split_task_label
from workers.backends.native import NativeBackend
from workers.cache.formats import Matrices
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import Request
from workers.data.tokens import load_tokenizer
from workers.devices.hardware import local_hardware
from workers.errors import InputError, located
from workers.model.blocks import Stack
from workers.model.decoder import Decoder
from workers.scoring.generation import LanguageModel
from workers.spec.data import LanguageData
from workers.spec.jobs import RunJob
from workers.storage import SavedWeights, StorageError, find_weights
from workers.tasks.base import Watched
from workers.weights.building import ModelBuilder, weights_mark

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
            select(
                *runs.c["id", "weights", "matrices"], *jobs.c["status", "device", "spec"], *labels
            )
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
            allow_stored(job.model, trust_code)
            files = released_files(job.released) if job.released else None
            builder = ModelBuilder(job, local_hardware(device).device, files)
            if job.training or job.conversion:
                saved = self.weights(builder, storage)
            weights = saved.tensors if saved else {}
            builder.matrices = self.matrices(builder, weights, storage)
            module = builder.with_weights(weights)
            backend = NativeBackend(module) if isinstance(module, Decoder) else module
            assert not isinstance(backend, Stack)
            words = ModelTokenizer.of_arrays(files) if files else self._tokenizer(saved, tokenizer)
            return LanguageModel(backend, words)

    def weights(self, builder: ModelBuilder, storage: str | None) -> SavedWeights:
        """Return the weights that the run's training or its conversion gave."""
        return self._saved_weights(storage) or self._converted_again(builder)

    def _saved_weights(self, storage: str | None) -> SavedWeights | None:
        """Return the run's weights, or the same weights as another run has trained them again."""
        same = select(runs.c.weights).where(runs.c.weights_id == self.job.weights_id)
        others = (each.weights for each in self.reader.rows(same))
        return self._first_file([*dict.fromkeys([self.row.weights, *others])], storage)

    def matrices(
        self, builder: ModelBuilder, weights: Mapping[str, Tensor], storage: str | None
    ) -> Matrices:
        """Return the matrices of the run's fitted formats. Missing ones are calibrated again."""
        if not (calibration := self.job.calibration):
            return {}
        saved = self._first_file([self.row.matrices], storage)
        if saved and weights_mark(weights) in saved.tensors:
            return saved.tensors
        assert isinstance(calibration.data, LanguageData)
        if not (corpus := cached_corpus(calibration.data)):
            raise InputError(
                "the matrices of its fitted format are missing; if they have moved, name their new "
                "place with --storage, and otherwise run its suite here, which prepares its corpus"
            )
        self.announce("Its matrices are missing, so its format is fitted again.")
        return Watched(builder.calibrate(weights, corpus)).finish()

    def _first_file(self, locations: list[str | None], storage: str | None) -> SavedWeights | None:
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
        is_exact = job.id == self.row.id and builder.device == self.row.device and not job.training
        if job.conversion and is_exact and (corpus := cached_corpus(job.conversion.corpus)):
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

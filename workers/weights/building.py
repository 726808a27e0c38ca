"""Builds a run's model, both when it is scored and when the user loads it again."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from workers.backends.loading import released_backend
from workers.backends.protocol import Backend
from workers.conversion.balance import balance, fold
from workers.conversion.model import convert, with_mixers
from workers.data.arrays import Arrays, Prepared
from workers.model.blocks import Stack
from workers.model.decoder import Decoder
from workers.model.weights import job_model, restore_trained
from workers.released.loading import load_released
from workers.spec.base import DeviceKind
from workers.spec.data import LanguageData
from workers.spec.events import Event
from workers.spec.jobs import RunJob
from workers.spec.model import ModelSpec


@dataclass
class ModelBuilder:
    job: RunJob
    device: DeviceKind
    files: Prepared | None
    """The files of the released model that the run starts from."""

    def as_released(self, spec: ModelSpec) -> Decoder | Backend:
        """Build a model that needs no weights but the released ones."""
        assert self.files
        if spec.hosted:
            return released_backend(spec, self.files, self.device, self.job.dtype)
        return load_released(spec, self.files, self.device, self.job.dtype)

    @cached_property
    def released(self) -> Decoder:
        assert self.job.released
        model = self.as_released(self.job.released.model)
        assert isinstance(model, Decoder)
        return model

    def convert(self, corpus: Arrays | None) -> Generator[Event, None, dict[str, Tensor]]:
        assert self.job.conversion
        assert corpus
        if self.job.model.balanced:
            assert self.files
            return balance(self.job.conversion, self.files, self.device, corpus)
        return convert(self.job.conversion, self.released, corpus)

    def untrained(self) -> Stack:
        """Build the model that training starts from, in the run's cache format."""
        job, shape = self.job, self.job.model.shape
        assert job.training
        longer = job.data.long_contexts if isinstance(job.data, LanguageData) else ()
        # A fixed table of positions must reach as far as the run is scored.
        learned = shape.position_code == "learned"
        positions = shape.context if learned else max(shape.context, job.context, *longer)
        return job_model(job.training, positions, job.model.cache).to(self.device)

    def with_weights(self, weights: Mapping[str, Tensor]) -> Stack | Backend:
        """Build the model with the weights that its training or its conversion gave."""
        if self.job.model.balanced:
            assert self.files
            model = self.as_released(self.job.model)
            fold(model if isinstance(model, Decoder) else model.module, weights, self.files)
            return model
        if self.job.released:
            return with_mixers(self.released, self.job.model, weights)
        assert self.job.training
        return restore_trained(self.untrained(), self.job.training, weights)

"""Builds a run's model, both when it is scored and when the user loads it again."""

import copy
import hashlib
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from workers.backends.loading import released_backend
from workers.backends.protocol import Backend
from workers.cache.formats import Matrices
from workers.conversion.balance import balance, fold
from workers.conversion.fitting import fit_matrices
from workers.conversion.model import convert, with_mixers
from workers.data.arrays import Arrays, Prepared, drafting
from workers.model.blocks import Stack
from workers.model.decoder import Decoder
from workers.model.weights import job_model, restore_trained
from workers.spec.base import DeviceKind, digest
from workers.spec.data import LanguageData
from workers.spec.events import Event
from workers.spec.jobs import FIT_METHOD, RunJob
from workers.spec.model import ModelSpec

if TYPE_CHECKING:
    from workers.backends.transformers import TransformersBackend


def weights_mark(weights: Mapping[str, Tensor]) -> str:
    """Name some weights by their content. Matrices hold this name, and suit no other weights."""
    content = hashlib.sha256()
    for name in sorted(weights):
        content.update(weights[name].detach().cpu().flatten().view(torch.uint8).numpy().data)
    return f"weights.{content.hexdigest()}"


@dataclass
class ModelBuilder:
    job: RunJob
    device: DeviceKind
    files: Prepared | None
    """The files of the released model that the run starts from."""
    matrices: Matrices = field(default_factory=dict)
    """Those of its fitted formats. They must be set before the model is built."""

    def as_released(self, spec: ModelSpec) -> Decoder | Backend:
        """Build a model that needs no weights but the released ones."""
        assert self.files
        backend = released_backend(spec, self.files, self.device, self.job.dtype, self.matrices)
        return backend.module if isinstance(backend.module, Decoder) else backend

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

    def calibrate(
        self, weights: Mapping[str, Tensor], corpus: Arrays | None
    ) -> Generator[Event, None, Matrices]:
        """Return the matrices for these weights. Each node finds them once for all variants."""
        job, mark = self.job, weights_mark(weights)
        source = job.training or job.conversion or job.released
        assert source
        assert job.calibration
        library = version("transformers") if job.model.hosted else None
        fitted = job.weights_id, mark, job.calibration, job.dtype, self.device, library
        with drafting(key := digest(*fitted, FIT_METHOD)) as draft:
            if draft:
                plain = copy.copy(self)  # which shares a released model that is loaded
                plain.job = job.replace(model=source.model)
                model = cast("Decoder | TransformersBackend", plain.with_weights(weights))
                found = yield from fit_matrices(model, source.model, job.calibration, corpus)
                for name, each in (found | {mark: torch.ones(1)}).items():
                    draft.append(name, each, np.float32)
        return {name: torch.from_numpy(np.array(each)) for name, each in Prepared(key).items()}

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
        """Build the model with the weights that its training or its conversion gave, if any."""
        job = self.job
        if job.conversion and not job.model.balanced:
            model: Stack = with_mixers(self.released, job.model, weights)
        elif job.training:
            model = restore_trained(self.untrained(), job.training, weights)
        else:
            own = self.as_released(job.model)
            if job.model.balanced:
                assert self.files
                fold(own if isinstance(own, Decoder) else own.module, weights, self.files)
            return own
        if isinstance(model, Decoder):
            model.matrices = self.matrices
        return model

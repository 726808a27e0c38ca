"""Runs a model over a task's held-out data, without changing the model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import torch

from workers.backends.native import NativeBackend, evaluating
from workers.model.blocks import Stack
from workers.model.decoder import Decoder
from workers.scoring import loss, recall
from workers.scoring.inspection import SAMPLE_TOKENS, Inspection
from workers.spec.base import Dtype
from workers.tasks.base import Batch, HeldOut, Scores, Task, Watched, in_batches
from workers.tasks.language import LanguageTask
from workers.tasks.recall import RecallTask


@dataclass(frozen=True)
class Scorer:
    model: Stack
    task: Task
    dtype: Dtype
    batch: int
    """The examples in one pass, which changes only rounding."""

    @cached_property
    def backend(self) -> NativeBackend:
        assert isinstance(self.model, Decoder)
        return NativeBackend(self.model, self.dtype)

    def evaluate(self, split: HeldOut) -> Scores:
        if isinstance(self.task, LanguageTask):
            return Watched(loss.evaluate(self.backend, self.task, split, self.batch)).finish()
        if isinstance(self.task, RecallTask):
            return recall.evaluate(self.backend, self.task, split, self.batch)
        with evaluating(self.model, self.dtype):
            return self.task.evaluate(self.model, split, self.batch)

    def validation_sample(self, examples: int) -> list[Batch]:
        """Return up to `examples` evenly spaced examples of the validation split, in batches."""
        available = sum(len(batch[0]) for batch in self.task.held_out("validation", self.batch))
        stride, seen, picked = math.ceil(available / examples), 0, []
        for batch in self.task.held_out("validation", self.batch):
            if (first := -seen % stride) < len(batch[0]):
                picked.append(tuple(part[first::stride].clone() for part in batch))
            seen += len(batch[0])
        equally_long = groupby(picked, lambda batch: [part.shape[1:] for part in batch])
        joined = (tuple(map(torch.cat, zip(*same, strict=True))) for _, same in equally_long)
        return [batch for whole in joined for batch in in_batches(whole, self.batch)]

    def mean_loss(self, batches: Iterable[Batch]) -> float:
        scores = Scores()
        for batch in batches:
            if self.model.spec.ends is None:
                found = loss.of_targets(self.backend, batch[0], batch[1])
                scores.count(found["loss"], found["accuracy"])
                continue
            with evaluating(self.model, self.dtype):
                on_device = tuple(x.to(self.model.device) for x in batch)
                scores.add(*self.task.predict(self.model, on_device))
        return scores.loss

    def inspect(self) -> Inspection:
        """Inspect the model in float32, on the first examples of the validation split."""
        spec = self.model.spec
        sample = next(self.task.held_out("validation", max(1, SAMPLE_TOKENS // spec.shape.context)))
        sample = tuple(x.to(self.model.device) for x in sample)
        if spec.ends is None:  # only these tokens are measured, and later ones cannot change them
            tokens, backend = sample[0][:, :SAMPLE_TOKENS], replace(self, dtype="float32").backend
            return Inspection(self.model, lambda: backend.features(tokens))
        with evaluating(self.model, "float32"):
            return Inspection(self.model, lambda: self.task.predict(self.model, sample))

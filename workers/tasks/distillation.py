"""Recovery: a converted model learns to predict what its released model predicts."""

import math

import torch
from torch import Tensor

from workers.backends.logits import summed_loss
from workers.data.arrays import Arrays
from workers.model.decoder import Decoder
from workers.spec.data import LanguageData
from workers.tasks.base import Batch
from workers.tasks.language import LanguageTask, divergence

VALIDATION_TOKENS = 4096  # the whole split could cost more than the recovery


class DistillationTask(LanguageTask):
    """Its loss is KL(released ‖ model), so zero means that the model has recovered."""

    fills_context = False  # the released model's passes are no part of `forward_macs`

    def __init__(self, data: LanguageData, arrays: Arrays, seed: int, released: Decoder) -> None:
        context = released.spec.shape.context
        kept = context * math.ceil(VALIDATION_TOKENS / context)
        super().__init__(data, {**arrays, "validation": arrays["validation"][:kept]}, context, seed)
        self.released = released

    def compile(self) -> None:
        pass

    def loss(self, model: Decoder, batch: Batch) -> Tensor:
        tokens, released = batch[0], self.released
        with torch.no_grad():
            theirs = released.hidden(tokens, released.steps(tokens)).flatten(0, 1)
        ours = model.hidden(tokens, model.steps(tokens)).flatten(0, 1)

        def block_loss(logits: Tensor, hidden: Tensor) -> Tensor:
            return divergence(logits, released.logits(hidden)).sum() / len(ours)

        return summed_loss(model, block_loss, ours, theirs)

"""Multi-query associative recall (Arora et al., Zoology, arXiv 2312.04927).

A sequence opens with key-value pairs. Each key then comes once more, at a random place among
filler, and only the prediction of its value there is scored. Values are drawn independently and
never shown again, so a model that cannot reach a pair can only guess.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from workers.data.arrays import Arrays
from workers.errors import InputError
from workers.model.decoder import Decoder
from workers.spec.data import RecallData
from workers.tasks.base import (
    HELD_OUT_STREAMS,
    UNSCORED,
    Batch,
    HeldOut,
    Task,
    in_batches,
    integers,
)
from workers.tasks.partition import draw_from

HELD_OUT = {"validation": 512, "test": 2048}
FEWEST_SEQUENCES = 100


class RecallTask(Task):
    """The recall task. A batch holds the tokens, the targets, and their distances to the value."""

    data: RecallData
    examples = None

    def __init__(self, data: RecallData, arrays: Arrays, context: int, seed: int) -> None:
        super().__init__(data, arrays, context, seed)
        self.keys, most = data.symbols // 2, max(data.pairs)
        self.values = data.symbols - self.keys
        if 3 * most > context:
            raise InputError(
                f"pairs: {most} need a context of {3 * most}, not {context}; use fewer"
            )
        if most > self.keys:
            raise InputError(
                f"pairs: {most} need {2 * most} `symbols`, half of them keys; add some"
            )
        if (count := sum(data.sequences(context))) < FEWEST_SEQUENCES:
            raise InputError(
                f"pairs: only {count} sequences are possible, too few to hold some out; "
                "add `symbols`, or lengthen the context"
            )

    def _generate(self, random: np.random.Generator, size: int) -> Batch:
        tokens, distances = np.zeros((2, size, self.context), np.int64)
        targets, counts = np.full_like(tokens, UNSCORED), random.choice(self.data.pairs, size)
        for pairs in self.data.pairs:
            rows, opening = np.flatnonzero(counts == pairs)[:, None], 2 * np.arange(pairs)
            keys = 1 + random.random((len(rows), self.keys)).argsort()[:, :pairs]
            values = 1 + self.keys + random.integers(self.values, size=keys.shape)
            free = self.context - 2 * pairs
            asked = 2 * pairs + random.random((len(rows), free)).argsort()[:, :pairs]
            tokens[rows, opening] = tokens[rows, asked] = keys
            tokens[rows, opening + 1] = values
            targets[rows, asked], distances[rows, asked] = values, asked - opening - 1
        return integers(tokens), integers(targets), integers(distances)

    def _draw(self, split: str, random: np.random.Generator, size: int) -> Batch:
        draw = partial(self._generate, random, size)
        return draw_from(split, draw) if self.data.is_partitioned(self.context) else draw()

    def batch(self, step: int, size: int) -> Batch:
        return self._draw("train", np.random.default_rng([self.seed, step]), size)

    def held_out(self, split: HeldOut, size: int) -> Iterator[Batch]:
        random = np.random.default_rng([HELD_OUT_STREAMS[split], 2**40])
        return in_batches(self._draw(split, random, HELD_OUT[split]), size)

    def weight(self, batch: Batch) -> int:
        return int((batch[1] != UNSCORED).sum())

    def loss(self, model: Decoder, batch: Batch) -> Tensor:
        tokens, targets, _ = batch
        asked = targets != UNSCORED
        hidden = model.hidden(tokens, model.steps(tokens))
        return F.cross_entropy(model.logits(hidden[asked]).float(), targets[asked])

"""The list tasks of arXiv 2606.04032: an encoder maps a list of digits to another as long."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workers.spec.data import DIGITS, Problem, SyntheticData
from workers.tasks.base import HELD_OUT_STREAMS, Batch, HeldOut, Scores, Task, in_batches
from workers.tasks.partition import draw_from

HELD_OUT = {"validation": 256, "test": 2048}
LONGEST_REPEATED = 15  # A longer list is in two splits less than once in a million tasks.
ANSWERS: dict[Problem, Callable[[Tensor], Tensor]] = {
    "reverse": lambda x: x.flip(1),
    "sort": lambda x: x.sort(1).values,
    "sub": lambda x: DIGITS - 1 - x,
    "swap": lambda x: x.roll(-(x.shape[1] // 2), 1),
    "copy": lambda x: x,
}


def _lists(data: SyntheticData, split: str) -> Tensor:
    random = np.random.default_rng(HELD_OUT_STREAMS.get(split, 0))
    shape = HELD_OUT.get(split, data.examples), data.length

    def draw() -> Batch:
        return (torch.from_numpy(random.integers(DIGITS, size=shape, dtype=np.uint8)),)

    return (draw_from(split, draw) if data.partitioned else draw())[0]


def with_disjoint_splits(data: SyntheticData) -> SyntheticData:
    """Return the data, partitioned if a held-out list would otherwise be trained on."""
    if data.length > LONGEST_REPEATED:
        return data
    held = {row.tobytes() for split in HELD_OUT for row in _lists(data, split).numpy()}
    leaks = any(row.tobytes() in held for row in _lists(data, "train").numpy())
    return data.replace(partitioned=leaks)


class SyntheticTask(Task):
    data: SyntheticData
    solved_at = 0.99

    @property
    def examples(self) -> int:
        return self.data.examples

    @cached_property
    def _train(self) -> Tensor:
        return _lists(self.data, "train")

    def _with_answers(self, digits: Tensor) -> Batch:
        return digits.long(), ANSWERS[self.data.problem](digits.long())

    def batch(self, step: int, size: int) -> Batch:
        return self._with_answers(self._train[self.draw(step, size)])

    def held_out(self, split: HeldOut, size: int) -> Iterator[Batch]:
        return in_batches(self._with_answers(_lists(self.data, split)), size)

    def evaluate(self, model: Any, split: HeldOut, size: int) -> Scores:
        scores = Scores()
        hits = torch.cat(
            [scores.add(*found)[1] for _, *found in self.predictions(model, split, size)]
        )
        scores.metrics = {
            "sequence_accuracy": hits.all(1).double().mean().item(),
            "chance": 1 / DIGITS,
        }
        return scores

"""Set anomaly: find the one image of another class, from frozen features, with no positions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from workers.data.arrays import Arrays
from workers.data.source import SPLITS
from workers.errors import InputError
from workers.spec.data import SetData
from workers.tasks.base import HELD_OUT_STREAMS, Batch, HeldOut, Scores, Task, integers


class SetTask(Task):
    """Each image of a split is the odd one once an epoch, among others of that split alone."""

    data: SetData

    def __init__(self, data: SetData, arrays: Arrays, context: int, seed: int) -> None:
        super().__init__(data, dict(arrays), context, seed)
        self._crowds = {split: self._large_classes(split) for split in SPLITS}

    def _large_classes(self, split: str) -> dict[int, NDArray[np.int64]]:
        labels = self.arrays[f"{split}_labels"]
        large = np.flatnonzero(np.bincount(labels) >= self.context - 1)
        if len(large) < 2:
            raise InputError(
                f"set_size: sets of {self.context} need two classes with {self.context - 1} images "
                f"in the {split} split; add images or lower it"
            )
        return {int(label): np.flatnonzero(labels == label) for label in large}

    @property
    def examples(self) -> int:
        return len(self.arrays["train_labels"])

    def sets(
        self, split: str, odd_rows: NDArray[np.int64], random: np.random.Generator
    ) -> tuple[NDArray[np.int64], list[int]]:
        """Each set's rows, and the odd one's place: a random one, or the + term would learn it."""
        crowds, labels, sets, places = self._crowds[split], self.arrays[f"{split}_labels"], [], []
        for odd in odd_rows:
            own = int(labels[odd])
            others = [label for label in crowds if label != own]
            crowd = crowds[others[random.integers(len(others))]]
            rest = random.choice(crowd, self.context - 1, replace=False).tolist()
            places.append(int(random.integers(self.context)))
            sets.append([*rest[: places[-1]], odd, *rest[places[-1] :]])
        return np.array(sets), places

    def _load(self, split: str, odd_rows: NDArray[np.int64], random: np.random.Generator) -> Batch:
        rows, places = self.sets(split, odd_rows, random)
        mean, spread = self.arrays["mean"], self.arrays["spread"]
        features = (self.arrays[f"{split}_features"][rows] - mean) / spread
        return torch.from_numpy(np.asarray(features)), integers(np.array(places))

    def batch(self, step: int, size: int) -> Batch:
        random = np.random.default_rng([self.seed, step, 1])
        return self._load("train", self.draw(step, size), random)

    def held_out(self, split: HeldOut, size: int) -> Iterator[Batch]:
        random = np.random.default_rng(HELD_OUT_STREAMS[split])
        rows = np.arange(len(self.arrays[f"{split}_labels"]))
        return (self._load(split, rows[n : n + size], random) for n in range(0, len(rows), size))

    def evaluate(self, model: Any, split: HeldOut, size: int) -> Scores:
        scores = super().evaluate(model, split, size)
        scores.metrics["chance"] = 1 / self.context
        return scores

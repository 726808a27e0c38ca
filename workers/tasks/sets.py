"""Set anomaly detection: find the one image in a set that belongs to another class.

The model sees the images' frozen features, without positions.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from workers.data.arrays import Arrays
from workers.data.source import SPLITS
from workers.errors import InputError
from workers.spec.data import SetData
from workers.tasks.base import HELD_OUT_STREAMS, Batch, HeldOut, Task, integers


class SetTask(Task):
    """Each image is the anomaly once an epoch, in a set drawn from its own split."""

    data: SetData

    def __init__(self, data: SetData, arrays: Arrays, context: int, seed: int) -> None:
        super().__init__(data, dict(arrays), context, seed)
        self.chance = 1 / context
        self._classes = {split: self._large_classes(split) for split in SPLITS}

    def _large_classes(self, split: str) -> dict[int, NDArray[np.int64]]:
        """Return the rows of each class that has enough images to fill the rest of a set."""
        labels = self.arrays[f"{split}_labels"]
        large = np.flatnonzero(np.bincount(labels) >= self.context - 1)
        if len(large) < 2:
            raise InputError(
                f"set_size: sets of {self.context} need two classes with {self.context - 1} images "
                f"in the {split} split; add images, or lower `set_size`"
            )
        return {int(label): np.flatnonzero(labels == label) for label in large}

    @property
    def examples(self) -> int:
        return len(self.arrays["train_labels"])

    def sets(
        self, split: str, anomalies: NDArray[np.int64], random: np.random.Generator
    ) -> tuple[NDArray[np.int64], list[int]]:
        """Return each set's rows, and the position of its anomaly.

        The position is random, because the + variants' positional term could learn a fixed one.
        """
        classes, labels = self._classes[split], self.arrays[f"{split}_labels"]
        sets, positions = [], []
        for anomaly in anomalies:
            own = int(labels[anomaly])
            others = [label for label in classes if label != own]
            members = classes[others[random.integers(len(others))]]
            rest = random.choice(members, self.context - 1, replace=False).tolist()
            positions.append(int(random.integers(self.context)))
            sets.append([*rest[: positions[-1]], anomaly, *rest[positions[-1] :]])
        return np.array(sets), positions

    def _load(self, split: str, anomalies: NDArray[np.int64], random: np.random.Generator) -> Batch:
        rows, positions = self.sets(split, anomalies, random)
        mean, std = self.arrays["mean"], self.arrays["spread"]
        features = (self.arrays[f"{split}_features"][rows] - mean) / std
        return torch.from_numpy(np.asarray(features)), integers(np.array(positions))

    def batch(self, step: int, size: int) -> Batch:
        random = np.random.default_rng([self.seed, step, 1])
        return self._load("train", self.draw(step, size), random)

    def held_out(self, split: HeldOut, size: int) -> Iterator[Batch]:
        random = np.random.default_rng(HELD_OUT_STREAMS[split])
        rows = np.arange(len(self.arrays[f"{split}_labels"]))
        return (self._load(split, rows[n : n + size], random) for n in range(0, len(rows), size))

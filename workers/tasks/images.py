"""Image classification with a ViT, without augmentation."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from workers.data.arrays import Arrays
from workers.spec.data import ImageData
from workers.tasks.base import Batch, HeldOut, Task, integers


class ImageTask(Task):
    data: ImageData

    def __init__(self, data: ImageData, arrays: Arrays, context: int, seed: int) -> None:
        super().__init__(data, dict(arrays), context, seed)
        self.chance = 1 / data.classes

    @property
    def examples(self) -> int:
        return len(self.arrays["train"])

    def _load(self, rows: NDArray[np.int64]) -> Batch:
        mean, std = self.arrays["mean_and_spread"]
        pixels = np.asarray((self.arrays["images"][rows] - mean) / std)
        return torch.from_numpy(pixels), integers(self.arrays["labels"][rows])

    def batch(self, step: int, size: int) -> Batch:
        return self._load(self.arrays["train"][self.draw(step, size)])

    def held_out(self, split: HeldOut, size: int) -> Iterator[Batch]:
        rows = self.arrays[split]
        return (self._load(rows[start : start + size]) for start in range(0, len(rows), size))

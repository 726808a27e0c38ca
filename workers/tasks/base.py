"""What the training loop asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from workers.data.arrays import Arrays
from workers.spec.events import Breakdown

Batch = tuple[Tensor, ...]  # each with a row for each example
HeldOut = Literal["validation", "test"]
UNSCORED = -100
HELD_OUT_STREAMS = {"validation": 2**40, "test": 2**40 + 1}  # no run's seed is this large


@dataclass
class Scores:
    """Sums over the scored items, so that a mean never depends on how they were batched."""

    nats: float = 0.0
    correct: int = 0
    tokens: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The task's own columns of the result."""
    breakdowns: list[Breakdown] = field(default_factory=list)

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def accuracy(self) -> float:
        return self.correct / self.tokens

    def add(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each target's nats and whether it was predicted, on the CPU."""
        flat = logits.flatten(0, -2).float()
        nats = F.cross_entropy(flat, targets.flatten(), reduction="none").view_as(targets)
        nats, hits = nats.cpu().double(), (logits.argmax(-1) == targets).cpu()
        self.nats += nats.sum().item()
        self.correct += int(hits.sum())
        self.tokens += int((targets != UNSCORED).sum())
        return nats, hits


def binned(name: str, edges: list[int], sums: Tensor, counts: Tensor) -> list[Breakdown]:
    """The mean in each bin that has items, from sums and counts by whole number."""
    bins = zip(edges, [*edges[1:], len(counts)], strict=True)
    return [
        Breakdown(name, low, high - 1, sums[low:high].sum().item() / count, count)
        for low, high in bins
        if (count := int(counts[low:high].sum()))
    ]


class Task(ABC):
    solved_at: ClassVar[float | None] = None
    """The accuracy whose first step is worth recording."""
    fills_context: ClassVar[bool] = True
    """Whether every example costs the model's `forward_macs`."""

    def __init__(self, data: Any, arrays: Arrays, context: int, seed: int) -> None:
        """Raises `InputError` if the data does not fit the context. It must be quick."""
        self.data, self.arrays, self.context, self.seed = data, arrays, context, seed
        self._epoch: tuple[int, NDArray[np.int64]] | None = None

    @property
    @abstractmethod
    def examples(self) -> int | None:
        """In an epoch; None if they never run out."""

    @property
    def longest_context(self) -> int:
        """That it is evaluated at."""
        return self.context

    @abstractmethod
    def batch(self, step: int, size: int) -> Batch:
        """A function of the seed and the step alone, so every variant sees the same batches."""

    @abstractmethod
    def held_out(self, split: HeldOut, size: int) -> Iterator[Batch]:
        """The same for every seed, in batches of up to `size`."""

    def predict(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits [..., classes], and their targets."""
        return model(batch[0]), batch[1]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The mean over the batch's scored items, which `weight` counts."""
        logits, targets = self.predict(model, batch)
        return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())

    def weight(self, batch: Batch) -> int:
        return len(batch[0])

    def compile(self) -> None:  # noqa: B027
        """Compile what the loss computes outside the model's blocks."""

    def predictions(
        self, model: Any, split: HeldOut, size: int
    ) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        for batch in self.held_out(split, size):
            yield batch, *self.predict(model, tuple(part.to(model.device) for part in batch))

    def evaluate(self, model: Any, split: HeldOut, size: int) -> Scores:
        scores = Scores()
        for _, logits, targets in self.predictions(model, split, size):
            scores.add(logits, targets)
        return scores

    def _order(self, random: np.random.Generator) -> NDArray[np.int64]:
        assert self.examples
        return random.permutation(self.examples)

    def draw(self, step: int, size: int) -> NDArray[np.int64]:
        """An epoch visits each example once, in a random order: none repeats before it must."""
        assert self.examples
        epochs, places = np.divmod(np.arange(step * size, (step + 1) * size), self.examples)
        drawn = []
        for epoch in np.unique(epochs).tolist():
            if self._epoch is None or self._epoch[0] != epoch:
                self._epoch = epoch, self._order(np.random.default_rng([self.seed, epoch]))
            drawn.append(self._epoch[1][places[epochs == epoch]])
        return np.concatenate(drawn)


def integers(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.array(array, np.int64))


def in_batches(whole: Batch, size: int) -> Iterator[Batch]:
    return zip(*(part.split(size) for part in whole), strict=True)

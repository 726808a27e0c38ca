"""The base class of tasks. A task supplies batches, a loss and held-out scores."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from workers.data.arrays import Arrays
from workers.spec.events import Breakdown, Score

Batch = tuple[Tensor, ...]  # each with a row for each example
HeldOut = Literal["validation", "test"]
Item = TypeVar("Item")
Result = TypeVar("Result")
UNSCORED = -100
HELD_OUT_STREAMS = {"validation": 2**40, "test": 2**40 + 1}  # no run's seed is this large


@dataclass
class Scores:
    """Sums over the scored items, so that a mean never depends on how they were batched."""

    nats: float = 0.0
    correct: int = 0
    tokens: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The figures that only this kind of task measures, by their field in `RunResult`."""
    breakdowns: list[Breakdown] = field(default_factory=list)
    by_item: list[Score] = field(default_factory=list)
    """The metrics on each window of a text, or on each question."""

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def accuracy(self) -> float:
        return self.correct / self.tokens

    def add(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Add a batch. Return each target's loss and whether it was predicted, on the CPU."""
        found = predicted(logits, targets)
        nats, hits = found["loss"].cpu().double(), found["accuracy"].cpu()
        self.count(nats[targets.cpu() != UNSCORED], hits)
        return nats, hits

    def count(self, nats: Tensor, hits: Tensor) -> None:
        self.nats += nats.sum().item()
        self.correct += int(hits.sum())
        self.tokens += nats.numel()


def predicted(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return each target's loss in nats, and whether it is the top choice."""
    nats = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="none")
    return {"loss": nats.view_as(targets), "accuracy": logits.argmax(-1) == targets}


def binned(name: str, edges: list[int], sums: Tensor, counts: Tensor) -> list[Breakdown]:
    """Return the mean of each bin that has items. `sums` and `counts` are indexed by value."""
    bins = zip(edges, [*edges[1:], len(counts)], strict=True)
    return [
        Breakdown(name, low, high - 1, sums[low:high].sum().item() / count, count)
        for low, high in bins
        if (count := int(counts[low:high].sum()))
    ]


class Watched(Generic[Item, Result]):
    """Wraps a generator, so that a `for` loop over it does not lose what it returns."""

    result: Result

    def __init__(self, work: Generator[Item, None, Result]) -> None:
        self._work = work

    def __iter__(self) -> Iterator[Item]:
        self.result = yield from self._work

    def finish(self) -> Result:
        for _ in self:
            pass
        return self.result


class Task(ABC):
    solved_at: ClassVar[float | None] = None
    """The accuracy at which the task counts as solved. The first step to reach it is recorded."""
    fills_context: ClassVar[bool] = True
    """Whether every example costs the model's `forward_macs`."""
    chance: float | None = None
    """The accuracy of guessing, if `evaluate` is to report it."""

    def __init__(self, data: Any, arrays: Arrays, context: int, seed: int) -> None:
        """This or `examples` raises `InputError` if the data does not fit. Planning calls both."""
        self.data, self.arrays, self.context, self.seed = data, arrays, context, seed
        self._epoch: tuple[int, NDArray[np.int64]] | None = None

    @property
    @abstractmethod
    def examples(self) -> int | None:
        """The number of examples in an epoch, or None if they are generated without end."""

    @property
    def longest_context(self) -> int:
        """The longest context at which the task is evaluated."""
        return self.context

    @abstractmethod
    def batch(self, step: int, size: int) -> Batch:
        """Return a training batch. It depends only on the seed and the step, not the variant."""

    @abstractmethod
    def held_out(self, split: HeldOut, size: int) -> Iterator[Batch]:
        """Yield a held-out split in batches of up to `size`. It is the same for every seed."""

    def predict(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits [..., classes] and their targets."""
        return model(batch[0]), batch[1]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """Return the mean loss over the batch's scored items, which `weight` counts."""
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
        """Score an encoder or a translator. A decoder's tasks are scored through a backend."""
        scores = Scores(metrics={"chance": self.chance} if self.chance else {})
        for _, logits, targets in self.predictions(model, split, size):
            scores.add(logits, targets)
        return scores

    def _order(self, random: np.random.Generator) -> NDArray[np.int64]:
        assert self.examples
        return random.permutation(self.examples)

    def draw(self, step: int, size: int) -> NDArray[np.int64]:
        """Return the examples of a step. An epoch visits each example once, in a random order."""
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

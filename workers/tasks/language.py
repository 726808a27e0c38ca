"""Next-token prediction.

Perplexity depends on the tokenizer, so quality is also given in bits per byte of real text,
which does not.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from workers.kernels import fused
from workers.model import Decoder
from workers.tasks.corpus import Corpus, Split


@dataclass(frozen=True)
class Scores:
    nats: float
    correct: int
    tokens: int
    text_bytes: int

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.text_bytes

    @property
    def accuracy(self) -> float:
        return self.correct / self.tokens


class LanguageTask:
    """Examples are windows of context + 1 tokens: the inputs, and one more for the targets."""

    def __init__(self, corpus: Corpus, context: int, seed: int) -> None:
        self.corpus, self.context, self.seed = corpus, context, seed
        self._windows = (len(corpus.train.tokens) - 1) // context
        self._epoch: tuple[int, NDArray[np.int64]] | None = None

    def batch(self, step: int, size: int) -> Tensor:
        """A function of the seed and the step alone, so every variant sees the same batches."""
        starts = np.array([self._start(n) for n in range(step * size, (step + 1) * size)])
        windows = self.corpus.train.tokens[starts[:, None] + np.arange(self.context + 1)]
        return torch.from_numpy(windows.astype(np.int64))

    def _start(self, example: int) -> int:
        """An epoch visits disjoint windows in a random order: no token repeats before it must."""
        epoch, index = divmod(example, self._windows)
        if self._epoch is None or self._epoch[0] != epoch:
            random = np.random.default_rng([self.seed, epoch])
            spare = len(self.corpus.train.tokens) - self._windows * self.context
            starts = random.integers(spare) + self.context * random.permutation(self._windows)
            self._epoch = epoch, starts
        return int(self._epoch[1][index])

    @staticmethod
    def loss(model: Decoder, hidden: Tensor, targets: Tensor) -> Tensor:
        features = model.norm(hidden).flatten(0, 1)
        return fused.linear_cross_entropy(features, model.embedding.weight, targets.flatten())

    def held_out(self, split: Split, size: int) -> Iterator[Tensor]:
        """Batches in which each token is a target once. The short last window is not padded."""
        stream = torch.from_numpy(
            np.insert(split.tokens.astype(np.int64), 0, self.corpus.start_token)
        )
        whole = len(split.tokens) // self.context
        if whole:
            yield from stream.unfold(0, self.context + 1, self.context).split(size)
        if len(split.tokens) % self.context:
            yield stream[None, whole * self.context :]

    @torch.no_grad()
    def evaluate(self, model: Decoder, split: Split, size: int) -> Scores:
        nats, correct, tokens = 0.0, 0, 0
        for windows in self.held_out(split, size):
            windows = windows.to(model.embedding.weight.device)
            logits, targets = model(windows[:, :-1]).flatten(0, 1).float(), windows[:, 1:].flatten()
            nats += F.cross_entropy(logits, targets, reduction="none").double().sum().item()
            correct += int((logits.argmax(-1) == targets).sum())
            tokens += len(targets)
        return Scores(nats, correct, tokens, split.text_bytes)

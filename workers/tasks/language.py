"""Next-token prediction, on windows of a packed text."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from workers.data.arrays import Arrays
from workers.errors import InputError
from workers.kernels import fused
from workers.model.decoder import Decoder
from workers.spec.data import LanguageData
from workers.tasks.base import Batch, HeldOut, Task, integers


def _head_loss(model: Decoder, hidden: Tensor, targets: Tensor) -> Tensor:
    features = model.norm(hidden).flatten(0, 1)
    return fused.linear_cross_entropy(features, model.output_weight, targets.flatten())


def divergence(logits: Tensor, released: Tensor) -> Tensor:
    """Return KL(released ‖ logits) for each token, in nats."""
    ours, theirs = (each.float().log_softmax(-1) for each in (logits, released))
    return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)


class LanguageTask(Task):
    """An example is a window of the packed text, with the same window a token later as targets."""

    data: LanguageData

    def __init__(self, data: LanguageData, arrays: Arrays, context: int, seed: int) -> None:
        super().__init__(data, arrays, context, seed)
        self._head_loss = _head_loss

    @cached_property
    def _train(self) -> NDArray[Any]:
        return self.arrays["train"]

    @property
    def examples(self) -> int:
        if len(self._train) <= self.context:
            raise InputError(
                f"it leaves {len(self._train):,} training tokens, but a context of "
                f"{self.context:,} needs more; add text or shorten the context"
            )
        return (len(self._train) - 1) // self.context

    @property
    def longest_context(self) -> int:
        return max((self.context, *self.data.long_contexts))

    def _order(self, random: np.random.Generator) -> NDArray[np.int64]:
        """Return the starts of disjoint windows, in a random order."""
        spare = len(self._train) - self.examples * self.context
        return random.integers(spare) + self.context * random.permutation(self.examples)

    def batch(self, step: int, size: int) -> Batch:
        places = self.draw(step, size)[:, None] + np.arange(self.context + 1)
        windows = integers(self._train[places])
        return windows[:, :-1], windows[:, 1:]

    def compile(self) -> None:
        self._head_loss = torch.compile(_head_loss, dynamic=False)

    def loss(self, model: Decoder, batch: Batch) -> Tensor:
        inputs, targets = batch
        return self._head_loss(model, model.hidden(inputs, model.steps(inputs)), targets)

    def held_out(self, split: HeldOut, size: int, context: int | None = None) -> Iterator[Batch]:
        """Yield disjoint windows, without padding, so that each token is a target once.

        The first token is predicted from a start token: the separator, or a newline for plain
        bytes.
        """
        tokens, context = self.arrays[split], context or self.context
        for start in range(0, len(tokens), size * context):
            targets = integers(tokens[start : start + size * context])
            before = tokens[start - 1 : start] if start else self.arrays["start"]
            inputs = torch.cat((integers(before), targets[:-1]))
            whole = len(targets) // context * context
            if whole:
                yield inputs[:whole].view(-1, context), targets[:whole].view(-1, context)
            if whole < len(targets):
                yield inputs[None, whole:], targets[None, whole:]

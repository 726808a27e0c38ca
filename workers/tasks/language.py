"""Next-token prediction, on windows of a packed text."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from workers.data.arrays import Arrays
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import SPLITS
from workers.errors import InputError
from workers.kernels import fused
from workers.model.decoder import Decoder
from workers.spec.data import LanguageData
from workers.tasks.base import UNSCORED, Batch, HeldOut, Task, integers


def _head_loss(model: Decoder, hidden: Tensor, targets: Tensor) -> Tensor:
    features = model.norm(hidden).flatten(0, 1)
    return fused.linear_cross_entropy(features, model.output_weight, targets.flatten())


def divergence(logits: Tensor, released: Tensor) -> Tensor:
    """Return KL(released ‖ logits) for each token, in nats."""
    ours, theirs = (each.float().log_softmax(-1) for each in (logits, released))
    return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)


class LanguageTask(Task):
    """An example is a window of the packed text, with the same window a token later as targets.

    A split of conversations also has the arrays that `workers.data.conversations` describes.
    """

    data: LanguageData

    def __init__(self, data: LanguageData, arrays: Arrays, context: int, seed: int) -> None:
        super().__init__(data, arrays, context, seed)
        self._head_loss = _head_loss
        self.prefix = integers(arrays["prefix"] if "prefix" in arrays else np.empty(0))
        """The tokens that each window of a text begins with, if its tokenizer adds any."""

    @cached_property
    def _train(self) -> NDArray[Any]:
        return self.arrays["train"]

    @cached_property
    def _conversation_starts(self) -> list[int]:
        """The starts of disjoint windows. Each opens a conversation, and later ones fill it."""
        starts = [0]
        for end in self.arrays["train_ends"].tolist():
            if starts[-1] + self.context <= end < len(self._train) - self.context:
                starts.append(end)
        return starts

    @property
    def examples(self) -> int:
        if len(self._train) <= self.context:
            raise InputError(
                f"it leaves {len(self._train):,} training tokens, but a context of "
                f"{self.context:,} needs more; add text or shorten the context"
            )
        if "train_ends" in self.arrays:
            return len(self._conversation_starts)
        return (len(self._train) - 1) // self.context

    @property
    def longest_context(self) -> int:
        return max((self.context, *self.data.long_contexts))

    def _order(self, random: np.random.Generator) -> NDArray[np.int64]:
        """Return the starts of disjoint windows, in a random order."""
        if "train_ends" in self.arrays:
            return random.permutation(self._conversation_starts)
        spare = len(self._train) - self.examples * self.context
        return random.integers(spare) + self.context * random.permutation(self.examples)

    def batch(self, step: int, size: int) -> Batch:
        places = self.draw(step, size)[:, None] + np.arange(self.context + 1)
        windows = integers(self._train[places])
        if "train_ends" not in self.arrays:
            windows[:, : len(self.prefix)] = self.prefix
        return windows[:, :-1], windows[:, 1:]

    def compile(self) -> None:
        self._head_loss = torch.compile(_head_loss, dynamic=False)

    def loss(self, model: Decoder, batch: Batch) -> Tensor:
        inputs, targets = batch
        return self._head_loss(model, model.hidden(inputs, model.steps(inputs)), targets)

    def held_out(self, split: HeldOut, size: int, context: int | None = None) -> Iterator[Batch]:
        """Yield disjoint windows, without padding. A target may be `UNSCORED`."""
        context = context or self.context
        if f"{split}_ends" not in self.arrays:
            yield from self._running_text(split, size, context)
            return
        tokens = self.arrays[split]
        for start, end, scored in islice(self._conversations(split, context), *self._range(split)):
            window = integers(tokens[None, start:end])
            yield window[:, :-1], window[:, 1:].where(torch.from_numpy(scored), UNSCORED)

    def _range(self, split: HeldOut) -> tuple[int, int | None]:
        return (split == "test" and self.data.windows) or (0, None)

    def _running_text(self, split: HeldOut, size: int, context: int) -> Iterator[Batch]:
        """Each token is a target once. A window follows `prefix`, or else the token before it.

        Without either, it follows a start token, which is a newline for plain bytes.
        """
        tokens, length = self.arrays[split], max(1, context - len(self.prefix[1:]))
        first, end = self._range(split)
        tokens = tokens[: None if end is None else end * length]
        for start in range(first * length, len(tokens), size * length):
            targets = integers(tokens[start : start + size * length])
            before = tokens[start - 1 : start] if start else self.arrays["start"]
            inputs = torch.cat((integers(before), targets[:-1]))
            whole = len(targets) // length * length
            for part, time in (slice(whole), length), (slice(whole, None), len(targets) - whole):
                if len(targets[part]):
                    yield self._after_prefix(
                        inputs[part].view(-1, time), targets[part].view(-1, time)
                    )

    def _after_prefix(self, inputs: Tensor, targets: Tensor) -> Batch:
        if not len(self.prefix):
            return inputs, targets
        inputs = torch.cat((self.prefix.expand(len(inputs), -1), inputs[:, 1:]), 1)
        return inputs, F.pad(targets, (len(self.prefix) - 1, 0), value=UNSCORED)

    def _conversations(
        self, split: HeldOut, context: int
    ) -> Iterator[tuple[int, int, NDArray[np.bool_]]]:
        """Yield the start and the end of each conversation's window, and its scored targets."""
        scored, size = self.arrays[f"{split}_scored"], len(self.arrays[split])
        for start, end in pairwise([0, *self.arrays[f"{split}_ends"].tolist()]):
            cut = min(end, start + context + 1, size)
            if (own := np.array(scored[start + 1 : cut])).any():
                last = int(own.nonzero()[0][-1]) + 1  # what follows is neither read nor cached
                yield start, start + 1 + last, own[:last]

    def window_lengths(self, split: HeldOut, context: int) -> list[int]:
        return [inputs.shape[1] for inputs, _ in self.held_out(split, 1, context)]

    def positions(self, split: HeldOut, context: int) -> int:
        """Return the number of tokens that the model reads to score the split."""
        return sum(inputs.numel() for inputs, _ in self.held_out(split, 1024, context))

    def text_bytes(self, split: HeldOut) -> int:
        """Return the bytes of text that the scored tokens stand for. A special token has none."""
        if f"{split}_ends" in self.arrays:
            sizes = self.arrays[f"{split}_bytes"]
            windows = islice(self._conversations(split, self.context), *self._range(split))
            return max(1, sum(int(sizes[a + 1 : b][scored].sum()) for a, b, scored in windows))
        if split == "test" and self.data.windows:
            scored = torch.cat([each[each != UNSCORED] for _, each in self.held_out(split, 1)])
            return max(
                1, len(ModelTokenizer.of_arrays(self.arrays).decode(scored.tolist()).encode())
            )
        return int(self.arrays["text_bytes"][SPLITS.index(split)])

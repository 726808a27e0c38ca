"""What a measure may ask of a causal language model: logits for some tokens, given a cache."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn


class Backend(Protocol):
    """A model in evaluation mode, which records no gradients.

    Logits come in two steps, since those of a long window would not fit in memory at once.
    """

    module: nn.Module
    embedding: nn.Module
    """The part of `module` that looks up the tokens."""
    device: torch.device
    vocab: int
    kernel: str | None = None
    """The kernels of the last generation, if they are ours."""

    @abstractmethod
    def new_cache(self, batch: int, capacity: int) -> Any:
        """Return an empty cache for `batch` sequences of up to `capacity` tokens."""

    @abstractmethod
    def features(self, tokens: Tensor, cache: Any = None) -> Tensor:
        """Run one pass, and return the output layer's input: [batch, time] -> [batch, time, width].

        With a cache, the tokens follow those that it holds, and are added to it.
        """

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocab] in float32, with the model's own scale or cap.

        A released model computes this in float32, whatever the type of its weights.
        """

    def read(self, tokens: Tensor, cache: Any = None) -> Tensor:
        """Return the `features` of tokens that may lie on another device."""
        return self.features(tokens.to(self.device), cache)

    def start_generation(self, prompt: int, new: int) -> Callable[[Tensor], Tensor]:
        """Return a function from a text's next tokens [1, time] to the logits after the last."""
        cache = self.new_cache(1, prompt + new)
        return lambda tokens: self.logits(self.read(tokens, cache)[:, -1])

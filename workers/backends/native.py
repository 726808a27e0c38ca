"""The backend for our own `Decoder`, which is also the model that trains, converts and is timed."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from workers.backends.protocol import Backend
from workers.errors import InputError
from workers.kernels import fused
from workers.model.blocks import Stack
from workers.model.cache import Cache
from workers.model.decoder import Decoder
from workers.model.decoding import Decoding, prefill
from workers.spec.base import Dtype


def autocast(device: torch.device, dtype: Dtype) -> torch.autocast:
    """Compute in `dtype`, whatever the type of the weights."""
    return torch.autocast(device.type, torch.bfloat16, dtype == "bfloat16")


@contextmanager
def evaluating(model: Stack, dtype: Dtype) -> Iterator[None]:
    """Run a model that may be in training without dropout, gradients or compiled code."""
    was_training = model.training
    model.eval()
    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        autocast(model.device, dtype),
        fused.also_without_gradients(next(model.parameters()).requires_grad),
    ):
        yield
    model.train(was_training)


class NativeBackend(Backend):
    """A pass without a cache computes in `dtype`. One with a cache has the weights' own type."""

    module: Decoder

    def __init__(self, model: Decoder, dtype: Dtype = "float32") -> None:
        self.module, self.embedding, self._dtype = model, model.embedding, dtype
        self.device, self.vocab = model.device, model.spec.shape.vocab
        self._decoding: Decoding | None = None

    def new_cache(self, batch: int, capacity: int) -> Cache:
        return self.module.new_cache(batch, capacity)

    def features(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        model = self.module
        with evaluating(model, self._dtype if cache is None else "float32"):
            return model.features(model.hidden(tokens, model.steps(tokens, cache)))

    def logits(self, features: Tensor) -> Tensor:
        with torch.no_grad(), autocast(self.device, self._dtype):
            return self.module.output(features).float()

    def start_generation(self, prompt: int, new: int) -> Callable[[Tensor], Tensor]:
        """Decode on the fast path. Its step is recorded again only for a longer text."""
        needed, table = prompt + new - 1, self.module.position_table
        if table is not None and needed > len(table.weight):
            raise InputError(
                f"the model has positions for {len(table.weight):,} tokens, but the text has "
                f"{prompt:,} and {new:,} more are asked for; shorten it, or lower max_tokens"
            )
        if self._decoding is None or self._decoding.cache.capacity < needed:
            self._decoding = None  # so that two caches are never held at once
            cache = self.new_cache(1, 256 * math.ceil(needed / 256))
            self._decoding = Decoding(self.module.eval(), cache)
        decoding, self.kernel = self._decoding, self._decoding.kernel
        decoding.cache.clear()

        def feed(tokens: Tensor) -> Tensor:
            if decoding.cache.length:
                return decoding.step(tokens).clone()  # The next step overwrites its own.
            return prefill(self.module, decoding.cache, tokens)

        return feed

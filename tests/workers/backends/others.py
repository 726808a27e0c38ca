"""Backends that only the tests have."""

import torch

from orchestrator.sizing.architecture import from_layers
from workers.backends import transformers
from workers.backends.protocol import Backend
from workers.backends.tracing import find_layers


class StandIn(Backend):
    """A subclass makes up its logits, and returns them as its features."""

    device, vocab = torch.device("cpu"), 256

    def new_cache(self, batch, capacity):
        raise NotImplementedError

    def logits(self, features):
        return features.float()


class InBlocks(Backend):
    """Reads `block` tokens at a time, through a real cache."""

    block = None

    def read(self, tokens, cache=None):
        if self.block is None:
            return super().read(tokens, cache)
        cache = self.new_cache(*tokens.shape) if cache is None else cache
        return torch.cat([self.features(part, cache) for part in tokens.split(self.block, 1)], 1)


class TransformersBackend(InBlocks, transformers.TransformersBackend):
    """A model as it was released, which is read `block` tokens at a time."""

    def __init__(self, model, block=None):
        super().__init__(model, from_layers("", find_layers(model), None, None).layout)
        self.block = block

"""Backends that only the tests have."""

import torch

from workers.backends.protocol import Backend


class StandIn(Backend):
    """A subclass makes up its logits, and returns them as its features."""

    device, vocab = torch.device("cpu"), 256

    def new_cache(self, batch, capacity):
        raise NotImplementedError

    def logits(self, features):
        return features.float()


class TransformersBackend(Backend):
    """Takes its logits from the model itself, which may scale or cap them after its last layer."""

    def __init__(self, model, block=None):
        self.module, self.embedding, self.block = model, model.get_input_embeddings(), block
        self.device, self.vocab = model.device, model.config.vocab_size

    def new_cache(self, batch, capacity):
        from transformers import DynamicCache

        return DynamicCache(config=self.module.config)

    def features(self, tokens, cache=None):
        found = self.module.base_model(tokens, cache=cache, use_cache=cache is not None)
        return found.last_hidden_state

    def logits(self, features):
        with self.module.lm_head.register_forward_pre_hook(lambda *_: features[None]):
            return self.module(torch.zeros(1, 1, dtype=torch.int64)).logits[0].float()

"""A model that is built to answer the questions of retrieval, or to fail at some."""

import re

import torch
import torch.nn.functional as F

from tests.workers.backends.others import StandIn
from workers.data.model_tokenizer import ModelTokenizer

BYTES = ModelTokenizer(description="", separator=0, start=10)


class Reader(StandIn):
    """It sees the last `window` characters of a prompt, and may be unable to follow chains."""

    def __init__(self, window=10**6, follows_chains=True, tokenizer=BYTES):
        self.tokenizer = tokenizer
        self.window, self.follows_chains, self.tokens_read = window, follows_chains, 0

    def new_cache(self, batch, capacity):
        return []

    def number(self, text, question):
        if name := re.search(r"pass key for the ([a-z ]+)\?", question):
            found = re.search(rf"\nThe pass key for the {name[1]} is (\d+)\.\n", text)
            return found and found[1]
        value = re.search(r"VAR \w+", question)[0]
        while self.follows_chains and (step := re.search(rf"\n{value} = (.+)\n", text)):
            text, value = text[: step.start()], step[1]
        return value if value.isdigit() else None

    def features(self, tokens, cache=None):
        self.tokens_read += tokens.numel()
        text, said = self.tokenizer.spelled_out(tokens[0].tolist()), ""
        assert len(cache) < 2, "a question was left in the cache"
        if cache:
            said = f" {self.number(cache[0][-self.window :], text) or '?????'}"
        cache.append(text)
        written = [0] * tokens.numel() + self.tokenizer.encode(said, add_special_tokens=False)
        return 50 * F.one_hot(torch.tensor([written[-tokens.numel() :]]), 300)

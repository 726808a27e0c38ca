"""Continues a text, by greedy decoding or by sampling."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from workers.backends.protocol import Backend
from workers.data.model_tokenizer import ModelTokenizer
from workers.errors import InputError
from workers.spec.base import Size, Spec

Tokens = Sequence[int]


class Sampling(Spec):
    """How the next token is chosen. At temperature 0, it is always the most likely one."""

    max_tokens: Size = 64
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_k: Size | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None

    def choose(self, logits: Tensor, random: torch.Generator) -> int:
        if not self.temperature:
            return int(logits.argmax())
        best, tokens = logits.double().cpu().topk(min(self.top_k or len(logits), len(logits)))
        chances = ((best - best[0]) / self.temperature).softmax(0)
        chances[chances.cumsum(0) - chances >= self.top_p] = 0
        return int(tokens[torch.multinomial(chances, 1, generator=random)])


class LanguageModel:
    """A model with its tokenizer. `module` is the torch module, from tokens to logits."""

    def __init__(self, backend: Backend, tokenizer: ModelTokenizer) -> None:
        self.backend, self.tokenizer = backend, tokenizer
        self.module = backend.module.eval().requires_grad_(False)

    def __repr__(self) -> str:
        parameters = sum(each.numel() for each in self.module.parameters())
        return f"LanguageModel({parameters:,} parameters, on {self.backend.device})"

    def __call__(self, tokens: Tensor) -> Tensor:
        """[batch, time] -> [batch, time, vocab]"""
        logits = self.backend.logits(self.backend.read(tokens).flatten(0, 1))
        return logits.view(*tokens.shape, -1)

    @property
    def kernel(self) -> str | None:
        """The kernels of the last generation, as `Decoding` names them."""
        return self.backend.kernel

    def generate(
        self,
        text: str,
        max_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """Return the text's continuation, up to the model's end token or `max_tokens` tokens."""
        sampling = Sampling.parse(
            {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k}
            | {"top_p": top_p, "seed": seed}
        )
        if not temperature and (top_k or top_p < 1):
            raise InputError("top_k and top_p apply to sampling; give a temperature above 0 too")
        prompt = self.tokenizer.encode(text) or [self.tokenizer.start]
        whole = self.tokenizer.decode([*prompt, *self.continue_tokens(prompt, sampling)])
        # Decoded alone, the continuation could lose the space before its first word.
        return whole[len(self.tokenizer.decode(prompt)) :]

    def continue_tokens(self, prompt: Tokens, sampling: Sampling) -> Iterator[int]:
        """Yield the tokens that follow a prompt, without the end token."""
        feed = self.backend.start_generation(len(prompt), sampling.max_tokens)
        random, known = torch.Generator(), self.tokenizer.plain.vocab  # a table may have spare rows
        random.manual_seed(random.seed() if sampling.seed is None else sampling.seed)
        unread = prompt
        for _ in range(sampling.max_tokens):
            logits = feed(torch.tensor([unread], device=self.backend.device))
            token = sampling.choose(logits.flatten()[:known], random)
            if token in (self.tokenizer.separator, *self.tokenizer.stops):
                return
            yield token
            unread = [token]

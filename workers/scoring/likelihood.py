"""Gives the continuations of prompts their probabilities."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from workers.backends.logits import by_token
from workers.backends.protocol import Backend
from workers.scoring.generation import Tokens
from workers.tasks.base import predicted

PASS_TOKENS = 2048  # with padding


def log_likelihoods(
    backend: Backend, pairs: Sequence[tuple[Tokens, Tokens]]
) -> list[tuple[float, bool]]:
    """Return each continuation's log-probability after its prompt, and whether it is greedy."""
    # The one-token answers to a question all have the same input, which is run once.
    by_input = defaultdict(list)
    for index, (prompt, continuation) in enumerate(pairs):
        by_input[(*prompt, *continuation)[:-1]].append(index)
    waiting, found = sorted(by_input, key=len, reverse=True), {}
    while waiting:
        size = max(1, PASS_TOKENS // len(waiting[0]))
        batch, waiting = waiting[:size], waiting[size:]
        tokens = pad_sequence(list(map(torch.tensor, batch)), batch_first=True)
        for inputs, features in zip(batch, backend.read(tokens), strict=True):
            for index in by_input[inputs]:
                targets = torch.tensor(pairs[index][1])
                own = features[len(inputs) - len(targets) : len(inputs)]
                figures = by_token(backend, predicted, own, targets)
                found[index] = -float(figures["loss"].sum()), bool(figures["accuracy"].all())
    return [found[index] for index in range(len(pairs))]

"""Finds the tokens of a text that need the long context (Fang and others, 2025: LongPPL).

A key token's loss is under 2 nats, and more than 2 nats higher if the model sees a short context.
"""

import torch
from torch import Tensor

from workers.backends.logits import by_token
from workers.backends.protocol import Backend
from workers.tasks.base import UNSCORED, predicted

LEAST_CONTEXT = 2048  # below it, the search would cost much and find few tokens
LONGEST_SHORT_CONTEXT = 4096
KNOWN_NATS = 2.0
GAINED_NATS = 2.0


def short_context(context: int) -> int | None:
    """Return the short context that a context is compared with, or None if it is not long."""
    return min(context // 8, LONGEST_SHORT_CONTEXT) if context >= LEAST_CONTEXT else None


def key_tokens(
    released: Backend, inputs: Tensor, targets: Tensor, features: Tensor, short: int
) -> Tensor:
    """Return which of a window's targets [time] are key tokens, given the window's `features`.

    Each block of `short` tokens is read again after the block before it alone. The window's first
    token stays, since a model may depend on its start token.
    """
    is_key = torch.zeros(len(targets), dtype=torch.bool)
    for start in range(2 * short, len(targets), short):
        places = start + (targets[start : start + short] != UNSCORED).nonzero()[:, 0]
        if not len(places):
            continue
        nats = by_token(released, predicted, features[places], targets[places])["loss"]
        places, nats = places[nats < KNOWN_NATS], nats[nats < KNOWN_NATS]
        if not len(places):
            continue
        recent = torch.cat((inputs[:1], inputs[start - short + 1 : start + short]))
        again = released.read(recent[None])[0, places - (start - short)]
        gain = by_token(released, predicted, again, targets[places])["loss"] - nats
        is_key[places] = gain > GAINED_NATS
    return is_key

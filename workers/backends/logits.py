"""Computes with the logits of many tokens, while holding only those of one block.

A block's results go into a tensor that already exists. Small tensors that outlived their block
would lie between the freed logits, and the system's allocator could then not use that space again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from workers.backends.protocol import Backend
from workers.model.decoder import Decoder

BLOCK_LOGITS = {"cpu": 2**22, "cuda": 2**26}
LEAST_BLOCK_TOKENS = 64  # with fewer, reading the output layer would take most of the time

Figures = dict[str, Tensor]  # by name, each with a number for each token


def block_tokens(vocab: int, device: str) -> int:
    return max(LEAST_BLOCK_TOKENS, BLOCK_LOGITS[device] // vocab)


def _blocks(rows: Tensor, vocab: int) -> Iterator[slice]:
    size = block_tokens(vocab, rows.device.type)
    return (slice(start, start + size) for start in range(0, len(rows), size))


def by_token(
    backend: Backend, measure: Callable[..., Figures], features: Tensor, *others: Tensor
) -> Figures:
    """Return `measure(logits, *others)` for all tokens, in float64 on the CPU.

    `features` is [tokens, width], and each of the `others` has a row for each token.
    """
    others = tuple(each.to(features.device) for each in others)
    found: Figures = defaultdict(lambda: torch.empty(len(features), device=features.device))
    for block in _blocks(features, backend.vocab):
        figures = measure(backend.logits(features[block]), *(each[block] for each in others))
        for name in figures:
            found[name][block] = figures[name]
        del figures
    return {name: values.cpu().double() for name, values in found.items()}


def summed_loss(
    model: Decoder, loss_of: Callable[..., Tensor], hidden: Tensor, *others: Tensor
) -> Tensor:
    """Return the sum of `loss_of(logits, *others)` over the blocks of `hidden` [tokens, width].

    Each block is differentiated at once, so that its logits need not wait for the backward pass.
    The gradient reaches only `hidden`, which suits a model whose output layer is frozen.
    """
    total, gradient = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
    with torch.enable_grad(), torch.autocast(hidden.device.type, enabled=False):
        for block in _blocks(hidden, model.spec.shape.vocab):
            part = hidden.detach()[block].requires_grad_()
            loss = loss_of(model.logits(part), *(each[block] for each in others))
            (gradient[block],) = torch.autograd.grad(loss, part)
            total += loss.detach()
            del loss
    # This is zero, and its gradient by `hidden` is the loss's.
    return total + ((hidden - hidden.detach()).float() * gradient).sum()

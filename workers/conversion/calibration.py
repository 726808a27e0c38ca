"""Measures how a model's cached rows vary, and how much each of their directions matters.

Let z be a row, and g the gradient by z of a loss whose targets the model has sampled itself. An
error e in z then adds about (g·e)² / 2 to the KL divergence from the model. Conversions, balancing
and the fitted formats each take their own moments of z and g. Only their sums are kept, so memory
does not grow with the text.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.data.arrays import Arrays
from workers.spec.data import TaskData
from workers.spec.events import Event, Progress
from workers.tasks.base import Batch
from workers.tasks.registry import make_task

Place = tuple[int, str]
"""A layer, and the name of some of its rows."""
Watch = Callable[[int, str, Tensor], Tensor]
"""Takes a place and its rows, and returns the rows that the model must go on with."""


def training_windows(data: TaskData, arrays: Arrays | None, size: int, tokens: int) -> list[Batch]:
    """Return about so many tokens of the training split, in windows that are always the same."""
    task, count = make_task(data, arrays, size, seed=0), math.ceil(tokens / size)
    return [task.batch(window, 1) for window in range(min(task.examples or count, count))]


def sampled_loss(logits: Tensor, draws: Tensor) -> Tensor:
    """Return the loss on targets that the uniform `draws` pick from the model's predictions."""
    shares = logits.detach().softmax(-1).cumsum(-1)
    targets = torch.searchsorted(shares, draws.to(logits.device))[:, 0]
    return F.cross_entropy(logits, targets.clamp(max=logits.shape[1] - 1), reduction="sum")


def summed_moments(
    windows: Sequence[Tensor],
    loss_of: Callable[[int, Tensor, Watch], Tensor],
    moments_of: Callable[[Tensor, Tensor], Sequence[Tensor]],
) -> Generator[Event, None, dict[Place, list[Tensor]]]:
    """Take each window forward and back, and return each place's sums of `moments_of(z, g)`.

    `loss_of(number, draws, watch)` runs a window, and returns its `sampled_loss`.
    """
    sums: dict[Place, Any] = defaultdict(list)
    watched: dict[Place, Tensor] = {}
    random = torch.Generator().manual_seed(0)

    def watch(layer: int, name: str, rows: Tensor) -> Tensor:
        watched[layer, name] = rows.requires_grad_()
        return rows

    for number, tokens in enumerate(windows):
        with torch.enable_grad():
            loss = loss_of(number, torch.rand(tokens.shape[1], 1, generator=random), watch)
            gradients = torch.autograd.grad(loss, [*watched.values()], materialize_grads=True)
        for (place, rows), gradient in zip(watched.items(), gradients, strict=True):
            found = moments_of(rows.detach()[0], gradient[0])
            sums[place] = [*map(torch.add, found, sums[place])] or found
        yield Progress(0.0)
    return dict(sums)

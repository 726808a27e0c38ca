"""Operations that use a fused kernel for float32 training on a CPU, and torch everywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.kernels import softmax

# When a query sees more keys, torch's kernel wastes little and uses the processor's cache better.
MAX_VISIBLE_KEYS = 2048
LANES = 8  # The kernels take rows whose width is a multiple of this.
_SCORES = ContextVar("scores", default=False)


@contextmanager
def also_without_gradients(enabled: bool) -> Iterator[None]:
    """Use the kernels for scoring too. Compiling them pays only for a model that trains here."""
    token = _SCORES.set(enabled)
    try:
        yield
    finally:
        _SCORES.reset(token)


def applies_to(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    trains = x.requires_grad and torch.is_grad_enabled()
    return x.is_cpu and x.dtype == torch.float32 and (trains or _SCORES.get())


def rms_norm(x: Tensor, gain: Tensor | None, epsilon: float) -> Tensor:
    if gain is not None and applies_to(x) and not len(gain) % LANES:
        from workers.kernels.cpu import training

        return training.rms_norm(x, gain, epsilon)
    return F.rms_norm(x, x.shape[-1:], None if gain is None else gain.to(x.dtype), epsilon)


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy of the logits x·weightᵀ, for x [tokens, width]."""
    if applies_to(x):
        from workers.kernels.cpu import training

        return training.linear_cross_entropy(x, weight, targets)
    return F.cross_entropy(F.linear(x, weight).float(), targets)


def attend(query: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float) -> Tensor:
    """Return causal attention, as `softmax.attend` does."""
    time = query.shape[2]
    fits = (
        keys.shape == (len(query), keys.shape[1], time, query.shape[3])
        and values.shape[:3] == keys.shape[:3]
        and not (
            query.shape[1] % keys.shape[1] or time % 16 or keys.shape[3] % 8 or values.shape[3] % 8
        )
    )
    if applies_to(query) and fits and min(time, window or time) <= MAX_VISIBLE_KEYS:
        from workers.kernels.cpu import causal

        return causal.attend(query, keys, values, window, scale)
    return softmax.attend(query, keys, values, window, scale)

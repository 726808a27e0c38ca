"""Measures how a released model's keys and values vary, and how much each direction matters.

For each layer, z is a token's keys before RoPE, followed by its values. g is the gradient by z of a
loss whose targets the model has sampled itself, so an error e in z adds about (g·e)² / 2 to the KL
divergence from the model. Some tokens, such as the first, have far larger gradients than others.
So each token's z is weighted by |g|², and only the direction of its g counts.

Only sums of a fixed size are kept, so memory does not grow with the text.
"""

import math
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workers.backends.logits import summed_loss
from workers.data.arrays import Arrays, Prepared, drafting
from workers.mixers.attention import Attention
from workers.model.decoder import Decoder
from workers.spec.events import Event, Notice, Progress
from workers.spec.jobs import ConvertedWeights
from workers.tasks.language import LanguageTask


@dataclass(frozen=True)
class Statistics:
    """One layer's means over the calibration text."""

    mean: Tensor
    """The weighted mean of z."""
    moment: Tensor
    """The weighted mean of z·zᵀ."""
    fisher: Tensor
    """The mean of g·gᵀ / |g|²."""

    def mapped(self, forward: Tensor, back: Tensor) -> "Statistics":
        """Return the statistics of forward·z, from which `back` rebuilds z."""
        return Statistics(
            forward @ self.mean, forward @ self.moment @ forward.T, back.T @ self.fisher @ back
        )


class _Sums:
    def __init__(self, mixer: Attention) -> None:
        self._first = mixer.project.parts["query"]
        size, device = len(mixer.project.weight) - self._first, mixer.project.weight.device
        self._tokens, self._weight, self._z = 0, 0.0, torch.zeros(size, device=device)
        self._zz, self._gg = torch.zeros(2, size, size, device=device)

    def watch(self, _module: object, _inputs: object, projected: Tensor) -> None:
        projected.register_hook(partial(self._add, projected.detach()))

    def _add(self, projected: Tensor, gradient: Tensor) -> None:
        z, g = (each[0, :, self._first :].float() for each in (projected, gradient))
        weights = g.square().sum(1).clamp(min=1e-20)
        self._weight += weights.sum().item()
        self._tokens += len(z)
        self._z += weights @ z
        self._zz.addmm_(z.T * weights, z)
        self._gg.addmm_(g.T / weights, g)

    def means(self) -> Statistics:
        return Statistics(self._z / self._weight, self._zz / self._weight, self._gg / self._tokens)


def sampled_loss(logits: Tensor, draws: Tensor) -> Tensor:
    """Return the loss on targets that the uniform `draws` pick from the model's predictions."""
    targets = torch.searchsorted(logits.detach().softmax(-1).cumsum(-1), draws)[:, 0]
    return F.cross_entropy(logits, targets.clamp(max=logits.shape[1] - 1), reduction="sum")


def _backward(model: Decoder, tokens: Tensor, random: torch.Generator) -> None:
    """Run a window forward and back."""
    embedded = model.embed(model.embedding, tokens).requires_grad_()
    hidden = model.transform(embedded, model.steps(tokens))[0]
    draws = torch.rand(len(hidden), 1, generator=random).to(hidden.device)
    summed_loss(model, sampled_loss, hidden, draws).backward()


def calibrate(
    conversion: ConvertedWeights, model: Decoder, corpus: Arrays
) -> Generator[Event, None, Prepared]:
    """Return the released model's statistics. They are measured once on each node."""
    context, key = model.spec.shape.context, f"{conversion.calibration_id}-{model.device.type}"
    with drafting(key) as draft, ExitStack() as hooks:
        if draft:
            task = LanguageTask(conversion.corpus, corpus, context, seed=0)
            windows = min(task.examples, math.ceil(conversion.calibration_tokens / context))
            yield Notice(f"calibrating on {windows * context:,} tokens, once for all variants")
            random, layers = torch.Generator().manual_seed(0), []
            for mixer in model.mixers:
                assert isinstance(mixer, Attention)
                layers.append(_Sums(mixer))
                hooks.enter_context(mixer.project.register_forward_hook(layers[-1].watch))
            for window in range(windows):
                with torch.enable_grad():
                    _backward(model, task.batch(window, 1)[0].to(model.device), random)
                yield Progress(0.0)
            for sums in layers:
                for name, mean in vars(sums.means()).items():
                    draft.append(name, mean[None].cpu(), np.float32)
    return Prepared(key)


def layer_statistics(calibration: Arrays, layer: int) -> Statistics:
    means = (calibration[field.name][layer] for field in fields(Statistics))
    return Statistics(*(torch.from_numpy(np.array(each, np.float64)) for each in means))

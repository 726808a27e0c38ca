"""The statistics that the conversions need of a released model's layers.

Here z is a token's keys before RoPE, followed by its values. Some tokens, such as the first, have
far larger gradients than others. So each z is weighted by |g|², and only the direction of g counts.
"""

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from workers.backends.logits import summed_loss
from workers.conversion.calibration import Watch, sampled_loss, summed_moments, training_windows
from workers.data.arrays import Arrays, Prepared, drafting
from workers.model.decoder import Decoder
from workers.spec.events import Event, Notice
from workers.spec.jobs import ConvertedWeights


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


def _moments(first: int, projected: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    z, g = projected[:, first:].float(), gradient[:, first:].float()
    weights = g.square().sum(1).clamp(min=1e-20)
    return weights.sum(), weights @ z, z.T * weights @ z, g.T / weights @ g


def _loss(
    model: Decoder, windows: list[Tensor], number: int, draws: Tensor, watch: Watch
) -> Tensor:
    def hook(layer: int, _module: nn.Module, _inputs: object, projected: Tensor) -> Tensor:
        return watch(layer, "projected", projected)

    with ExitStack() as hooks:
        for layer, mixer in enumerate(model.mixers):
            project = mixer.get_submodule("project")
            hooks.enter_context(project.register_forward_hook(partial(hook, layer)))
        hidden = model.hidden(windows[number], model.steps(windows[number]))[0]
    return summed_loss(model, sampled_loss, hidden, draws)


def calibrate(
    job: ConvertedWeights, model: Decoder, corpus: Arrays
) -> Generator[Event, None, Prepared]:
    """Return the released model's statistics. They are measured once on each node."""
    shape, key = model.spec.shape, f"{job.calibration_id}-{model.device.type}"
    with drafting(key) as draft:
        if draft:
            batches = training_windows(job.corpus, corpus, shape.context, job.calibration_tokens)
            windows = [each[0].to(model.device) for each in batches]
            tokens = len(windows) * shape.context
            yield Notice(f"calibrating on {tokens:,} tokens, once for all variants")
            moments = partial(_moments, shape.heads * shape.head_dim)
            sums = yield from summed_moments(windows, partial(_loss, model, windows), moments)
            for weight, z, zz, gg in sums.values():
                for name, mean in vars(Statistics(z / weight, zz / weight, gg / tokens)).items():
                    draft.append(name, mean[None].cpu(), np.float32)
    return Prepared(key)


def layer_statistics(calibration: Arrays, layer: int) -> Statistics:
    means = (calibration[field.name][layer] for field in fields(Statistics))
    return Statistics(*(torch.from_numpy(np.array(each, np.float64)) for each in means))

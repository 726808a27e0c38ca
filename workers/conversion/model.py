"""Calibrates a released model, converts each layer, and builds the model with the new mixers."""

from collections.abc import Generator, Mapping
from contextlib import ExitStack
from dataclasses import fields
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from workers.backends.logits import summed_loss
from workers.conversion.calibration import Watch, sampled_loss, summed_moments, training_windows
from workers.conversion.layer import Layer, Statistics
from workers.conversion.registry import CONVERSIONS
from workers.data.arrays import Arrays, Prepared, drafting
from workers.mixers.attention import Attention
from workers.model.decoder import Decoder
from workers.released.loading import held_dtype
from workers.spec.attention import AttentionSpec
from workers.spec.events import Event, Notice, Progress
from workers.spec.jobs import ConvertedWeights
from workers.spec.model import ModelSpec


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


def convert(
    conversion: ConvertedWeights, released: Decoder, corpus: Arrays
) -> Generator[Event, None, dict[str, Tensor]]:
    """Return the converted mixers' weights, by their names in the model."""
    calibration = yield from calibrate(conversion, released, corpus)
    weights: dict[str, Tensor] = {}
    for layer, (mixer, target) in enumerate(
        zip(released.mixers, conversion.model.mixers, strict=True)
    ):
        assert isinstance(mixer, Attention)
        assert isinstance(target, AttentionSpec)
        converted = Layer.of(mixer, layer_statistics(calibration, layer))
        for each in CONVERSIONS:
            converted = each.convert(converted, target)
        own = converted.weights(mixer)
        weights |= {f"blocks.{layer}.mixer.{name}": each for name, each in own.items()}
        yield Progress(0.0)
    return weights


def with_mixers(
    released: Decoder, spec: ModelSpec, mixers: Mapping[str, Tensor], trainable: bool = False
) -> Decoder:
    """Return a model with these mixers, which shares all its other weights with the released one.

    Trainable mixers are in float32, and all else is frozen.
    """
    dtype = torch.float32 if trainable else released.embedding.weight.dtype
    own = {name: each.to(released.device, held_dtype(name, dtype)) for name, each in mixers.items()}
    with torch.device("meta"):
        model = Decoder(spec)
    model.load_state_dict(released.state_dict() | own, assign=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trainable and name in own)
    return model.train(trainable)

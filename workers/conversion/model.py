"""Converts every layer of a released model, and builds the model that has the new mixers."""

from collections.abc import Generator, Mapping

import torch
from torch import Tensor

from workers.conversion.layer import Layer
from workers.conversion.registry import CONVERSIONS
from workers.conversion.statistics import calibrate, layer_statistics
from workers.data.arrays import Arrays
from workers.mixers.attention import Attention
from workers.model.decoder import Decoder
from workers.released.loading import held_dtype
from workers.spec.attention import AttentionSpec
from workers.spec.events import Event, Progress
from workers.spec.jobs import ConvertedWeights
from workers.spec.model import ModelSpec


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

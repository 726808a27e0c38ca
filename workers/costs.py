"""What a model costs, counted on the meta device: no weight is allocated."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from workers.errors import InputError
from workers.model import Decoder
from workers.spec.model import ModelSpec


@dataclass(frozen=True)
class Costs:
    """Multiply-adds take no discount for the causal mask, as is usual in print."""

    spec: ModelSpec
    parameters: int
    matrix_entries: int
    """The weights that every token is multiplied by: linear layers and the output embedding."""

    @property
    def forward_macs(self) -> int:
        """One pass over the shape's context."""
        shape = self.spec.shape
        mixing = sum(mixer.mixing_macs(shape, shape.context) for mixer in self.spec.mixers)
        return shape.context * (self.matrix_entries + mixing)

    def decode_macs(self, context: int) -> int:
        """One sequence's decode step."""
        mixing = sum(mixer.decode_macs(self.spec.shape, context) for mixer in self.spec.mixers)
        return self.matrix_entries + mixing


@cache
def costs(spec: ModelSpec) -> Costs:
    with torch.device("meta"):
        model = Decoder(spec)
    linear = sum(each.weight.numel() for each in model.modules() if isinstance(each, nn.Linear))
    parameters = sum(weight.numel() for weight in model.parameters())
    return Costs(spec, parameters, linear + model.embedding.weight.numel())


def match_parameters(spec: ModelSpec, target: int) -> ModelSpec:
    """Resize the feed-forward layers to come as near to `target` parameters as they can."""
    ffn, have = spec.shape.ffn, costs(spec).parameters
    per_unit = costs(spec.reshaped(ffn=ffn + 1)).parameters - have
    matched = ffn + round((target - have) / per_unit)
    if matched < 1:
        raise InputError(
            f"match: it has more than the baseline's {target:,} parameters even with no "
            "feed-forward layer; shrink its mixer or raise the scale's ffn"
        )
    return spec.reshaped(ffn=matched)

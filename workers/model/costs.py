"""Counts a model's parameters and operations on the meta device, which allocates nothing."""

from dataclasses import dataclass
from functools import cache

import torch

from workers.errors import InputError
from workers.model.weights import build_model
from workers.spec.base import ELEMENT_BYTES
from workers.spec.jobs import TimingJob
from workers.spec.model import ModelSpec


@dataclass(frozen=True)
class Costs:
    """A model's costs. As in papers, multiply-adds (MACs) take no discount for the causal mask."""

    spec: ModelSpec
    parameters: int
    matrix_macs: int
    """The MACs of linear layers and of the output layer, in one pass over the shape's context."""

    @property
    def matrix_entries(self) -> int:
        """The number of weights that each token of a decoder is multiplied by."""
        return self.matrix_macs // self.spec.shape.context

    @property
    def forward_macs(self) -> int:
        """The MACs of one pass over the context. A translator reads a source of that length too."""
        shape, own, cross = self.spec.shape, self.spec.mixers, self.spec.cross_mixers
        mixers = [*own, *own, *cross] if cross else own
        mixing = sum(mixer.mixing_macs(shape, shape.context) for mixer in mixers)
        return self.matrix_macs + shape.context * mixing

    def parameters_at(self, context: int) -> int:
        """Count the parameters once any position table has been made as long as the context."""
        shape = self.spec.shape
        return self.parameters + shape.has_position_table * (context - shape.context) * shape.width

    def decode_macs(self, context: int) -> int:
        """Count the MACs of one decode step for one sequence."""
        mixing = 0
        for mixer, slots in zip(self.spec.mixers, self.spec.cache_layout().layers, strict=False):
            seen = next((slot.budget.seen(context) for slot in slots if slot.budget), context)
            mixing += mixer.decode_macs(self.spec.shape, seen)
        return self.matrix_entries + mixing


@cache
def costs(spec: ModelSpec) -> Costs:
    if hosted := spec.hosted:
        return Costs(spec, hosted.parameters, hosted.matrix_entries * spec.shape.context)
    with torch.device("meta"):
        model = build_model(spec)
    return Costs(spec, sum(weight.numel() for weight in model.parameters()), model.matrix_macs())


def timed_batch(job: TimingJob, spec: ModelSpec, context: int, batch: int) -> int:
    """Return the number of sequences that a cell decodes. It is 0 if none fits in `job.memory`."""
    if job.memory is None:
        return batch
    element, layout = ELEMENT_BYTES[job.dtype], spec.cache_layout()
    weights = element * costs(spec).parameters_at(context) + layout.shared_bytes()
    room = max(0, job.memory - weights)
    return min(batch, room // max(1, layout.stored_bytes(context, element)))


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

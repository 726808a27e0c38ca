"""Mamba-2 (arXiv 2405.21060), in attention's terms: its x, B and C are the value, key and query."""

import torch
from torch import Tensor, nn

from workers.kernels.fused import rms_norm
from workers.kernels.step import Step
from workers.mixers.base import Mixer
from workers.mixers.gating import Decay, ShortConvolution
from workers.mixers.layers import Projections, merge_heads, split_heads
from workers.spec.recurrent import Mamba2Spec
from workers.spec.shape import RMS_EPSILON, Shape


class Mamba2(Mixer):
    replayable = True

    def __init__(self, spec: Mamba2Spec, shape: Shape) -> None:
        super().__init__()
        self.spec, self.head_dim = spec, shape.head_dim
        heads, channels = spec.heads(shape), spec.conv_channels(shape)
        inner = heads * shape.head_dim
        self.project = Projections(shape.width, {"gate": inner, "vkq": channels, "decay": heads})
        self.value_key_query = [inner, *[spec.groups * spec.state_dim] * 2]
        self.project.matrix_rows[1:2] = self.value_key_query
        self.conv = ShortConvolution(channels, bias=True)
        self.decay = Decay(heads)
        self.skip = nn.Parameter(torch.ones(heads))
        self.gain = nn.Parameter(torch.ones(inner))
        self.out = nn.Linear(inner, shape.width, shape.bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        groups, state_dim = self.spec.groups, self.spec.state_dim
        parts = self.project.split(x)
        value, *shared = self.conv(parts["vkq"], step).split(self.value_key_query, dim=-1)
        value = split_heads(value, self.head_dim)
        key, query = (
            split_heads(y, state_dim).repeat_interleave(len(self.skip) // groups, 1) for y in shared
        )
        log_decay, interval = self.decay(parts["decay"])
        out = step.recur("state", query, key, interval * value, log_decay).to(value.dtype)
        out = step.swiglu(parts["gate"], merge_heads(out + self.skip[:, None, None] * value))
        out = rms_norm(out.reshape(*x.shape[:2], groups, -1), None, RMS_EPSILON).flatten(2)
        y: Tensor = self.out(out * self.gain)
        return y

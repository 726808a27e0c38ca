"""Gated DeltaNet (arXiv 2412.06464), and Kimi Delta Attention (KDA, arXiv 2510.26692).

Both use the delta rule: they store the difference between a key's value and what the state already
returns for that key. KDA decays each key channel on its own, and computes that decay and its output
gate through low-rank projections. Its sigmoid gate starts half open, where the other's SiLU starts
nearly shut. That handicaps KDA in a short `classic` run, but not if W_O starts at zero.
"""

import torch
from torch import Tensor, nn

from workers.kernels.step import Step
from workers.mixers.base import Mixer
from workers.mixers.gating import Decay, ShortConvolution
from workers.mixers.layers import Projections, RMSNorm, merge_heads, split_heads
from workers.spec.shape import Shape


class DeltaRule(Mixer):
    replayable = True

    def __init__(self, shape: Shape, per_channel: bool) -> None:
        super().__init__()
        heads, dim = shape.heads, shape.head_dim
        self.head_dim, self.per_channel = dim, per_channel
        gates = (
            {"gate": dim, "decay": dim} if per_channel else {"gate": heads * dim, "decay": heads}
        )
        self.project = Projections(shape.width, {"qkv": 3 * heads * dim, **gates, "beta": heads})
        self.project.matrix_rows[:1] = [heads * dim] * 3
        if per_channel:
            self.gate_up = nn.Linear(dim, heads * dim, bias=False)
            self.decay_up = nn.Linear(dim, heads * dim, bias=False)
        self.conv = ShortConvolution(3 * heads * dim)
        self.decay = Decay(heads, dim if per_channel else 1)
        self.norm = RMSNorm(dim)
        self.out = nn.Linear(heads * dim, shape.width, shape.bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        parts = self.project.split(x)
        query, key, value = split_heads(self.conv(parts["qkv"], step), self.head_dim).chunk(3, 1)
        query, key = _unit_length(query) * self.head_dim**-0.5, _unit_length(key)
        log_decay, _ = self.decay(
            self.decay_up(parts["decay"]) if self.per_channel else parts["decay"]
        )
        beta = split_heads(parts["beta"].sigmoid(), 1)
        out = merge_heads(self.norm(step.recur("state", query, key, value, log_decay, beta)))
        if self.per_channel:
            out = out * self.gate_up(parts["gate"]).sigmoid()
        else:
            out = step.swiglu(parts["gate"], out)
        y: Tensor = self.out(out)
        return y


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)

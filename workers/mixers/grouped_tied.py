"""Grouped-tied attention (Zadouri, Strauss and Dao, arXiv 2505.21487).

Each group of heads has one state, which is its value. The state's first half, unrotated, is also
half of its key. The other half of every key is one rotated projection that all groups share.
A cached row holds that half and then the states, so the first group's key lies in one piece.
A decode step reads each row once, and with G groups does G times the least arithmetic for that.
"""

import torch
from torch import Tensor, nn

from workers.kernels.step import Step
from workers.mixers.base import Mixer
from workers.mixers.layers import Projections, merge_heads, split_heads
from workers.spec.grouped_tied import GroupedTiedSpec
from workers.spec.shape import Shape


class GroupedTiedAttention(Mixer):
    replayable = True

    def __init__(self, spec: GroupedTiedSpec, shape: Shape) -> None:
        super().__init__()
        self.spec, self.dim, self.half_dim = spec, shape.head_dim, shape.head_dim // 2
        self.rope_width = self.half_dim if shape.rotary else 0
        inner, self.states = shape.heads * self.dim, spec.kv_heads * self.dim
        parts = {"query": inner, "value": self.states, "key_rope": self.half_dim}
        self.project = Projections(shape.width, parts, shape.bias)
        self.out = nn.Linear(inner, shape.width, shape.bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        parts = self.project.split(x)
        query, query_rope = split_heads(parts["query"], self.dim).chunk(2, dim=-1)
        query_rope = step.rotate(query_rope, self.rope_width)
        key_rope = step.rotate(parts["key_rope"][:, None], self.rope_width)
        rows = step.append("tied", torch.cat((key_rope, parts["value"][:, None]), dim=-1))
        if step.decoding:
            out = self._on_whole_rows(query, query_rope, rows, step)
        else:
            values = split_heads(rows[:, 0, :, self.half_dim :], self.dim)
            shared = rows[..., : self.half_dim].expand(-1, values.shape[1], -1, -1)
            keys = torch.cat((values[..., : self.half_dim], shared), dim=-1)
            out = self._attend(torch.cat((query, query_rope), dim=-1), keys, values, step)
        y: Tensor = self.out(merge_heads(out))
        return y

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, step: Step) -> Tensor:
        return step.attend(
            query, keys, values, self.spec.window, self.dim**-0.5, sinks=self.spec.sinks or 0
        )

    def _on_whole_rows(self, query: Tensor, query_rope: Tensor, rows: Tensor, step: Step) -> Tensor:
        """Attend without copying the cache: each query is zero outside its own group's half."""
        (batch, heads), groups = query.shape[:2], self.spec.kv_heads
        padded = query.new_zeros(batch, groups, heads // groups, groups, self.dim)
        own = padded.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)  # [batch, groups, its heads, dim]
        own[..., : self.half_dim] = query[:, :, 0].unflatten(1, (groups, -1))
        tied = padded.view(batch, heads, 1, self.states)[..., : -self.half_dim]
        keys, values = rows[..., : self.states], rows[..., self.half_dim :]
        out = self._attend(torch.cat((query_rope, tied), -1), keys, values, step).view_as(padded)
        return out.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2).reshape(batch, heads, 1, self.dim)

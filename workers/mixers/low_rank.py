"""Low-rank attention: the cache holds one narrow projection of a token's keys and values.

The projection is from before RoPE, so every step rebuilds all keys and rotates them. A decode step
does not rebuild the values. It sums the cached rows, and applies the values' matrix to that sum.
"""

import torch
from torch import Tensor, nn

from workers.kernels.step import Step
from workers.mixers.attention import head_norms
from workers.mixers.base import Mixer
from workers.mixers.layers import Projections, merge_heads, split_heads
from workers.spec.attention import AttentionSpec
from workers.spec.shape import Shape


class LowRankAttention(Mixer):
    def __init__(self, spec: AttentionSpec, shape: Shape) -> None:
        super().__init__()
        assert isinstance(spec.rank, int)
        self.spec, self.head_dim, self.rope_width = spec, shape.head_dim, spec.rope_width(shape)
        self.scale, inner = shape.attention_scale, shape.heads * shape.head_dim
        self.project = Projections(
            shape.width, {"query": inner, "latent": spec.rank}, shape.has_bias("qkv")
        )
        # The bias holds the mean key and value, which then take none of the rank.
        self.up = Projections(
            spec.rank, dict.fromkeys(("key", "value"), spec.kv_width(shape)), bias=True
        )
        self.norms = head_norms(("query", "key") if spec.qk_norm else (), shape)
        self.replayable = not spec.qk_norm  # each layer would keep its normed keys
        self.out = nn.Linear(inner, shape.width, shape.has_bias("out"))

    def _heads(self, name: str, x: Tensor) -> Tensor:
        heads = split_heads(x, self.head_dim)
        return self.norms[name](heads) if name in self.norms else heads

    def _rebuilt(self, name: str, latents: Tensor, step: Step) -> Tensor:
        weight, bias = (self.up.named(each)[name] for each in (self.up.weight, self.up.bias))
        return self._heads(name, step.project_history(latents, weight, bias)[:, 0])

    def forward(self, x: Tensor, step: Step) -> Tensor:
        parts, window, sinks = self.project.split(x), self.spec.window, self.spec.sinks or 0
        query = step.rotate(self._heads("query", parts["query"]), self.rope_width)
        latents = step.append("latent", parts["latent"][:, None])
        keys = step.rotate_history(self._rebuilt("key", latents, step), self.rope_width, sinks)
        if step.decoding:
            summed = latents.expand(-1, keys.shape[1], -1, -1)
            out = self._values_of(step.attend(query, keys, summed, window, self.scale, sinks=sinks))
        else:
            values = self._rebuilt("value", latents, step)
            out = step.attend(query, keys, values, window, self.scale, sinks=sinks)
        y: Tensor = self.out(merge_heads(out))
        return y

    def _values_of(self, summed: Tensor) -> Tensor:
        """[batch, heads, 1, rank] -> [batch, heads, 1, dim]"""
        weight, bias = (
            self.up.named(each)["value"].unflatten(0, (-1, self.head_dim))
            for each in (self.up.weight, self.up.bias)
        )
        grouped = summed[:, :, 0].unflatten(1, (len(weight), -1))
        values: Tensor = torch.einsum("bghr,gdr->bghd", grouped, weight) + bias[:, None]
        return values.flatten(1, 2)[:, :, None]

"""DeepSeek Sparse Attention (DeepSeek-V3.2): MLA over the tokens that a small indexer picks.

The indexer's inputs are detached, and it learns only to imitate the main attention. DeepSeek
adds it to a trained model; training both from scratch, dense at first, is an adaptation.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from workers.cache.reading import Block
from workers.kernels import selection, softmax
from workers.kernels.step import Step
from workers.kernels.tiered import TieredStep
from workers.mixers.latent import LatentAttention
from workers.mixers.layers import Projections, split_heads
from workers.spec.latent import SparseSpec
from workers.spec.shape import Shape

CPU_BLOCK, GPU_BLOCK = 64, 512  # queries at a time, which bounds the scores held at once


class Indexer(nn.Module):
    def __init__(self, spec: SparseSpec, shape: Shape) -> None:
        super().__init__()
        self.dim = spec.index_dim
        self.rope_width = spec.rope_dim if shape.rotary else 0
        # The positive 1/√d_I passes through the ReLU, so it joins the weights' 1/√J.
        self.scale = (spec.index_heads * spec.index_dim) ** -0.5
        self.query = nn.Linear(spec.query_rank or shape.width, spec.index_heads * self.dim, False)
        self.project = Projections(shape.width, {"key": self.dim, "weights": spec.index_heads})
        self.norm = nn.LayerNorm(self.dim, eps=1e-6)

    def forward(self, x: Tensor, query_source: Tensor, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Return the query, weights and keys that `index_scores` takes."""
        parts = self.project.split(x.detach())
        query = split_heads(self.query(query_source.detach()), self.dim)
        key = step.rotate(self.norm(parts["key"])[:, None], self.rope_width)
        weights = parts["weights"].mT * self.scale
        return step.rotate(query, self.rope_width), weights, step.append("index", key)


class SparseAttention(LatentAttention):
    def __init__(self, spec: SparseSpec, shape: Shape) -> None:
        super().__init__(spec, shape)
        self.top_k, self.dense_warmup = spec.top_k, spec.dense_warmup
        self.indexer = Indexer(spec, shape)
        self.warming_up = False

    def auxiliary_parameters(self) -> Iterable[nn.Parameter]:
        return self.indexer.parameters()

    def begin_step(self, progress: float) -> None:
        self.warming_up = progress < self.dense_warmup

    def choose(self, x: Tensor, query_source: Tensor, entries: Tensor, step: Step) -> Tensor:
        query, weights, keys = self.indexer(x, query_source, step)
        return step.select(query, weights, keys, entries, self.top_k)

    def attend(
        self,
        x: Tensor,
        query_source: Tensor,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        step: Step,
    ) -> Tensor:
        index_query, weights, index_keys = self.indexer(x, query_source, step)
        if isinstance(step, TieredStep):

            def chosen(block: Block) -> Tensor:
                own = index_query[:, :, block.queries], weights[:, :, block.queries]
                scores = selection.index_scores(*own, block.take(index_keys))
                return selection.top_mask(scores, block.visible[:, 0], self.top_k)[:, None]

            return step.attend_blocks(query, keys, values, self.scale, chosen)
        dense = self.training and self.warming_up
        time, size = x.shape[1], GPU_BLOCK if x.is_cuda else CPU_BLOCK
        outputs = []
        for block, end in softmax.query_blocks(time, keys.shape[2], size):
            scores = selection.index_scores(
                index_query[:, :, block], weights[:, :, block], index_keys[:, :, :end]
            )
            mask = softmax.causal_mask(scores.shape[1], end, None, x.device)
            mask = selection.top_mask(scores.detach(), mask, end if dense else self.top_k)
            asking, seen = query[:, :, block], keys[:, :, :end]
            outputs.append(
                softmax.attend_masked(asking, seen, values[:, :, :end], mask[:, None], self.scale)
            )
            if step.auxiliary:
                target = self.pooled_attention(asking.detach(), seen.detach(), mask)
                step.losses.append(divergence(target, scores, mask) / (len(x) * time))
        return torch.cat(outputs, dim=2)

    def pooled_attention(self, query: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
        """Return the attention weights within `mask` [batch, time, rows], averaged over heads."""
        bias = torch.where(mask, 0.0, -torch.inf)[:, None]
        return ((query * self.scale) @ keys.mT + bias).softmax(-1).mean(1)


def divergence(target: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
    """KL(target ‖ softmax of the scores within the mask), summed over the queries."""
    log_index = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).log_softmax(-1)
    return (target * (target.clamp(min=1e-30).log() - log_index)).sum()

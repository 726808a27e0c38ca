"""Converts a layer to fewer key heads (GQA and MQA), or to more."""

from dataclasses import replace

import torch
from torch import Tensor

from workers.conversion.layer import Conversion, Layer, best_subspace
from workers.spec.attention import AttentionSpec


def _merged_channels(moment: Tensor, fisher: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Merge heads that nothing rotates. The way back is orthogonal, so that no weight grows."""
    forward, back = best_subspace(moment, fisher, len(moment) // heads)
    back, triangle = torch.linalg.qr(back)
    return triangle @ forward / heads**0.5, back * heads**0.5


def _as_complex(moment: Tensor, heads: int) -> Tensor:
    """[heads * dim, heads * dim] -> [pairs, heads, heads], reading each rotated pair as x + iy."""
    blocks = moment.view(heads, -1, 2, heads, len(moment) // heads // 2, 2).diagonal(dim1=1, dim2=4)
    (xx, xy), (yx, yy) = blocks.permute(1, 3, 4, 0, 2)
    return torch.complex(xx + yy, yx - xy)


def _as_real(factors: Tensor) -> Tensor:
    """[pairs, a, b] -> [a * dim, b * dim], which multiplies each pair by its complex numbers."""
    pairs, rows, columns = factors.shape
    re, im = factors.real, factors.imag
    blocks = torch.stack((torch.stack((re, -im)), torch.stack((im, re))))  # [2, 2, pairs, a, b]
    real = torch.einsum("uvpab,pq->apubqv", blocks, torch.eye(pairs, dtype=re.dtype))
    return real.reshape(rows * 2 * pairs, columns * 2 * pairs)


def _merged_rotary(moment: Tensor, fisher: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Merge keys pair by pair. Only a complex factor for each pair commutes with RoPE."""
    forward, back = best_subspace(_as_complex(moment, heads), _as_complex(fisher, heads), 1)
    size = back.abs().square().mean(1, keepdim=True).sqrt()
    return _as_real(forward * size), _as_real(back / size)


def _merged_normed(moment: Tensor, _fisher: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Average keys at equal sizes. No mix can be folded into queries that are normed afterwards."""
    sizes = moment.diagonal().view(heads, -1).mean(1).sqrt()
    identity = torch.eye(len(moment) // heads, dtype=moment.dtype)
    return torch.kron(1 / sizes[None] / heads, identity), torch.kron(sizes[:, None], identity)


def convert(layer: Layer, target: AttentionSpec) -> Layer:
    """Merge neighbouring key heads, or repeat them, which changes nothing."""
    dim, stats, count = layer.dim, layer.statistics, target.kv_heads or len(layer.query)
    if count >= layer.kv_heads:
        copies = count // layer.kv_heads
        heads = torch.eye(len(layer.kv), dtype=torch.float64).unflatten(0, (-1, dim))
        repeat = heads.repeat_interleave(copies, 0).flatten(0, 1)
        return replace(
            layer, kv=repeat @ layer.kv, statistics=stats.mapped(repeat, repeat.T / copies)
        )
    merged, maps = layer.kv_heads // count, []
    unnormed = _merged_rotary if layer.rotary else _merged_channels
    merge_keys = unnormed if layer.key_gain is None else _merged_normed
    for group in range(2 * count):  # the groups of keys, and then those of values
        own = slice(group * merged * dim, (group + 1) * merged * dim)
        merge = merge_keys if group < count else _merged_channels
        maps.append(
            merge(stats.moment[own, own].contiguous(), stats.fisher[own, own].contiguous(), merged)
        )
    forwards, backs = zip(*maps, strict=True)
    to_keys, to_values = map(layer.for_each_head, torch.cat(backs).view(2, -1, dim, dim))
    forward, back = torch.block_diag(*forwards), torch.block_diag(*backs)
    query = to_keys.mT @ layer.query if layer.key_gain is None else layer.query
    return replace(
        layer,
        query=query,
        kv=forward @ layer.kv,
        out=layer.out @ to_values,
        statistics=stats.mapped(forward, back),
    )


CONVERSION = Conversion(("kv_heads",), convert, example={"kv_heads": 1})

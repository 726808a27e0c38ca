"""Converts a layer to K=V, in which one cached vector is a head's key and gives its value."""

from dataclasses import replace

import torch

from workers.conversion.layer import DAMPING, Conversion, Layer, best_subspace, damped
from workers.spec.attention import AttentionSpec

RIDGE = 1e-4  # of the keys' mean square, so that the map from keys to values stays moderate


def convert(layer: Layer, target: AttentionSpec) -> Layer:
    """Return a layer whose `kv` gives only u, which is the key, and of which M·u is the value.

    Such a u is the same as the best subspace of a head's key and value together.
    """
    if not target.key_is_value:
        return layer
    stats, dim, to_values = layer.statistics, layer.dim, []
    gains = []
    for own in torch.arange(len(layer.kv)).view(2, -1, dim).transpose(0, 1).flatten(1):
        moment, fisher = (each[own][:, own] for each in (stats.moment, stats.fisher))
        forward, back = best_subspace(moment, fisher, dim)
        gain = torch.ones(dim, dtype=moment.dtype)
        if layer.key_gain is not None:  # the cache holds the normed key, of nearly this size
            gain = layer.key_gain / moment.diagonal()[:dim].mean().sqrt()
        cached = gain[:, None] * back[:dim] @ forward
        inverse = damped(cached @ moment @ cached.T, RIDGE).inverse()
        to_values.append(moment[dim:] @ cached.T @ inverse)
        gains.append(gain)
    # With those maps fixed, each u may draw on all heads to make the whole error least.
    values = torch.block_diag(*(each * gain for each, gain in zip(to_values, gains, strict=True)))
    back = torch.cat((torch.eye(len(values)), values))
    weighted = back.T @ damped(stats.fisher, DAMPING)
    forward = torch.linalg.solve(weighted @ back, weighted)
    return replace(
        layer, kv=forward @ layer.kv, out=layer.out @ layer.for_each_head(torch.stack(to_values))
    )


CONVERSION = Conversion(("share", "unrotated_value"), convert, example={"share": "kv"})

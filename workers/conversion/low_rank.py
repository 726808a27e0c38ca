"""Converts a layer to one that caches a projection of its keys and values."""

from dataclasses import replace

from workers.conversion.layer import Conversion, Layer, best_subspace
from workers.spec.attention import AttentionSpec


def convert(layer: Layer, target: AttentionSpec) -> Layer:
    """Return a layer whose `kv` gives the latent, with the matrix and bias that rebuild z."""
    if not isinstance(target.rank, int):
        return layer
    mean, moment, fisher = vars(layer.statistics).values()
    forward, back = best_subspace(moment - mean.outer(mean), fisher, target.rank)
    added = {"up.weight": back, "up.bias": mean - back @ forward @ mean}
    return replace(layer, kv=forward @ layer.kv, added=added)


CONVERSION = Conversion(("rank",), convert, example={"kind": "low-rank"})

"""Inspects a model on a sample: how alike Q, K and V are, and where each head attends."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from workers.kernels.step import Step
from workers.mixers.attention import Attention
from workers.mixers.base import Mixer
from workers.model.blocks import Stack
from workers.spec.events import AttentionMap, Similarity

MAP_TOKENS = 32
MAP_HEADS = 32
SAMPLE_TOKENS = 4096

Measures = dict[tuple[str, str], float | None]  # by layer and measure


def linear_cka(x: Tensor, y: Tensor) -> float:
    """Return the linear CKA (Kornblith et al., 2019) of two [samples, features] matrices."""
    x, y = (each.double() - each.double().mean(0) for each in (x, y))
    return float((x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()))


def effective_rank(matrix: Tensor) -> float:
    """Return the exponential of the entropy of the normalised singular values."""
    values = torch.linalg.svdvals(matrix.float()).double()
    return float(torch.special.entr(values / values.sum()).sum().exp())


def _measures(mixer: Attention, x: Tensor) -> dict[str, float]:
    """Compare Q, K and V. A shared projection or head is counted in each of its roles."""
    own = mixer.project.named(mixer.project.weight)
    weights = {
        "q": own.get("query", own["key"]),
        "k": own["key"],
        "v": own.get("value", own["key"]),
    }
    outputs = {name: x.float() @ weight.T for name, weight in weights.items()}
    found = {f"rank_{name}": effective_rank(weight) for name, weight in weights.items()}
    for name, weight in weights.items():
        group = len(own.get("query", weight)) // len(weight)
        heads = weight.unflatten(0, (-1, mixer.head_dim))
        weights[name] = heads.repeat_interleave(group, 0).flatten()
    for a, b in combinations("qkv", 2):
        found[f"cka_{a}{b}"] = linear_cka(outputs[a], outputs[b])
        found[f"cosine_{a}{b}"] = float(torch.cosine_similarity(weights[a], weights[b], dim=0))
    return found


def _layer_name(path: str) -> str:
    """Shorten "encoder.blocks.0.mixer" to "encoder 0", and "blocks.1.cross" to "cross 1"."""
    *stack, _, number, role = path.split(".")
    return " ".join([*stack, number] if role == "mixer" else [*stack, role, number])


class Inspection:
    """The similarities and attention maps of one pass. Maps show the first example's start."""

    def __init__(self, model: Stack, run: Callable[[], object]) -> None:
        self.measures: Measures = {}
        self.maps: dict[str, AttentionMap] = {}
        with ExitStack() as hooks, torch.no_grad():
            for path, module in model.named_modules():
                if isinstance(module, Mixer):
                    hook = partial(self._watch, _layer_name(path))
                    hooks.enter_context(module.register_forward_pre_hook(hook))
            run()

    def _watch(self, layer: str, mixer: Mixer, arguments: tuple[Tensor, Step]) -> None:
        x, step = arguments
        if isinstance(mixer, Attention) and not (mixer.source or mixer.spec.layers_back):
            for name, value in _measures(mixer, x.flatten(0, 1)[:SAMPLE_TOKENS]).items():
                self.measures[layer, name] = value if math.isfinite(value) else None
        attend = step.attend

        def record(
            query: Tensor, keys: Tensor, values: Tensor, *args: Any, **options: Any
        ) -> Tensor:
            # With the identity as its values, attention returns its own weights.
            unit = torch.eye(keys.shape[2], MAP_TOKENS, device=keys.device)[:, : keys.shape[2]]
            weights = attend(query, keys, unit.expand(*keys.shape[:2], -1, -1), *args, **options)
            shown = weights[0, :MAP_HEADS, :MAP_TOKENS].cpu().numpy().astype("<f2")
            heads, queries, rows = shown.shape
            self.maps[layer] = AttentionMap(layer, heads, queries, rows, shown.tobytes())
            return attend(query, keys, values, *args, **options)

        step.attend = record  # type: ignore[method-assign]

    def compared_with(self, untrained: "Inspection") -> tuple[Similarity, ...]:
        return tuple(
            Similarity(*key, value, untrained.measures[key]) for key, value in self.measures.items()
        )

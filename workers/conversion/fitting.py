"""Finds the axes in which the fitted formats round each head's rows.

With C = L·Lᵀ the covariance of the rows and F that of their gradients, Lᵀ·F·L = U·Λ·Uᵀ. The rows of
(L·U)ᵀ are the axes, and Λ is their importance. Some tokens, such as the first, have far larger
gradients than others. So a row weighs more with |g|², and only the direction of its g counts.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from workers.backends.logits import summed_loss
from workers.cache.formats.fitted import PARTS
from workers.conversion.calibration import Watch, sampled_loss, summed_moments, training_windows
from workers.data.arrays import Arrays
from workers.errors import InputError
from workers.kernels.step import Positions, Step
from workers.model.decoder import Decoder
from workers.spec.events import Event, Notice
from workers.spec.jobs import NOT_FITTED, Calibration
from workers.spec.model import ModelSpec
from workers.tasks.base import UNSCORED

if TYPE_CHECKING:
    from workers.backends.transformers import TransformersBackend

RIDGE = 1e-3  # of each channel's variance, for the directions that the text did not show
DAMPING = 3e-2  # of each channel's squared gradient, so that no direction counts for nothing


def moments(rows: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    """Return the sums for [heads, time, width], in float64, since a mean may dwarf its variance."""
    z, g = rows.double(), gradient.double()
    sizes = g.square().sum(-1, True).clamp(min=1e-30)
    weights = sizes + sizes.mean(1, True)
    return weights.sum(1, True), weights.mT @ z, (z * weights).mT @ z, (g / sizes).mT @ g


def _damped(matrix: Tensor, share: float) -> Tensor:
    """Raise the diagonal by a share of itself, and a little more, for the channels that are 0."""
    diagonal = matrix.diagonal(dim1=1, dim2=2).clamp(min=0)
    return matrix + (share * diagonal + 1e-9 * diagonal.mean(1, True) + 1e-12).diag_embed()


def fit_axes(weight: Tensor, z: Tensor, zz: Tensor, gg: Tensor) -> dict[str, Tensor]:
    """Turn the sums of `moments` into each head's `PARTS`, with its most important axis first."""
    mean = z / weight
    root = torch.linalg.cholesky(_damped(zz / weight - mean.mT @ mean, RIDGE))
    importance, turn = torch.linalg.eigh(root.mT @ _damped(gg, DAMPING) @ root)
    importance = (importance / importance.mean(1, True)).clamp(min=1e-8)
    found = mean[:, 0], (root @ turn).mT.flip(1), importance.flip(1)
    return {name: each.float() for name, each in zip(PARTS, found, strict=True)}


class _WatchedStep(Step):
    watch: Callable[[str, Tensor], Tensor]

    def append(self, slot: str, rows: Tensor) -> Tensor:
        return super().append(slot, self.watch(slot, rows))


def _hidden(model: Decoder, tokens: Tensor, index: Tensor, watch: Watch) -> Tensor:
    positions = Positions(index.to(model.device), model.spec.shape.rope)
    steps = [_WatchedStep(positions, int(index[0]), rules=each) for each in model.slot_rules]
    for layer, step in enumerate(steps):
        step.watch = partial(watch, layer)
    return model.hidden(tokens, steps)[0]


def fit_matrices(
    model: "Decoder | TransformersBackend",
    spec: ModelSpec,
    calibration: Calibration,
    corpus: Arrays | None,
) -> Generator[Event, None, dict[str, Tensor]]:
    """Return the matrices of each slot that can be packed, for a model that has no format yet.

    Short windows bound the memory. They start at positions that are spread over the context, so
    that their keys are rotated as those of a long text are.
    """
    size = calibration.window(spec.shape)
    batches = training_windows(calibration.data, corpus, size, calibration.tokens)
    starts = torch.linspace(0, calibration.context - size, len(batches)).int()
    layers = enumerate(spec.cache_layout().layers)
    packable = {(n, slot.name) for n, slots in layers for slot in slots if slot.can_be_packed}
    (model if isinstance(model, Decoder) else model.module).eval().requires_grad_(False)

    def loss(number: int, draws: Tensor, watch: Watch) -> Tensor:
        def watch_copy(layer: int, name: str, rows: Tensor) -> Tensor:
            """The gradient of a copy leaves out other uses of the rows, as in Q=K."""
            return watch(layer, name, rows.clone()) if (layer, name) in packable else rows

        (tokens, targets, *_), positions = batches[number], starts[number] + torch.arange(size)
        if not isinstance(model, Decoder):
            return sampled_loss(model.watched(tokens, positions, watch_copy), draws)
        hidden = _hidden(model, tokens.to(model.device), positions, watch_copy)
        scored = targets[0] != UNSCORED
        return summed_loss(model, sampled_loss, hidden[scored], draws[scored])

    yield Notice(f"fitting the cache to {len(batches) * size:,} tokens, once for all variants")
    sums = yield from summed_moments([each[0] for each in batches], loss, moments)
    matrices: dict[str, Tensor] = {}
    for (layer, name), own in sums.items():
        if not all(each.isfinite().all() for each in own):
            raise InputError(
                f"{NOT_FITTED}: the {name}s of layer {layer} or their gradients are not finite; "
                "use `train.precision: float32`, or another format"
            )
        parts = fit_axes(*(each.cpu() for each in own))
        matrices |= {f"{layer}.{name}.{part}": each for part, each in parts.items()}
    return matrices

"""Compares a variant's predictions with those of its released model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.backends.logits import Figures, by_token
from workers.backends.protocol import Backend
from workers.tasks.base import UNSCORED, predicted
from workers.tasks.language import divergence


def _compared(backend: Backend, logits: Tensor, targets: Tensor, *theirs: Tensor) -> Figures:
    """Without the released model's features, the logits are its own."""
    released = backend.logits(*theirs) if theirs else logits
    return predicted(logits, targets) | {
        "kl": divergence(logits, released).clamp(min=0),
        "top_agreement": logits.argmax(-1) == released.argmax(-1),
    }


@dataclass(frozen=True)
class Reference:
    """A released model's features for each scored token of the test text.

    Every variant keeps the output layer, so these give the released logits without that model.
    """

    features: NDArray[np.float32]
    is_own: bool
    """Whether the scored model is the released one, which then need not run again."""
    rounding: dict[str, float] = field(default_factory=dict)
    """What `rounding_noise` found, in bfloat16."""
    is_key: NDArray[np.bool_] | None = None
    """Which of the tokens are key tokens, if those were looked for."""

    def compare(self, backend: Backend, inputs: Tensor, targets: Tensor, first: int) -> Figures:
        """Return each scored token's figures, for windows that follow `first` such tokens."""
        scored = targets != UNSCORED
        rows = np.array(self.features[first : first + int(scored.sum())])
        theirs, measure = torch.from_numpy(rows).to(backend.device), partial(_compared, backend)
        if self.is_own:
            return by_token(backend, measure, theirs, targets[scored])
        return by_token(backend, measure, backend.read(inputs)[scored], targets[scored], theirs)


def rounding_noise(
    released: Backend, reference: Reference, windows: Iterable[tuple[Tensor, ...]]
) -> dict[str, float]:
    """Return what a variant that loses nothing would score on the text's first windows.

    Any change to a 16-bit model makes all its later numbers round another way. The change here is
    the least one possible: each number of the embeddings moves by at most its last bit.
    """
    random, kl, same, tokens = torch.Generator().manual_seed(0), 0.0, 0.0, 0

    def nudge(_module: object, _inputs: object, embedded: Tensor) -> Tensor:
        signs = 2 * torch.randint(2, embedded.shape, generator=random).to(embedded) - 1
        return embedded + embedded * signs * (torch.finfo(embedded.dtype).eps / 2)

    with released.embedding.register_forward_hook(nudge):
        for inputs, targets in windows:
            found = reference.compare(released, inputs, targets, tokens)
            kl += float(found["kl"].sum())
            same += float(found["top_agreement"].sum())
            tokens += len(found["kl"])
    return {"kl_floor": kl / tokens, "top_agreement_ceiling": same / tokens}

"""Catches the queries and the weights inside an attention module of any family."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workers.backends.packed_cache import OutOfReachError
from workers.backends.view import View
from workers.backends.wrapping import Forward, Intercepted

SDPA = "scaled_dot_product_attention"


class Products(Intercepted):
    """Watches one call of the module. In eager attention, the first product is query times keys."""

    def __init__(self, view: View, rounded: Callable[[Tensor], Tensor]) -> None:
        # An indexer's products would come before that of eager attention.
        eager = [] if view.reading.held.tiers.reads else ["matmul", "bmm", "baddbmm"]
        super().__init__([SDPA, "softmax", "mul", *eager], self._call)
        self._view, self._rounded = view, rounded
        self.query: Tensor | None = None
        self.scale: float | None = None
        self._scores: Tensor | None = None
        self._weights: Tensor | None = None

    def _call(self, function: Forward, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        name = function.__name__
        if name == SDPA:
            self.query = self._rounded(first)
            self._repeat_sdpa(self.query, *args, **kwargs)
            return function(self.query, *args, **kwargs)
        if name == "mul" and first is self._scores and isinstance(args[0], float):
            self.scale = args[0]
        elif name == "softmax" and self.query is not None and self._weights is None:
            self._weights = function(first, *args, **kwargs)
            return self._weights
        elif name == "baddbmm":  # BLOOM adds the product to its ALiBi.
            query, *others = args or [kwargs.pop("batch1"), kwargs.pop("batch2")]
            self.query, self.scale = self._rounded(query), kwargs.get("alpha")
            return function(first, self.query, *others, **kwargs)
        elif name in ("matmul", "bmm") and self.query is None and args[0].dim() > 2:
            self.query = self._rounded(first)
            self._scores = function(self.query, *args, **kwargs)
            return self._scores
        return function(first, *args, **kwargs)

    def _repeat_sdpa(self, query: Tensor, keys: Tensor, *args: Any, **kwargs: Any) -> None:
        """Compute the weights, which the fused kernel keeps to itself."""
        if not self._view.reading.observes:
            return
        self.scale = scale = kwargs.get("scale") or query.shape[-1] ** -0.5
        folded = query.reshape(*keys.shape[:2], -1, query.shape[-1]).float()
        scores = (folded * scale @ keys.float().mT).view(*query.shape[:-1], -1)
        mask = args[1] if len(args) > 1 else kwargs["attn_mask"]
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        self._weights = scores.softmax(-1)

    def weights(self) -> Tensor:
        """Return [batch, query heads, time, columns], after any soft cap, bias or learned sink."""
        weights, (time, columns) = self._weights, self._view.visible.shape[2:]
        if weights is None or weights.shape[-1] not in (columns, columns + 1):
            raise OutOfReachError(
                "the rule needs its attention weights, and they cannot be reached"
            )
        weights = weights.reshape(self._view.reading.held.batch, -1, time, weights.shape[-1])
        # The first of several queries never sees the last column.
        if weights.shape[-1] > columns and time > 1 and (weights[:, :, 0, columns - 1] > 0).any():
            raise OutOfReachError("its learned sink is not the last of its attention weights")
        return weights[..., :columns]

"""The base class of the eviction rules, and what a cache shows them.

Specs and sizing ask a rule for its state, so torch is imported only where tensors are made.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self, get_type_hints

from pydantic import TypeAdapter, ValidationError

from workers.errors import InputError, suggest

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class HeldRows:
    """What one layer holds, in float32, as attention reads it. `heads` counts the key heads."""

    keys: Tensor
    """[batch, heads, rows, width], after RoPE."""
    values: Tensor
    """[batch, heads, rows, value width]"""
    positions: Tensor
    """[batch, heads, rows], as integers. Each head has kept its own."""
    row_state: Tensor
    """[batch, heads, rows, the rule's `row_state`]. A new row's state is 0."""
    head_state: Tensor
    """[batch, heads, the rule's `head_state`], which starts as 0."""
    layer: int


@dataclass(frozen=True)
class Queries:
    """Some consecutive queries, with no eviction between them. `group` heads share a key head."""

    vectors: Tensor
    """[batch, heads, group, time, width], scaled so that a product with a key is a logit."""
    attention: Tensor
    """[batch, heads, group, time, rows]. It is 0 for a row that the query does not see."""
    positions: Tensor
    """[time]"""
    every: int
    """Rows are evicted before each position that is a multiple of this."""


class Eviction(ABC):
    """A rule that chooses which rows each key head keeps.

    All that it remembers lies in the rows' and the heads' state, which count as cache. Its
    settings are its annotated attributes, such as `window: int = 32`.
    """

    name: ClassVar[str]
    """What a suite calls it, in lower case."""
    row_state: ClassVar[int] = 0
    """How many float32 numbers it keeps beside each row."""
    reads_queries: ClassVar[bool] = False
    """Whether it multiplies the queries' vectors with keys, which a latent does not allow."""
    spared: ClassVar[float] = 1 / 4
    """The share of `keep` that goes to the newest tokens by default."""

    def head_state(self, width: int) -> int:
        """Return how many float32 numbers it keeps for a head whose keys have this width."""
        return 0

    def observe(self, rows: HeldRows, queries: Queries) -> None:  # noqa: B027
        """Update the state in place, with the same result however the queries are split.

        The rows come in any order, and include those of all these queries.
        """

    @abstractmethod
    def score(self, rows: HeldRows) -> Tensor:
        """Return [batch, heads, rows] for rows in order of position. The highest scores stay."""

    @property
    def observes(self) -> bool:
        """Whether the cache must compute attention weights for it."""
        return type(self).observe is not Eviction.observe

    def with_settings(self, settings: Mapping[str, object]) -> Self:
        """Return a copy with the settings that a suite gives."""
        types, changed = get_type_hints(type(self), include_extras=True), copy.copy(self)
        own = [key for key in types if key not in Eviction.__annotations__]
        for key, value in settings.items():
            if key not in own:
                way_out = suggest(key, own) if own else f"{self.name} has no settings"
                raise InputError(f"{key}: unknown key; {way_out}")
            try:
                setattr(changed, key, TypeAdapter(types[key]).validate_python(value))
            except ValidationError as error:
                problem = error.errors()[0]["msg"].replace("Input should", "must")
                raise InputError(f"{key}: {problem}, but found {value!r:.40}") from None
        return changed

    def kept(
        self, rows: HeldRows, count: int, protected: Tensor, expired: Tensor | None = None
    ) -> Tensor:
        """Return the indices [batch, heads, count] of the rows that stay, in order of position.

        Those that the mask `protected` marks always stay, and those that have `expired` from a
        window go first. Of two with equal scores, the newer one stays.
        """
        scores, shape = self.score(rows), rows.positions.shape
        if scores.shape != shape or (scores.is_cpu and scores.isnan().any()):  # no GPU waits
            raise ValueError(f"`score` must return {list(shape)} numbers, and no NaN")
        scores = scores.float().nan_to_num()  # Only a protected row is infinite.
        for mask, score in ((expired, "-inf"), (protected, "inf")):
            if mask is not None:
                scores = scores.masked_fill(mask, float(score))
        best = scores.argsort(dim=-1, stable=True)[..., shape[-1] - count :]
        return best.sort(dim=-1).values

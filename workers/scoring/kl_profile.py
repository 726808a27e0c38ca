"""Shows where a variant's KL lies: at which positions, in its worst tokens, and in key tokens.

Most tokens need nothing far back, so the mean hides what a small cache loses.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from workers.scoring.items import mean_of
from workers.spec.events import Breakdown, Score

TAIL = 0.01
TAIL_BAND = 0.0075  # the share of tokens, on each side of the percentile, that gives its interval
LEAST_TAIL_TOKENS = 5


@dataclass(frozen=True)
class Window:
    """The scored tokens of one window."""

    kl: NDArray[np.float64]
    positions: NDArray[np.int64]
    is_key: NDArray[np.bool_] | None

    def between(self, low: int, high: int) -> NDArray[np.float64]:
        return self.kl[slice(*self.positions.searchsorted([low, high]))]


def percentile(windows: Sequence[Window]) -> Score | None:
    """Return the 99th percentile over all tokens, with each window's influence on it as its item.

    The influence is that on the mean of the tokens ranked near the percentile: a window's mean of
    the KL, clipped to that band, over the band's share. So the items' spread is the percentile's,
    also where bad tokens come together, and they can be paired like the items of a mean.
    """
    everything = np.concatenate([each.kl for each in windows])
    if TAIL * len(everything) < LEAST_TAIL_TOKENS:
        return None
    low, value, high = np.quantile(everything, 1 - TAIL + np.array([-TAIL_BAND, 0, TAIL_BAND]))
    centre = everything.clip(low, high).mean()
    items = [value + (each.kl.clip(low, high) - centre) / (2 * TAIL_BAND) for each in windows]
    score = mean_of("kl_p99", items, False)
    return score and replace(score, value=float(value))


def scores(windows: Sequence[Window], context: int) -> list[Score | None]:
    late = [each.between(context // 2, context) for each in windows]
    found = [mean_of("kl_second_half", late, False), percentile(windows)]
    if keys := [each.kl[each.is_key] for each in windows if each.is_key is not None]:
        count = Score(0, "key_tokens", sum(map(len, keys)), True)
        found += [mean_of("kl_key_tokens", keys, False), count]
    return found


def by_position(windows: Sequence[Window], edges: list[int], context: int) -> list[Breakdown]:
    """Return the mean in each bin, with its standard error over the windows that reach the bin."""
    found = []
    for low, high in zip(edges, [*edges[1:], context], strict=True):
        parts = [part for each in windows if len(part := each.between(low, high))]
        if not parts:
            continue
        count, reached = sum(map(len, parts)), len(parts)
        mean = float(sum(part.sum() for part in parts) / count)
        squares = sum(((part - mean).sum() / count) ** 2 for part in parts)
        error = math.sqrt(squares * reached / (reached - 1)) if reached > 1 else None
        found.append(Breakdown("kl_by_position", low, high - 1, mean, count, error, reached))
    return found

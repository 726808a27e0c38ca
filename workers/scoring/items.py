"""Makes the metrics of a run from their values on each window of a text, or on each prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from numpy.typing import NDArray

from workers.spec.events import Score


def mean_of(metric: str, items: Sequence[NDArray[Any]], higher_is_better: bool) -> Score | None:
    """Return the mean of the values in all items, or None if there are no values.

    An empty item keeps its place, so that the items of two runs can always be paired.
    """
    sizes = [len(values) for values in items]
    if not any(sizes):
        return None
    means = [float(values.mean()) if len(values) else 0.0 for values in items]
    return Score(0, metric, fmean(means, sizes), higher_is_better, None, means, sizes)


def numbered(scores: Iterable[Score | None]) -> list[Score]:
    """Give each score its position among those of its run."""
    return [replace(each, position=at) for at, each in enumerate(filter(None, scores))]

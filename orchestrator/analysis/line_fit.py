"""A straight line through means that each have their own uncertainty, with its 95% band."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

from scipy.special import stdtrit

from orchestrator.analysis.statistics import CONFIDENCE, Estimate, critical_t


@dataclass(frozen=True)
class Point:
    x: float
    mean: float
    variance: float
    """The variance of the mean."""
    samples: int

    @classmethod
    def of(cls, x: float, estimate: Estimate, samples: int) -> Self:
        error = (estimate.half_width or 0) / critical_t(samples)
        return cls(x, estimate.mean, error**2, samples)


def _combined(terms: Sequence[tuple[float, Point]], extra: float, confidence: float) -> Estimate:
    """Estimate a weighted sum of means, with Welch and Satterthwaite's degrees of freedom."""
    mean = sum(weight * point.mean for weight, point in terms)
    parts = [(weight**2 * point.variance, point.samples - 1) for weight, point in terms]
    noise = sum(part for part, _ in parts)
    if noise:
        freedom = 1 / sum((part / noise) ** 2 / count for part, count in parts)
    else:
        freedom = max(1, len(terms) - 2)
    margin = float(stdtrit(freedom, (1 + confidence) / 2)) * math.sqrt(noise + extra)
    return Estimate(mean, mean - margin, mean + margin)


@dataclass(frozen=True)
class Line:
    """A fit by ordinary least squares. Weights from a few seeds' variances would be too noisy."""

    points: Sequence[Point]

    def _terms(self, x: float) -> list[tuple[float, Point]]:
        """Return the weight of each point's mean in the line's value at x."""
        middle = fmean(point.x for point in self.points)
        spread = sum((point.x - middle) ** 2 for point in self.points)
        return [
            (1 / len(self.points) + (x - middle) * (point.x - middle) / spread, point)
            for point in self.points
        ]

    @cached_property
    def _scatter(self) -> float:
        """The variance of the true means around the line, beyond what their samples explain."""
        excess = 0.0
        for place, point in enumerate(self.points):
            terms = self._terms(point.x)
            residual = point.mean - sum(weight * each.mean for weight, each in terms)
            excess += residual**2 - (1 - terms[place][0]) * point.variance
        return max(0, excess) / (len(self.points) - 2) if self.points[2:] else 0

    def at(self, x: float) -> Estimate:
        """Estimate the true mean at x, which scatters around the line as the fitted ones do."""
        terms = self._terms(x)
        extra = self._scatter * (1 + sum(weight**2 for weight, _ in terms))
        return _combined(terms, extra, CONFIDENCE)

    def miss(self, point: Point, confidence: float) -> Estimate:
        """Estimate how far a point that was not fitted lies above the line."""
        terms = [(-weight, each) for weight, each in self._terms(point.x)]
        extra = self._scatter * (1 + sum(weight**2 for weight, _ in terms))
        return _combined([(1, point), *terms], extra, confidence)

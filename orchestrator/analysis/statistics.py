"""Means and shares with their 95% intervals, and what a number of seeds can show."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Self

from scipy.special import betaincinv, nctdtrinc, ndtri, stdtrit

from orchestrator.analysis.metrics import Metric

CONFIDENCE = 0.95
POWER = 0.8
MOST_SEEDS = 10**9

Samples = Mapping[int, float]
"""One variant's value of a metric's stored column, for each seed, window or question."""


@cache
def critical_t(seeds: int) -> float:
    return float(stdtrit(seeds - 1, (1 + CONFIDENCE) / 2))


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval. A single value has no interval."""

    mean: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> Self | None:
        """Return the mean with Student's t interval."""
        if len(values) < 2:
            return cls(values[0]) if values else None
        mean = fmean(values)
        variance = math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
        return cls.around(mean, math.sqrt(variance / len(values)), len(values))

    @classmethod
    def around(cls, mean: float, standard_error: float | None, count: int | None) -> Self:
        """Return a mean of `count` values with Student's t interval, if its error is known."""
        if standard_error is None or count is None:
            return cls(mean)
        margin = critical_t(count) * standard_error
        return cls(mean, mean - margin, mean + margin)

    @property
    def half_width(self) -> float | None:
        return None if self.low is None or self.high is None else (self.high - self.low) / 2

    def skewed_upwards(self) -> Self:
        """Widen the upper end of a positive mean that a few large values decide.

        A sample often lacks those values, and then has both a low mean and a narrow interval. The
        end is taken on the cube root, which is about normal (Wilson and Hilferty, 1931).
        """
        if self.half_width is None or self.mean <= 0:
            return self
        return replace(self, high=self.mean * (1 + self.half_width / (3 * self.mean)) ** 3)

    def through(self, increasing: Callable[[float], float]) -> Self:
        """Return the estimate with an increasing function applied to its mean and both ends."""
        if self.low is None or self.high is None:
            return type(self)(increasing(self.mean))
        return type(self)(increasing(self.mean), increasing(self.low), increasing(self.high))


def share_of(share: float, answers: float) -> Estimate:
    """Return a share of right answers with the exact interval of Clopper and Pearson (1934)."""
    right, wrong, tail = share * answers, (1 - share) * answers, (1 - CONFIDENCE) / 2
    low = float(betaincinv(right, wrong + 1, tail)) if right > 0 else 0.0
    high = float(betaincinv(right + 1, wrong, 1 - tail)) if wrong > 0 else 1.0
    return Estimate(share, low, high)


def paired_shares(gained: float, lost: float, answers: float) -> Estimate:
    """Return a difference of two shares of the same answers, with Bonett and Price's interval.

    `gained` and `lost` are the shares that only the first, and only the second, got right. The
    interval is Wald's after adding one answer to each (Bonett and Price, 2012). It reaches at
    least 3/n either way, since so large a share of differences can go unseen in n answers.
    """
    up, down = ((share * answers + 1) / (answers + 2) for share in (gained, lost))
    variance = (up + down - (up - down) ** 2) / (answers + 2)
    margin = float(ndtri((1 + CONFIDENCE) / 2)) * math.sqrt(variance)
    mean, centre, unseen = gained - lost, up - down, 3 / answers
    return Estimate(mean, min(centre - margin, mean - unseen), max(centre + margin, mean + unseen))


def paired_difference(values: Samples, baseline: Samples) -> Estimate | None:
    """Estimate `values` minus `baseline`, over the seeds that both have.

    A seed gives both the same batches and the same common weights, so much of the noise cancels.
    """
    return Estimate.of(
        [value - baseline[seed] for seed, value in values.items() if seed in baseline]
    )


def paired_half_width(values: Samples, baseline: Samples, metric: Metric) -> float | None:
    """Return half the width of the paired interval, in the metric's `change_unit`.

    The cut at ±100 points does not narrow it. It is None with fewer than two shared seeds.
    """
    difference = paired_difference(values, baseline)
    return difference.through(metric.in_change_unit).half_width if difference else None


def seeds_needed(half_width: float, seeds: int, within: float) -> int:
    """Estimate how many paired seeds in all would narrow an interval to ±`within`.

    The interval now has `half_width` from `seeds` seeds, and the spread between seeds is assumed
    to stay as it is. The result is never below `seeds`, and stops at `MOST_SEEDS`.
    """
    deviation = half_width * math.sqrt(seeds) / critical_t(seeds)

    def is_enough(count: int) -> bool:
        return critical_t(count) * deviation / math.sqrt(count) <= within

    if half_width <= within:
        return seeds
    return bisect_left(range(MOST_SEEDS), True, lo=seeds + 1, key=is_enough)


@cache
def detectable_half_widths(seeds: int) -> float:
    """Return the true difference, in half-widths, that a paired t test detects with `POWER`."""
    critical = critical_t(seeds)
    return float(nctdtrinc(seeds - 1, 1 - POWER, critical)) / critical


def estimate_columns(estimate: Estimate | None, name: str = "") -> dict[str, float | None]:
    """Return the columns NAME, NAME_low and NAME_high, or with no name mean, low and high."""
    names = (name, f"{name}_low", f"{name}_high") if name else ("mean", "low", "high")
    values = (estimate.mean, estimate.low, estimate.high) if estimate else (None,) * 3
    return dict(zip(names, values, strict=True))

"""What the samples that two variants share say about the difference between them."""

from dataclasses import dataclass
from functools import cached_property

from orchestrator.analysis.metrics import SKEWED, Metric
from orchestrator.analysis.samples import estimate_share, is_share
from orchestrator.analysis.statistics import Estimate, Samples, detectable_half_widths, seeds_needed
from orchestrator.store.reader import Unit


def too_few(unit: Unit) -> str:
    return f"too few {unit}s to say"


@dataclass(frozen=True)
class Difference:
    """One variant against another, paired by `unit`. Sizes are in the metric's `change_unit`."""

    values: Samples
    baseline: Samples
    metric: Metric
    within: float | None = None
    """The half-width that the suite asked for, if it did."""
    unit: Unit = "seed"
    answers: float | None = None
    """For a share, the number of right or wrong answers in one run's test."""

    @property
    def pairs(self) -> int:
        """The number of seeds, windows or questions that both variants have."""
        return len(self.values.keys() & self.baseline.keys())

    @cached_property
    def stored(self) -> Estimate | None:
        """The difference in the metric's stored column."""
        ours, theirs = self.values, self.baseline
        differences = [value - theirs[key] for key, value in ours.items() if key in theirs]
        if is_share(self.metric, self.unit, ours, theirs):
            return estimate_share(differences, self.unit, self.answers, paired=True)
        found = Estimate.of(differences)
        if found and self.metric in SKEWED and not any(theirs.values()):
            return found.skewed_upwards()  # against the released model, it is the KL itself
        return found

    @cached_property
    def change(self) -> Estimate | None:
        return self.stored and self.stored.through(self.metric.shown_change)

    @cached_property
    def half_width(self) -> float | None:
        return self.stored.through(self.metric.in_change_unit).half_width if self.stored else None

    @property
    def detectable(self) -> float | None:
        """The smallest true difference that this many pairs would show four times in five."""
        if self.stored is None or self.stored.half_width is None:
            return None
        return self.metric.shown_change(detectable_half_widths(self.pairs) * self.stored.half_width)

    @property
    def pairs_needed(self) -> int | None:
        """About how many pairs would give a half-width of `within`, or of the metric's margin."""
        if self.half_width is None:
            return None
        return seeds_needed(self.half_width, self.pairs, self.within or self.metric.margin)

    @property
    def verdict(self) -> str:
        if self.change is None:
            return "no pair" if self.values else "no result"
        if self.change.low is None or self.change.high is None:
            return "one seed" if self.unit == "seed" else "no interval"
        if self.change.low <= 0 <= self.change.high:
            return "not distinguishable"
        return "better" if (self.change.low > 0) == self.metric.higher_is_better else "worse"

    @property
    def is_narrow(self) -> bool:
        """Whether its interval is narrow enough to call two variants the same."""
        most = max(self.metric.margin, self.within or 0)
        return self.half_width is not None and self.half_width <= most

    @property
    def answer(self) -> str:
        """The verdict, with "not distinguishable" told apart into "the same" and too few seeds."""
        change, margin = self.change, self.metric.margin
        if change is None:
            return self.verdict
        if change.low is None or change.high is None:
            return too_few(self.unit) if self.unit == "seed" else self.verdict
        bound = max(margin, -change.low, change.high)
        size = self.metric.size_in_words(bound)
        if self.verdict != "not distinguishable":
            return f"{self.verdict}, but by at most {size}" if bound == margin else self.verdict
        return f"the same to within ±{size}" if self.is_narrow else too_few(self.unit)

"""Follows each variant's gap to the baseline from small scales toward a larger one.

The gap is fitted as a straight line in the logarithm of the baseline's parameters.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from orchestrator.analysis.budgets import more_digits
from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.display import format_count, format_estimate, listed
from orchestrator.analysis.line_fit import Line, Point
from orchestrator.analysis.metrics import Metric
from orchestrator.analysis.number_format import counted
from orchestrator.analysis.statistics import Estimate
from orchestrator.store.reader import Reader
from orchestrator.units import COUNT_UNITS, read_amount
from workers.errors import InputError
from workers.spec.shape import Shape

LEAST_SCALES = 3
DISTINCT = 1.2  # sizes that are closer than this factor count as one
LEAST_SPAN = 4  # the largest size over the smallest
REACH = 2  # an estimate may lie this many times the scales' span beyond them, in log size
MISFIT_CONFIDENCE = 0.99
LARGEST_SIZE = 10**15


def read_size(text: str) -> float:
    size = read_amount(text, COUNT_UNITS)
    if not size or not 100 <= size <= LARGEST_SIZE:
        raise InputError(f"cannot read {text!r:.40}; write the parameters, such as 300M or 1.2B")
    return float(size)


@dataclass(frozen=True)
class Gap:
    """One variant's paired difference from the baseline at one scale."""

    scale: str
    size: int
    point: Point
    change: Estimate


@dataclass(frozen=True)
class Trend:
    """One variant's gaps, from the smallest scale to the largest. Changes are as they are shown."""

    variant: str
    metric: Metric
    gaps: Sequence[Gap]
    lost: Sequence[str] = ()
    """For each scale where it or the baseline has seeds that diverged or failed, a phrase."""

    @property
    def notes(self) -> str:
        return f"The gaps leave out seeds: {'; '.join(self.lost)}." if self.lost else ""

    @cached_property
    def _line(self) -> Line:
        return Line([gap.point for gap in self.gaps])

    @cached_property
    def _line_without_largest(self) -> Line:
        return Line(self._line.points[:-1])

    @property
    def _span(self) -> float:
        return self.gaps[-1].size / self.gaps[0].size

    @cached_property
    def _too_little(self) -> str | None:
        distinct, last = 0, 0.0
        for gap in self.gaps:
            if gap.size > DISTINCT * last:
                distinct, last = distinct + 1, gap.size
        if distinct < LEAST_SCALES:
            return (
                f"it has two or more paired seeds at {counted(distinct, 'size')}, "
                f"and a fit needs {LEAST_SCALES}"
            )
        if self._span < LEAST_SPAN:
            return f"its sizes differ by a factor of {self._span:.2g}, and a fit needs {LEAST_SPAN}"
        return None

    @property
    def left_out(self) -> Estimate | None:
        """What a fit without the largest scale predicts for that scale."""
        if self._too_little:
            return None
        return self._line_without_largest.at(self.gaps[-1].point.x).through(
            self.metric.shown_change
        )

    @cached_property
    def refusal(self) -> str | None:
        """The reason why its gaps support no fit, if there is one."""
        if (predicted := self.left_out) is None:
            return self._too_little
        last = self.gaps[-1]
        miss = self._line_without_largest.miss(last.point, MISFIT_CONFIDENCE)
        is_real = abs(miss.mean) > (miss.half_width or 0)
        if is_real and abs(predicted.mean - last.change.mean) > self.metric.margin:
            return "its gaps do not lie on a line, since the smaller scales mispredict the largest"
        return None

    def is_extrapolated(self, size: float) -> bool:
        return not self.gaps or not self.gaps[0].size <= size <= self.gaps[-1].size

    def refusal_at(self, size: float) -> str | None:
        if self.refusal:
            return self.refusal
        least, most, reach = self.gaps[0].size, self.gaps[-1].size, self._span**REACH
        if not least / reach <= size <= most * reach:
            side, limit = ("above", most * reach) if size > most else ("below", least / reach)
            more = more_digits(limit, [size], format_count, COUNT_UNITS)
            return (
                f"its scales have {format_count(least)} to {format_count(most)} parameters, which "
                f"supports no estimate {side} {format_count(limit, more)}"
            )
        return None

    def at(self, size: float) -> Estimate | None:
        if self.refusal_at(size):
            return None
        return self._line.at(math.log(size)).through(self.metric.shown_change)

    def _in_words(self, change: Estimate) -> str:
        mean, low, high = format_estimate(change, self.metric.change_form)
        return f"{self.metric.with_unit(mean)} ({low} to {high})"

    def sentence(self, size: float | None) -> str:
        """Return the estimate at any named size, and how the largest scale was predicted."""
        reason, said = self.refusal_at(size) if size else self.refusal, []
        if reason:
            said.append(f"no estimate, because {reason}.")
        elif size and (change := self.at(size)):
            mark = ", which is an extrapolation" if self.is_extrapolated(size) else ""
            said.append(f"{self._in_words(change)} at {format_count(size)} parameters{mark}.")
        if predicted := self.left_out:
            last = self.gaps[-1]
            said.append(
                f"{'Left' if said else 'left'} out of the fit, scale {last.scale} is predicted as "
                f"{self._in_words(predicted)} and measured as {self._in_words(last.change)}."
            )
        return " ".join([*said, self.notes]).strip()


@dataclass(frozen=True)
class Scaling:
    """The trends of one task, over those of its scales that are built and trained alike."""

    comparisons: Sequence[Comparison]
    others: Sequence[str]
    """The scales that are left out."""

    @cached_property
    def trends(self) -> list[Trend]:
        results = defaultdict(list)
        for comparison in self.comparisons:
            for result in comparison.results:
                if result.difference:
                    results[result.run.variant].append((comparison, result))
        return [_trend(name, own) for name, own in results.items()]

    def sentences(self, size: float | None) -> list[str]:
        """Return what each trend says, once for all the variants of which it is true."""
        about = defaultdict(list)
        for trend in self.trends:
            about[trend.sentence(size)].append(trend.variant)
        return [f"{', '.join(names)}: {text}" for text, names in about.items()]

    @property
    def method(self) -> str:
        baseline = self.comparisons[0].setting.baseline
        others = f" Left out, since they are built or trained otherwise: {listed(self.others)}."
        return (
            f"Each gap to {baseline} is fitted as a straight line in the logarithm of its "
            "parameters. The 95% intervals cover the seeds and the scatter around the line. They "
            "do not cover a bend beyond the scales, and they assume that the budget and the "
            f"context go on growing as they do here.{others if self.others else ''}"
        )


def _trend(name: str, results: Sequence[tuple[Comparison, VariantResult]]) -> Trend:
    gaps, lost = [], []
    for comparison, result in results:
        size, scale, paired = comparison.parameters, result.run.scale, result.difference
        if paired and paired.pairs > 1 and paired.stored and paired.change:
            point = Point.of(math.log(size), paired.stored, paired.pairs)
            gaps.append(Gap(scale, size, point, paired.change))
        for each in filter(None, (result, comparison.baseline)):
            if each.lost:
                lost.append(f"for {each.run.variant} at {scale}, {each.lost}")
    return Trend(name, results[0][1].metric, gaps, lost)


def _kind(comparison: Comparison, shapes: Mapping[str, Shape]) -> object:
    run, shape = comparison.setting, shapes[comparison.setting.run_id]
    return run.recipe, shape.style, shape.position_code, shape.convolution


def scaling_of(reader: Reader, comparisons: Sequence[Comparison]) -> Scaling | None:
    """Return the trends of one task's comparisons, or None if it has fewer than three scales."""
    trained = [each for each in comparisons if each.baseline and not each.setting.model]
    if len({each.setting.scale for each in trained}) < LEAST_SCALES:
        return None
    shapes, kinds = reader.shapes({each.setting.run_id for each in trained}), defaultdict(list)
    for each in sorted(trained, key=lambda each: each.parameters):
        kinds[_kind(each, shapes)].append(each)
    alike = max(kinds.values(), key=len)
    others = {each.setting.scale: None for each in trained if each not in alike}
    return Scaling(alike, list(others))

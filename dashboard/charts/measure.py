"""Quality as a chart shows it: as measured, or as the paired change against the baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from dashboard.charts.figure import Row
from dashboard.charts.text import shortened
from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.display import capitalised
from orchestrator.analysis.metrics import Metric
from orchestrator.analysis.number_format import format_number
from orchestrator.analysis.samples import what_varies
from orchestrator.analysis.statistics import Estimate
from orchestrator.store.reader import Unit


@dataclass(frozen=True)
class Measure:
    """A metric, and whether it is shown as the paired change against the baseline."""

    metric: Metric
    baseline: str
    paired: bool
    unit: Unit = "seed"

    @classmethod
    def of_comparison(cls, comparison: Comparison, paired: bool) -> Self:
        """Return the measure to draw. It is unpaired while the baseline has no result."""
        possible = bool(comparison.baseline and comparison.baseline.samples)
        run = comparison.setting
        return cls(comparison.metric, run.baseline, paired and possible, run.unit)

    def of(self, result: VariantResult) -> Estimate | None:
        return result.change if self.paired else result.quality

    def samples(self, result: VariantResult) -> int:
        """Return the number of values behind `of`. A change uses those shared with the baseline."""
        return result.difference.pairs if self.paired and result.difference else result.samples

    @property
    def title(self) -> str:
        if not self.paired:
            return f"Test {self.metric.title}"
        unit, baseline = self.metric.change_unit, shortened(self.baseline, 130)
        return f"{capitalised(self.metric.noun)} against {baseline} ({unit})"

    @property
    def conditions(self) -> str:
        unit, over = self.unit, what_varies(self.unit)
        if unit == "seed" and self.paired:
            over += f", of differences from {self.baseline} at the same seed"
        elif unit == "seed":
            over = "the seeds of each variant"
        elif self.paired:
            over += f", and are paired {unit} by {unit} against {self.baseline}"
        return (
            f"Bars are 95% intervals over {over}. "
            "An arrowhead marks an interval that continues beyond the plot."
        )

    def amount(self, value: float) -> str:
        metric = self.metric
        return metric.change_in_words(value) if self.paired else format_number(value, metric.form)

    def in_words(self, row: Row) -> str:
        """Describe the mean and interval of a row that has the `estimate_columns`."""
        text = (
            f"{self.metric.noun if self.paired else self.metric.label} {self.amount(row['mean'])}"
        )
        if row["low"] is None:
            return text
        return f"{text} ({self.amount(row['low'])} to {self.amount(row['high'])})"


def far_behind(rows: Sequence[Row]) -> list[Row]:
    """Return the rows whose means are so high that an axis with them would flatten the others.

    They are above the others by more than ten times the range that the others cover, with their
    intervals. The others are at least three, and at least half of the rows.
    """
    ordered = sorted(rows, key=lambda row: row["mean"])
    for kept in range(max(3, math.ceil(len(rows) / 2)), len(rows)):
        low, high = axis_ends(ordered[:kept])
        if ordered[kept]["mean"] - high > 10 * (high - low):
            return ordered[kept:]
    return []


def axis_ends(rows: Sequence[Row], others: Sequence[float] = ()) -> tuple[float, float]:
    """Return the ends of an axis that covers the rows' intervals and the other values.

    A very wide interval is cut, because it would squeeze the means together.
    """
    means = [*(row["mean"] for row in rows), *others]
    ends = means + [row[end] for row in rows for end in ("low", "high") if row[end] is not None]
    room = 1.5 * (max(means) - min(means)) or math.inf
    low, high = max(min(ends), min(means) - room), min(max(ends), max(means) + room)
    margin = 0.06 * (high - low) or max(1.0, 0.01 * abs(high))
    return low - margin, high + margin

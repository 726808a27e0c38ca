"""Quality as a chart shows it: as measured, or as the paired change against the baseline."""

from dataclasses import dataclass
from typing import Self

from dashboard.charts.axes import Axis, Row
from dashboard.charts.text import shortened
from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.display import capitalised, format_estimate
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
    def axis(self) -> Axis:
        """KL spans many powers of ten, so its axis is logarithmic."""
        metric, baseline = self.metric, shortened(self.baseline, 130)
        change = f"{capitalised(metric.noun)} against {baseline} ({metric.change_unit})"
        return Axis(
            change if self.paired else f"Test {metric.title}",
            "log" if metric.column.startswith("kl") else "linear",
            negligible=metric.margin if self.paired or metric.scale != "exponential" else 0,
        )

    @property
    def conditions(self) -> str:
        unit, over = self.unit, what_varies(self.unit)
        if unit == "seed" and self.paired:
            over += f", of differences from {self.baseline} at the same seed"
        elif unit == "seed":
            over = "the seeds of each variant"
        elif self.paired:
            over += f", and are paired {unit} by {unit} against {self.baseline}"
        return f"Bars are 95% intervals over {over}."

    def amount(self, value: float) -> str:
        metric = self.metric
        return metric.change_in_words(value) if self.paired else format_number(value, metric.form)

    def figures(self, row: Row) -> list[str]:
        """Return the mean and any interval of a row that has the `estimate_columns`, as text."""
        estimate, metric = Estimate(row["mean"], row["low"], row["high"]), self.metric
        texts = format_estimate(estimate, metric.change_form if self.paired else metric.form)
        return [metric.with_unit(text) if self.paired else text for text in texts if text]

    def in_words(self, row: Row) -> str:
        mean, *ends = self.figures(row)
        interval = f" ({' to '.join(ends)})" if ends else ""
        return f"{self.metric.noun if self.paired else self.metric.label} {mean}{interval}"

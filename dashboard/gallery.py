"""Reads the store and builds the figures and tables that the pages and the report both show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Self

from dashboard.charts import overview, quality, speed
from dashboard.charts.figure import Figure
from dashboard.charts.kl_by_position import kl_by_position
from dashboard.charts.palette import Palette
from dashboard.charts.recovery import recovery
from dashboard.charts.run import CURVE_TITLES, curves, difference_from_baseline
from dashboard.charts.sweep import sweep
from orchestrator.analysis.comparison import Comparison
from orchestrator.analysis.published import Published, published_for
from orchestrator.store import details, example
from orchestrator.store.catalog import Catalog, PlannedSuite, TimedRound, read_catalog
from orchestrator.store.reader import DecodeResult, Reader, Run, ServingResult


@dataclass(frozen=True)
class Gallery:
    """An open store, with its suites and the colours of its variants."""

    reader: Reader
    catalog: Catalog
    palette: Palette
    label: str = ""
    """A sentence that says where the results come from, if they are not the user's own."""

    @classmethod
    def open(cls, db: str, label: str = "") -> Self:
        reader = Reader(db)
        catalog = read_catalog(reader)
        return cls(reader, catalog, Palette(catalog.variants), label)

    @classmethod
    def of_example(cls) -> Self:
        return cls.open(example.example_store(), example.describe())

    def runs(self, suite: PlannedSuite, **labels: str | bool) -> list[Run]:
        """Return runs by the plan's id, so that a new plan cannot change them mid-page."""
        return self.reader.runs(suite.name, suite.plan_id, **labels)

    def cells(self, suite: PlannedSuite, timed: TimedRound) -> list[DecodeResult]:
        return self.reader.cells(suite.name, timed.plan_id, scale=timed.scale, vocab=timed.vocab)

    def serving(self, suite: PlannedSuite, timed: TimedRound) -> list[ServingResult]:
        return self.reader.serving(suite.name, timed.plan_id, scale=timed.scale, vocab=timed.vocab)

    def published(self, suite: PlannedSuite, comparison: Comparison) -> list[Published]:
        run = comparison.setting
        return published_for(suite.task_keys(run.task), comparison.metric, run.baseline)

    def curves(
        self, suite: PlannedSuite, runs: Sequence[Run], columns: Iterable[str] = CURVE_TITLES
    ) -> list[Figure]:
        """Return a chart over steps for each of the columns. The runs share a task and scale."""
        stored = details.curves(self.reader, runs)
        figures = (
            curves(runs, stored, column, self.palette, suite.data(runs[0].task))
            for column in (columns if runs else ())
        )
        return list(filter(None, figures))

    def loss_curves(self, suite: PlannedSuite, comparison: Comparison) -> list[Figure]:
        """Return the loss curves of one seed, and the paired differences over all seeds."""
        finished = [run for each in comparison.results for run in each.finished]
        if not finished:
            return []
        seed = mode(sorted(run.seed for run in finished))
        of_seed = [run for run in finished if run.seed == seed]
        stored = details.validation_curves(self.reader, finished)
        data = suite.data(comparison.setting.task)
        paired = difference_from_baseline(finished, stored, self.palette, data)
        return [*self.curves(suite, of_seed, ("loss", "validation_loss")), *filter(None, [paired])]

    def heat_map(self, suite: PlannedSuite, comparisons: Sequence[Comparison]) -> Figure:
        data = (suite.data(each.setting.task) for each in comparisons)
        return overview.heat_map(comparisons, data)

    def quality_figures(
        self, suite: PlannedSuite, comparison: Comparison, paired: bool
    ) -> list[Figure]:
        """Return the charts of every seed, the learning-rate sweep and the task's breakdowns."""
        data = suite.data(comparison.setting.task)
        finished = [run for each in comparison.results for run in each.finished]
        recovered = details.validation_curves(self.reader, (run for run in finished if run.model))
        stored = details.breakdowns(self.reader, finished)
        figures = (
            quality.samples(comparison, paired, self.palette, data),
            recovery(finished, recovered, self.palette, data),
            sweep(comparison, self.palette, data),
            kl_by_position(comparison, stored, self.palette, data),
            *quality.breakdowns(comparison, stored, paired, self.palette, data),
        )
        return list(filter(None, figures))

    def speed_figures(
        self, cells: Sequence[DecodeResult], context: int, batch: int
    ) -> list[Figure]:
        """Return charts over the contexts at this batch, and over the batches at this context."""
        at_batch = [cell for cell in cells if cell.batch == batch]
        at_context = [cell for cell in cells if cell.context == context]
        figures = (
            speed.throughput(at_batch, "context", self.palette),
            speed.throughput(at_context, "batch", self.palette) if at_context != at_batch else None,
            speed.memory(at_batch, False, self.palette),
            speed.memory(at_batch, True, self.palette),
        )
        return list(filter(None, figures))

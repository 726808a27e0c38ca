"""What `results` prints: rounded tables for people, and full figures for programs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NoReturn

from orchestrator.analysis.comparison import (
    Comparison,
    compare,
    require_baseline,
)
from orchestrator.analysis.display import (
    cell_row,
    comparison_caption,
    comparison_notes,
    comparison_rows,
    rounds_of,
    timing_caption,
    untimed_notes,
    without_empty_columns,
)
from orchestrator.analysis.metrics import metric_name
from orchestrator.analysis.speed_ratio import cell_record
from orchestrator.analysis.timed_cells import cells_of
from orchestrator.latex.floats import Table, latex_tables
from orchestrator.latex.tables import comparison_table, timing_tables
from orchestrator.store.comparisons import result_record
from orchestrator.store.filters import require_matches
from orchestrator.store.reader import DecodeResult, Reader, Run, ServingResult
from qkvbench.output.formats import Format, print_records, print_section
from workers.errors import InputError


@dataclass(frozen=True)
class Choice:
    """What to show of some suites. None stands for all, or for the suite's own."""

    task: str | None = None
    scale: str | None = None
    metric: str | None = None
    baseline: str | None = None
    columns: Sequence[str] = ()
    """The columns of a LaTeX table."""

    def runs(self, reader: Reader, suite: str) -> list[Run]:
        labels = {"task": self.task, "scale": self.scale}
        return reader.runs(suite, None, **{k: v for k, v in labels.items() if v is not None})

    def cells(self, reader: Reader, suite: str) -> list[DecodeResult]:
        """Return the cells of both kinds. Those of a task are the ones that timed its models."""
        labels = {} if self.scale is None else {"scale": self.scale}
        cells = [*reader.cells(suite, None, **labels), *reader.serving(suite, None, **labels)]
        if self.task is None:
            return cells
        runs = {(run.scale, run.vocab): run for run in self.runs(reader, suite)}
        return [cell for run in runs.values() for cell in cells_of(run, cells)]

    def suites(self, reader: Reader, suite: str | None) -> list[str]:
        """Return the suite, or all. A choice that matches nothing there is refused."""
        names = ([] if name is None else [name] for name in (suite, self.task, self.scale))
        require_matches(reader, *names)
        return reader.suites() if suite is None else [suite]

    def comparisons(self, reader: Reader, suites: Sequence[str]) -> dict[str, list[Comparison]]:
        """Return each suite's comparisons. At least one must have the baseline and the metric."""
        runs = {suite: self.runs(reader, suite) for suite in suites}
        every = [run for own in runs.values() for run in own]
        if self.baseline is not None:
            require_baseline(self.baseline, (run.variant for run in every))
        metric = None if self.metric is None else metric_name(self.metric, every)
        return {s: compare(own, reader.cells(s), metric, self.baseline) for s, own in runs.items()}


def read_comparisons(
    reader: Reader, suites: Sequence[str], baseline: str | None = None
) -> dict[str, list[Comparison]]:
    return Choice(baseline=baseline).comparisons(reader, suites)


def result_records(comparisons: Mapping[str, list[Comparison]]) -> list[dict[str, object]]:
    """Return a record for each variant of each comparison."""
    return [result_record(r) for own in comparisons.values() for each in own for r in each.results]


def _timing_records(cells: Iterable[DecodeResult]) -> list[dict[str, object]]:
    """Return a record for each cell. If any is at equal memory, all have that kind's columns."""
    records = list(map(cell_record, cells))
    blank = dict.fromkeys(name for record in records for name in record)
    return [blank | record for record in records]


def _rounds(
    cells: Sequence[DecodeResult], comparisons: Sequence[Comparison]
) -> Iterator[tuple[str, list[DecodeResult]]]:
    """Yield the title and the cells of each round whose speeds no comparison shows."""
    trained = {each.setting.scale for each in comparisons}
    served = [cell for cell in cells if isinstance(cell, ServingResult)]
    others = [c for c in cells if c.scale not in trained and not isinstance(c, ServingResult)]
    for kind, suffix in ((others, ""), (served, ", at equal memory")):
        for name, own in rounds_of(kind).items():
            yield f"{own[0].suite}: decoding at scale {name}{suffix}", own


def _print_comparison(comparison: Comparison, form: Format) -> None:
    run = comparison.setting
    cost = "cache" if run.has_cache else "parameters"
    front = f"* marks the Pareto front of {comparison.metric.noun} and {cost}."
    remarks = [f"{front} {comparison_caption(comparison)}", *comparison_notes(comparison)]
    title = f"{run.suite}: task {run.task} at scale {run.scale}"
    print_section(title, without_empty_columns(comparison_rows(comparison)), remarks, form)


def _refuse_untimed(reader: Reader, notes: Sequence[str]) -> NoReturn:
    timed = [name for name in reader.suites() if Choice().cells(reader, name)]
    way_out = f"the suites with timings are {', '.join(timed)}" if timed else "add `decode:`"
    raise InputError(" ".join([f"--decode: nothing here was timed; {way_out}.", *notes]))


def print_results(
    reader: Reader, suites: Sequence[str], form: Format, decode: bool, choice: Choice | None = None
) -> None:
    """Print the comparisons, or the timings if `decode` is set or nothing was trained."""
    choice = choice or Choice()
    comparisons = {} if decode else choice.comparisons(reader, suites)
    cells = {suite: choice.cells(reader, suite) for suite in suites}
    untimed = {suite: untimed_notes(choice.runs(reader, suite)) for suite in suites if decode}
    has_notes = any(untimed.values()) and form in (Format.TABLE, Format.MARKDOWN)
    if decode and not (any(cells.values()) or has_notes):
        _refuse_untimed(reader, list(chain(*untimed.values())))
    if form in (Format.CSV, Format.JSON):
        print_records(result_records(comparisons) or _timing_records(chain(*cells.values())), form)
        return
    tables: list[Table] = []
    for suite in suites:
        own = comparisons.get(suite, [])
        if form is Format.LATEX:
            tables += (comparison_table(each, choice.columns) for each in own)
            tables += chain(*(timing_tables(*each) for each in _rounds(cells[suite], own)))
            continue
        for comparison in own:
            _print_comparison(comparison, form)
        for title, timed in _rounds(cells[suite], own):
            rows = without_empty_columns(list(map(cell_row, timed)))
            print_section(title, rows, [timing_caption(timed[0])], form)
        if notes := untimed.get(suite):
            print_section(f"{suite}: not timed", [], notes, form)
    print(latex_tables(tables, choice.columns), end="")

"""What `results` prints: rounded tables for people, and full figures for programs."""

from collections.abc import Mapping, Sequence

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
from orchestrator.analysis.speed_ratio import cell_record
from orchestrator.store.comparisons import result_record
from orchestrator.store.reader import DecodeResult, Reader, ServingResult
from qkvbench.output.formats import Format, print_records, print_section


def _timing_records(
    reader: Reader, suites: Sequence[str], labels: Mapping[str, str]
) -> list[dict[str, object]]:
    """Return a record for each cell. If any is at equal memory, all have that kind's columns."""
    cells = [
        cell
        for suite in suites
        for cell in (*reader.cells(suite, None, **labels), *reader.serving(suite, None, **labels))
    ]
    records = list(map(cell_record, cells))
    blank = dict.fromkeys(name for record in records for name in record)
    return [blank | record for record in records]


def _print_timings(cells: Sequence[DecodeResult], form: Format) -> None:
    for name, own in rounds_of(cells).items():
        rows = without_empty_columns(list(map(cell_row, own)))
        equal = ", at equal memory" if isinstance(own[0], ServingResult) else ""
        title = f"{own[0].suite}: decoding at scale {name}{equal}"
        print_section(title, rows, [timing_caption(own[0])], form)


def _print_comparison(comparison: Comparison, form: Format) -> None:
    run = comparison.setting
    cost = "cache" if run.has_cache else "parameters"
    front = f"* marks the Pareto front of {comparison.metric.noun} and {cost}."
    remarks = [f"{front} {comparison_caption(comparison)}", *comparison_notes(comparison)]
    title = f"{run.suite}: task {run.task} at scale {run.scale}"
    print_section(title, without_empty_columns(comparison_rows(comparison)), remarks, form)


def read_comparisons(
    reader: Reader, suites: Sequence[str], baseline: str | None = None, **labels: str
) -> dict[str, list[Comparison]]:
    """Return each suite's comparisons. A `baseline` must be a variant of at least one suite."""
    runs = {suite: reader.runs(suite, None, **labels) for suite in suites}
    if baseline is not None:
        require_baseline(baseline, (run.variant for own in runs.values() for run in own))
    return {s: compare(own, reader.cells(s), baseline=baseline) for s, own in runs.items()}


def result_records(comparisons: Mapping[str, list[Comparison]]) -> list[dict[str, object]]:
    """Return a record for each variant of each comparison."""
    return [result_record(r) for own in comparisons.values() for each in own for r in each.results]


def print_results(
    reader: Reader,
    suites: Sequence[str],
    form: Format,
    decode: bool,
    baseline: str | None = None,
    scale: str | None = None,
) -> None:
    """Print the comparisons, or the timings if `decode` is set or nothing was trained."""
    labels = {} if scale is None else {"scale": scale}
    comparisons = {} if decode else read_comparisons(reader, suites, baseline, **labels)
    if form in (Format.CSV, Format.JSON):
        print_records(result_records(comparisons) or _timing_records(reader, suites, labels), form)
        return
    for suite in suites:
        for comparison in comparisons.get(suite, ()):
            _print_comparison(comparison, form)
        trained = {each.setting.scale for each in comparisons.get(suite, ())}
        cells = reader.cells(suite, None, **labels)
        _print_timings([cell for cell in cells if cell.scale not in trained], form)
        _print_timings(reader.serving(suite, None, **labels), form)
        if decode and (notes := untimed_notes(reader.runs(suite, None, **labels))):
            print_section(f"{suite}: not timed", [], notes, form)

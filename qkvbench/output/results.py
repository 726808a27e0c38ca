"""What `results` prints: rounded tables for people, and full figures for programs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from orchestrator.analysis.comparison import (
    FROM_RELEASED,
    MEANS,
    Comparison,
    VariantResult,
    compare,
    require_baseline,
)
from orchestrator.analysis.display import (
    cell_row,
    comparison_notes,
    comparison_rows,
    rounds_of,
    timing_caption,
    without_empty_columns,
)
from orchestrator.analysis.metrics import PERPLEXITY
from orchestrator.analysis.speed_ratio import cell_record, speed_ratio
from orchestrator.analysis.statistics import estimate_columns
from orchestrator.store.reader import DecodeResult, Reader, ServingResult
from qkvbench.output.formats import Format, print_records, print_section
from workers.errors import InputError, suggest


def result_record(result: VariantResult) -> dict[str, object]:
    run, speed = vars(result.run), asdict(result.speed) if result.speed else {}
    costs = (
        "parameters",
        "cache_bytes",
        "cache_bytes_per_token",
        "cache_read_bytes",
        "state_bytes",
        "source_cache_bytes",
        "macs",
    )
    difference = result.difference
    seeded = difference if result.run.unit == "seed" else None
    in_perplexity = result.metric is PERPLEXITY
    return {
        **{key: run[key] for key in ("suite", "task", "scale", "variant", "comparison_id", "lr")},
        "seeds": len(result.finished),
        "metric": result.metric.name,
        **estimate_columns("quality", result.quality),
        **estimate_columns("perplexity", result.quality if in_perplexity else None),
        **{column: result.means[column] for column in MEANS},
        "baseline": result.run.baseline,
        **estimate_columns("change", result.change),
        "change_unit": result.metric.change_unit,
        **estimate_columns("change_percent", result.change if in_perplexity else None),
        "verdict": result.verdict,
        "pareto": result.on_front,
        **{key: run[key] for key in costs},
        **{f"decode_{key}": speed.get(key) for key in ("tokens_per_second", "context", "batch")},
        "notes": "; ".join(result.notes),
        "answer": difference.answer if difference else result.verdict,
        "paired_seeds": seeded.pairs if seeded else None,
        "change_half_width": difference.half_width if difference else None,
        "detectable_change": difference.detectable if difference else None,
        "seeds_needed": seeded.pairs_needed if seeded else None,
        "provisional": bool(result.run.provisional),
        "recipe": result.run.recipe,
        "context_chance": result.context_chance,
        "model": result.run.model,
        "paired_by": result.run.unit,
        "pairs": difference.pairs if difference else None,
        **{column: result.means[column] for column in FROM_RELEASED},
        **{key: run[key] for key in ("cache_format", "train_tokens")},
        **estimate_columns("speed_ratio", speed_ratio(result.speed) if result.speed else None),
    }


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
        equal = ", at equal memory" * isinstance(own[0], ServingResult)
        title = f"{own[0].suite}: decoding at scale {name}{equal}"
        print_section(title, rows, [timing_caption(own[0])], form)


def _print_comparison(comparison: Comparison, form: Format) -> None:
    run = comparison.setting
    cost = "cache" if run.has_cache else "parameters"
    front = f"* marks the Pareto front of {comparison.metric.noun} and {cost}."
    remarks = [f"{front} {comparison.caption}", *comparison_notes(comparison)]
    title = f"{run.suite}: task {run.task} at scale {run.scale}"
    print_section(title, without_empty_columns(comparison_rows(comparison)), remarks, form)


def suites_with_scale(reader: Reader, suites: Sequence[str], scale: str) -> list[str]:
    """Return the suites that trained or timed a scale of this name. At least one must have."""
    scales = {
        suite: [row.scale for read in (reader.runs, reader.cells) for row in read(suite)]
        for suite in suites
    }
    if found := [suite for suite, own in scales.items() if scale in own]:
        return found
    known = list(dict.fromkeys(name for own in scales.values() for name in own))
    way_out = suggest(scale, known) if known else "leave --scale out"
    raise InputError(f'--scale: there is no "{scale}"; {way_out}')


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

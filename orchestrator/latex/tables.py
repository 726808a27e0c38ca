"""The columns and captions of a paper's tables."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.display import (
    capitalised,
    cell_row,
    comparison_caption,
    format_bytes,
    format_count,
    format_estimate,
    format_speed,
    grouped_notes,
    timing_caption,
)
from orchestrator.analysis.metrics import Metric, offered_metrics
from orchestrator.analysis.speed_ratio import format_ratio, speed_ratio
from orchestrator.analysis.statistics import Estimate
from orchestrator.analysis.timed_cells import speed_notes
from orchestrator.latex.floats import Column, Table, key_of
from orchestrator.store.reader import DecodeResult

Cells = dict[str, tuple[str, str]]
"""One row's head and text, by the key of each column."""
SPEEDS = "speed", "speed_ratio", "speed_interval"
SIZES = "context", "batch", "memory"


def _columns(rows: Sequence[Cells]) -> dict[str, Column]:
    columns = {
        key: Column(head, [row[key][1] for row in rows]) for key, (head, _) in rows[0].items()
    }
    return {key: column for key, column in columns.items() if any(column.cells)}


def _with_interval(estimate: Estimate | None, form: str) -> tuple[str, str]:
    mean, low, high = format_estimate(estimate, form)
    return mean, low and f"[{low}, {high}]"


def _speeds(cell: DecodeResult | None) -> Cells:
    ratio, _, ends = format_ratio(speed_ratio(cell) if cell else None).partition(" ")
    return {
        "speed": ("tokens/s", format_speed(cell.tokens_per_second if cell else None)),
        "speed_ratio": ("speed ratio", ratio),
        "speed_interval": ("CI of ratio", ends and f"[{ends[1:-1].replace(' to', ',')}]"),
    }


def _timed_cells(cell: DecodeResult) -> Cells:
    """Return the speeds, and the terminal's other columns under their own heads."""
    shown = "variant", "notes", "decode tok/s", "total tok/s", *SIZES
    row = {key_of(head): (head, text) for head, text in cell_row(cell).items() if head not in shown}
    return row | _speeds(cell)


def _cells(result: VariantResult, metrics: Sequence[Metric]) -> Cells:
    run, metric = result.run, result.metric
    paired = result.change if result.difference else None
    change, interval = _with_interval(paired, metric.change_form)
    delta = f"Δ {metric.change_unit}".replace(" %", "%")
    kept = run.kept_cache_bytes if run.kept_cache_bytes < run.cache_bytes else None
    qualities: Cells = {}
    for each in metrics:
        mean, ends = _with_interval(result.estimate(each), each.form)
        qualities[key_of(each.name)] = each.label, mean
        qualities[f"{key_of(each.name)}_interval"] = "95% CI", ends
    return {
        "cache": ("cache", format_bytes(run.cache_bytes) if run.has_cache else ""),
        "kept": ("kept", format_bytes(kept)),
        "shared": ("shared", format_bytes(run.shared_cache_bytes or None)),
        "parameters": ("params", format_count(run.parameters, 1)),
        "macs": ("MACs", format_count(run.macs, 1)),
        **qualities,
        "change": (delta, change),
        "interval": (f"CI of {delta}", interval),
        "verdict": ("verdict", result.verdict),
        "front": ("Pareto front", "*" if result.on_front else ""),
        "seeds": (f"{run.unit}s", f"{result.samples:,}"),
        "lr": ("lr", f"{run.lr:g}" if result.samples and run.lr else ""),
        "matched": ("matched", "" if run.matched == "none" else run.matched or ""),
        **_speeds(result.speed),
    }


def comparison_table(comparison: Comparison, chosen: Sequence[str] = ()) -> Table:
    """Return a comparison's table. Its text covers the timings only if `chosen` shows them."""
    run, metric, baseline = comparison.setting, comparison.metric, comparison.baseline
    metrics = offered_metrics(run for each in comparison.results for run in each.runs)
    columns = _columns([_cells(each, metrics) for each in comparison.results])
    has_speed = set(map(key_of, chosen)).intersection(SPEEDS)
    # A paper's reader sees the intervals, and need not know the width that the suite asked for.
    told = (
        replace(e, within=None, speed=e.speed if has_speed else None) for e in comparison.results
    )
    comparison, key = Comparison(list(told)), key_of(metric.name)
    costs = ("cache", "kept", "shared") if run.has_cache else ("parameters",)
    # Against a released model, whose own KL is zero, the change would repeat the KL.
    is_paired = baseline and any(v or metric.higher_is_better for v in baseline.values.values())
    paired = [(key, "change", "interval"), (key, "interval")]
    usual = [(*costs, *own) for own in (paired if is_paired else [(key, f"{key}_interval")])]
    notes = grouped_notes({each.run.variant: each.notes for each in comparison.results})
    if len({frozenset(each.values) for each in comparison.results if each.samples}) > 1:
        notes.append(f"Each mean is over the variant's own {run.unit}s.")
    return Table(
        f"{run.suite} {run.task} {run.scale} {metric.name}",
        f"{capitalised(metric.noun)} on task {run.task} at scale {run.scale}"
        f"{', and its change Δ' if is_paired else ''}. {comparison_caption(comparison)}",
        comparison.variants,
        columns,
        usual,
        notes,
    )


def timing_tables(title: str, cells: Sequence[DecodeResult]) -> list[Table]:
    """Return a table for each size at which one round timed its variants."""
    tables = []
    for size in dict.fromkeys(cell.size for cell in cells):
        own = [cell for cell in cells if cell.size == size]
        row, columns = cell_row(own[0]), _columns(list(map(_timed_cells, own)))
        name = ", ".join([title, *(f"{head} {row[head]}" for head in SIZES if head in row)])
        cost = "sequences" if "sequences" in columns else "cache"
        usual = [(cost, *SPEEDS), (cost, "speed", "speed_interval")]
        notes = grouped_notes({cell.variant: speed_notes(cell) for cell in own})
        caption = f"{name}. {timing_caption(own[0])}"
        tables.append(Table(name, caption, [cell.variant for cell in own], columns, usual, notes))
    return tables

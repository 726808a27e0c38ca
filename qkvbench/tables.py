"""What `results` prints: rounded tables for people, and full figures for programs."""

import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import asdict

from orchestrator.comparison import Standing, compare
from orchestrator.display import cell_row, comparison_notes, comparison_rows, without_empty_columns
from orchestrator.metrics import PERPLEXITY
from orchestrator.statistics import Estimate
from orchestrator.store.reader import Cell, Reader
from qkvbench.formats import Format, print_records


def _estimate(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    values = (estimate.mean, estimate.low, estimate.high) if estimate else (None,) * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def standing_record(standing: Standing) -> dict[str, object]:
    run, speed = asdict(standing.run), asdict(standing.speed) if standing.speed else {}
    costs = (
        "parameters",
        "cache_bytes",
        "cache_bytes_per_token",
        "cache_read_bytes",
        "state_bytes",
        "source_cache_bytes",
        "macs",
    )
    in_perplexity = standing.metric is PERPLEXITY
    return {
        **{key: run[key] for key in ("suite", "task", "scale", "variant", "comparison_id", "lr")},
        "seeds": standing.seeds,
        "metric": standing.metric.name,
        **_estimate("quality", standing.quality),
        **_estimate("perplexity", standing.quality if in_perplexity else None),
        **standing.means,
        "baseline": standing.run.baseline,
        **_estimate("change", standing.change),
        "change_unit": standing.metric.change_unit,
        **_estimate("change_percent", standing.change if in_perplexity else None),
        "verdict": standing.verdict,
        "pareto": standing.on_front,
        **{key: run[key] for key in costs},
        **{f"decode_{key}": speed.get(key) for key in ("tokens_per_second", "context", "batch")},
        "notes": "; ".join(standing.notes),
    }


def _print_section(title: str, rows: Sequence[dict[str, str]], remarks: Sequence[str]) -> None:
    print(f"\n{title}\n")
    print_records(without_empty_columns(rows), Format.TABLE)
    print()
    for remark in remarks:
        print(textwrap.fill(remark, min(100, shutil.get_terminal_size().columns)))


def _print_timings(cells: Sequence[Cell]) -> None:
    for scale in dict.fromkeys(cell.scale for cell in cells):
        mine = [cell for cell in cells if cell.scale == scale]
        first = mine[0]
        threads = f", {first.threads} threads" if first.device == "cpu" else ""
        remark = (
            f"In {first.dtype} on {first.device_name or first.device}{threads}. "
            "Cache and peak are measured, for the whole batch."
        )
        _print_section(
            f"{first.suite}: decoding at scale {scale}", list(map(cell_row, mine)), [remark]
        )


def print_results(reader: Reader, suites: Sequence[str], form: Format, decode: bool) -> None:
    """Timings take the place of comparisons on request, and where nothing was trained."""
    stored = [(reader.runs(suite), reader.cells(suite)) for suite in suites]
    if form is not Format.TABLE:
        comparisons = [] if decode else [each for rows in stored for each in compare(*rows)]
        records = [standing_record(standing) for each in comparisons for standing in each.standings]
        print_records(records or [asdict(cell) for _, cells in stored for cell in cells], form)
        return
    for runs, cells in stored:
        if decode or not runs:
            _print_timings(cells)
            continue
        for comparison in compare(runs, cells):
            run = comparison.setting
            cost = "cache" if run.has_cache else "parameters"
            quality = comparison.metric.label.rstrip(" %")
            front = f"* marks the Pareto front of {quality} and {cost}."
            remarks = [f"{front} {comparison.caption}", *comparison_notes(comparison)]
            title = f"{run.suite}: task {run.task} at scale {run.scale}"
            _print_section(title, comparison_rows(comparison), remarks)

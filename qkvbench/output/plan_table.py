"""Prints the rows of `plan`: rounded tables for people, and every column for programs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from orchestrator.analysis.display import (
    format_bytes,
    format_count,
    grouped_notes,
    without_empty_columns,
)
from orchestrator.suite.match import NOTHING_CHOSEN
from qkvbench.output.formats import Format, print_records, print_section
from qkvbench.output.prices import UNKNOWN, duration

Row = Mapping[str, Any]


def _readable(row: Row, shows_ffn: bool) -> dict[str, str]:
    def shown(column: str, form: Callable[[Any], str]) -> str:
        return UNKNOWN if row[column] == UNKNOWN else form(row[column]) if row[column] else ""

    least, most, left = row["jobs_least"], row["jobs_most"], row["jobs_left"]
    return {
        "variant": row["variant"],
        "parameters": shown("parameters", format_count),
        "cache": shown("cache_bytes", format_bytes),
        "MACs": "" if row["cache_bytes"] else shown("macs", format_count),
        "matched": "" if row["matched"] in (None, NOTHING_CHOSEN) else row["matched"],
        "ffn": shown("ffn", str) if shows_ffn else "",
        "steps": shown("steps", "{:,}".format),
        "jobs": f"{least} to {most}" if most > least else shown("jobs_most", str),
        "done": "" if left in (UNKNOWN, row["jobs"]) else str(row["jobs"] - left),
        "each takes": shown("job_hours", duration),
        "memory": shown("train_memory_bytes", lambda size: f"{size / 1e9:,.1f} GB"),
    }


def _notes(rows: Sequence[Row]) -> list[str]:
    layouts = {e["variant"]: [e["train_layout"]] for e in rows if e["train_layout"]}
    return [
        *(f"{e['variant']} is skipped, since {e['skipped']}." for e in rows if e["skipped"]),
        *(
            f"{e['variant']}: {e['layers']}."
            for e in rows
            if e["layers"] not in (None, e["variant"])
        ),
        *grouped_notes({name: own for name, own in layouts.items() if own != [UNKNOWN]}),
    ]


def print_plan(rows: Sequence[Row], form: Format) -> None:
    if form in (Format.CSV, Format.JSON):
        print_records(rows, form)
        return
    settings: dict[str, list[Row]] = {}
    for row in rows:
        task = f"task {row['task']} at " if row["task"] else ""
        settings.setdefault(f"{task}scale {row['scale']}", []).append(row)
    for title, own in settings.items():
        running = [row for row in own if not row["skipped"]]
        shows_ffn = len({row["ffn"] for row in running}) > 1
        table = without_empty_columns([_readable(row, shows_ffn) for row in running])
        print_section(title, table, _notes(own), form)

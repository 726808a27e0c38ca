"""Printing rows in each format. Text is escaped, so it never becomes markup or a formula."""

import json
import math
import re
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from enum import StrEnum

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from orchestrator.analysis.csv_text import csv_line
from orchestrator.latex.text import is_numeric, latex_text

Rows = Sequence[Sequence[object]]


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"
    MARKDOWN = "markdown"
    LATEX = "latex"


def printable(text: str) -> str:
    """Replace control characters with spaces, so that text cannot add lines or steer a terminal."""
    return "".join(
        " " if unicodedata.category(character) == "Cc" else character for character in text
    )


def say(message: str) -> None:
    """Print a message for the user. Standard output is kept for rows."""
    print(printable(message), file=sys.stderr)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:z.6g}"
    return "" if value is None else printable(str(value))


def _json_safe(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _unique(columns: Sequence[str]) -> list[str]:
    """Add underscores to repeated column names, of which a JSON object would keep only one."""
    names: list[str] = []
    for name in columns:
        while name in names:
            name += "_"
        names.append(name)
    return names


def _markdown(text: str) -> str:
    """Escape Markdown, including the colon or @ that would turn an address into a link."""
    return re.sub(r"[\\`*\[\]<>|~&$@]|\b_|_\b|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def _print_table(columns: Sequence[str], texts: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        justify: JustifyMethod = "right" if is_numeric(row[index] for row in texts) else "left"
        table.add_column(Text(name), justify=justify, no_wrap=True)
    for row in texts:
        table.add_row(*map(Text, row))
    Console(width=100_000).print(table)  # so that no number is cut to fit the window


def _print_latex(columns: Sequence[str], texts: Sequence[Sequence[str]]) -> None:
    head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (columns, *texts))
    sides = "".join(
        "r" if is_numeric(row[n] for row in texts) else "l" for n in range(len(columns))
    )
    print(
        rf"\begin{{tabular}}{{{sides or 'l'}}}", head, r"\hline", *body, r"\end{tabular}", sep="\n"
    )


def print_rows(columns: Sequence[str], rows: Rows, form: Format) -> None:
    rows = [[v.hex() if isinstance(v, bytes) else v for v in row] for row in rows]
    if form is Format.JSON:
        names = _unique(columns)
        objects = [dict(zip(names, map(_json_safe, row), strict=True)) for row in rows]
        print(json.dumps(objects, indent=1))
        return
    if form is Format.CSV:
        sys.stdout.writelines(map(csv_line, (columns, *rows)))
        return
    names, *texts = (list(map(_text, row)) for row in (columns, *rows))
    if form is Format.TABLE:
        _print_table(names, texts)
    elif form is Format.LATEX:
        _print_latex(names, texts)
    else:
        for row in (names, ["---"] * len(names), *texts):
            print(f"| {' | '.join(map(_markdown, row))} |")


def print_records(records: Sequence[Mapping[str, object]], form: Format) -> None:
    columns = list(records[0]) if records else []
    print_rows(columns, [list(record.values()) for record in records], form)


def print_section(
    title: str, records: Sequence[Mapping[str, object]], remarks: Sequence[str], form: Format
) -> None:
    """Print a title, a table for people, and the remarks that must be read with it."""
    title, remarks = printable(title), list(map(printable, remarks))
    if form is Format.LATEX:
        print(f"\n\\noindent\\textbf{{{latex_text(title)}}}\n")
        print_records(records, form)
        print("", *map(latex_text, remarks), sep="\n")
    elif form is Format.MARKDOWN:
        print(f"\n**{_markdown(title.strip())}**\n")
        print_records(records, form)
        print("", *map(_markdown, remarks), sep="\n")
    else:
        print(f"\n{title}\n")
        print_records(records, form)
        width = min(100, shutil.get_terminal_size().columns)
        print("", *(textwrap.fill(remark, width) for remark in remarks), sep="\n")

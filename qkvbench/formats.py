"""Rows on standard output. In every format, text stays text: no markup and no formulas."""

import csv
import json
import math
import re
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from enum import StrEnum

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Rows = Sequence[Sequence[object]]
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or a row's start joins the last \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "≠": r"$\neq$",
}


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"
    MARKDOWN = "markdown"
    LATEX = "latex"


def printable(text: str) -> str:
    """On one line, and unable to steer a terminal."""
    return "".join(
        " " if unicodedata.category(character) == "Cc" else character for character in text
    )


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else printable(str(value))


def _spreadsheet_safe(value: object) -> object:
    formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r"))
    return f"'{value}" if formula else value


def _json_safe(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _unique(columns: Sequence[str]) -> list[str]:
    """A join can repeat a name, and a JSON object would then keep only one of the columns."""
    names: list[str] = []
    for name in columns:
        while name in names:
            name += "_"
        names.append(name)
    return names


def _print_table(columns: Sequence[str], rows: Rows) -> None:
    texts = [[_text(value) for value in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        numeric = all(re.match(r"[-+]?\d|$", row[index]) for row in texts)
        table.add_column(
            Text(printable(name)), justify="right" if numeric else "left", no_wrap=True
        )
    for row in texts:
        table.add_row(*map(Text, row))
    Console(width=100_000).print(table)  # a figure is never cut to fit the window


def print_rows(columns: Sequence[str], rows: Rows, form: Format) -> None:
    rows = [[v.hex() if isinstance(v, bytes) else v for v in row] for row in rows]
    if form is Format.TABLE:
        _print_table(columns, rows)
    elif form is Format.JSON:
        names = _unique(columns)
        objects = [dict(zip(names, map(_json_safe, row), strict=True)) for row in rows]
        print(json.dumps(objects, indent=1))
    elif form is Format.CSV:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows(map(_spreadsheet_safe, row) for row in (columns, *rows))
    elif form is Format.MARKDOWN:
        for row in (columns, ["---"] * len(columns), *rows):
            cells = (re.sub(r"[\\`*\[\]<>|~&$]|\b_|_\b", r"\\\g<0>", _text(v)) for v in row)
            print(f"| {' | '.join(cells)} |")
    else:
        escapes = str.maketrans(_LATEX)
        head, *body = (
            " & ".join(_text(value).translate(escapes) for value in row) + r" \\"
            for row in (columns, *rows)
        )
        begin = rf"\begin{{tabular}}{{{'l' * len(columns)}}}"
        print(begin, head, r"\hline", *body, r"\end{tabular}", sep="\n")


def print_records(records: Sequence[Mapping[str, object]], form: Format) -> None:
    columns = list(records[0]) if records else []
    print_rows(columns, [list(record.values()) for record in records], form)

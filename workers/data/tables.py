"""Reads the rows of a table: JSON, JSON Lines, CSV, TSV, Parquet or Arrow.

Each row comes with its place, which is the file and the line or row that an error should name.
"""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from workers.data.files import (
    MAX_LINE,
    damaged_error,
    format_suffix,
    open_bytes,
    read_blocks,
    read_lines,
)
from workers.errors import InputError

Rows = Iterator[tuple[str, Mapping[str, Any]]]

DELIMITED = {".csv", ".tsv"}
COLUMNAR = {".parquet": "Parquet", ".pq": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
TABLES = {".json", ".jsonl", ".ndjson", ".jsonlines", *DELIMITED, *COLUMNAR}

BATCH_ROWS = 256
_NO_DELIMITER = "\0"  # for a file of one column; `read_blocks` refuses text that contains it


def read_rows(path: Path, encoding: str, fields: Sequence[str]) -> Rows:
    """Yield a table's rows. The header of a CSV file must have one of `fields`."""
    suffix = format_suffix(path)
    if suffix in COLUMNAR:
        return _columnar_rows(path, COLUMNAR[suffix])
    if suffix in DELIMITED:
        return _delimited_rows(path, encoding, fields)
    return _json_rows(path, encoding)


def matching(columns: Sequence[str], fields: Sequence[str]) -> list[str]:
    """Return the columns that have one of these names, ignoring case and surrounding spaces."""
    return [each for field in fields for each in columns if each.strip().lower() == field.lower()]


def field_value(place: str, row: Mapping[str, Any], fields: Sequence[str], fix: str) -> Any:
    """Return the row's value for the first of `fields` that it has. `fix` is the error's advice."""
    for name in [field for field in fields if field in row] or matching(list(row), fields):
        return row[name]
    found = ", ".join(row) or "no fields"
    raise InputError(f'{place}: no field "{fields[0]}"; {fix}. The row has {found:.200}')


def _json_rows(path: Path, encoding: str) -> Rows:
    """Yield JSON Lines. A `.json` file is one value instead, unless a line holds a whole object."""
    fix = "put one whole JSON object on each line, or a list of them in a .json file"
    lines = enumerate(read_lines(path, encoding), 1)
    texts = ((f"{path}, line {number}", line) for number, line in lines if line.strip())
    start = next(read_blocks(path, encoding), "").lstrip().partition("\n")[0].rstrip()
    whole = format_suffix(path) == ".json" and start and start[0] + start[-1] != "{}"
    for place, text in [(str(path), "".join(read_blocks(path, encoding)))] if whole else texts:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = str(error) if whole else str(error).replace("line 1 ", "")
            raise InputError(f"{place}: not JSON ({reason}); {fix}") from None
        for number, row in enumerate(value if whole and isinstance(value, list) else [value], 1):
            own = f"{place}, item {number}" if whole else place
            if not isinstance(row, dict):
                raise InputError(f"{own}: not a JSON object; {fix}")
            yield own, row


def find_delimiter(line: str, fields: Sequence[str]) -> str | None:
    """Return the delimiter of a header line, or None if the line has none of `fields`."""
    for delimiter in [*(each for each in ",\t;|" if each in line), _NO_DELIMITER]:
        if matching([cell.strip(' "') for cell in line.split(delimiter)], fields):
            return delimiter
    return None


def _delimited_rows(path: Path, encoding: str, fields: Sequence[str]) -> Rows:
    """Yield the rows of a CSV or TSV file, with every cell as a string.

    pyarrow's reader is not used here: after a stray quote, it silently merges the following rows.
    """
    lines = read_lines(path, encoding)
    first, header = next(((n, line) for n, line in enumerate(lines, 1) if line.strip()), (1, ""))
    place = f"{path}, line {first}"
    if not (delimiter := find_delimiter(header, fields)):
        raise InputError(
            f'{place}: no header with a column "{fields[0]}", but {header!r:.200}; delete any '
            "title above the header, add a header, or name the column in the task's settings"
        )
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader(
        (f"{line}\n" for line in chain([header], lines)),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in header,
        strict=True,
    )
    fix = "put each text in double quotes, and double the quotes inside it"
    try:
        columns = next(reader)
        if len(set(named := matching(columns, fields))) < len(named):
            raise InputError(f'{place}: two columns are named "{named[0]}"; rename one')
        while True:
            place = f"{path}, line {first + reader.line_num}"
            if (cells := next(reader, None)) is None:
                return
            if not any(cells) or (len(cells) < len(columns) and "".join(cells).isspace()):
                yield place, dict.fromkeys(columns)
            elif len(cells) != len(columns):
                raise InputError(
                    f"{place}: the header has {len(columns)} cells, but this row has "
                    f"{len(cells)}; {fix}"
                )
            elif cells != columns or len(columns) == 1:  # Joined files repeat their header.
                yield place, dict(zip(columns, cells, strict=True))
    except csv.Error as error:
        reason = str(error).replace(f"'{_NO_DELIMITER}'", "the end of the line")
        raise InputError(f"{place}: a quote is out of place ({reason}); {fix}") from None


def _record_batches(file: IO[bytes], kind: str) -> Iterator[pa.RecordBatch]:
    if kind == "Parquet":
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        yield from table.iter_batches(BATCH_ROWS)
        return
    # Feather is Arrow's file format. The `datasets` library saves Arrow's streaming format.
    is_feather = file.read(6) == b"ARROW1"
    file.seek(0)
    if is_feather:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)


def _columnar_rows(path: Path, kind: str) -> Rows:
    with open_bytes(path) as file:
        try:
            rows = (row for batch in _record_batches(file, kind) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise damaged_error(path, kind, error) from None

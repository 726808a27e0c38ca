"""Records from JSON Lines and Parquet, each with its place for an error to name."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from workers.data.files import open_bytes, plain_suffix, read_lines
from workers.errors import InputError

Rows = Iterator[tuple[str, Mapping[str, Any]]]


def json_rows(path: Path, encoding: str) -> Rows:
    for number, line in read_lines(path, encoding):
        if not line.strip():
            continue
        place, way_out = f"{path}, line {number}", "put one whole JSON object on each line"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = str(error).replace("line 1 ", "")  # the parser counts from this line
            raise InputError(f"{place}: not JSON ({reason}); {way_out}") from None
        if not isinstance(row, dict):
            raise InputError(f"{place}: not a JSON object; {way_out}")
        yield place, row


def parquet_rows(path: Path) -> Rows:
    try:
        with open_bytes(path) as file:
            batches = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(256)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not a whole Parquet file ({error}); fetch it again") from None


def file_rows(path: Path, encoding: str) -> Rows:
    return parquet_rows(path) if plain_suffix(path) == ".parquet" else json_rows(path, encoding)


def pick(place: str, row: Mapping[str, Any], key: str, *names: str) -> Any:
    """The first of `names` that a row has. `key` is the suite's key that would name another."""
    for name in names:
        if name in row:
            return row[name]
    found = ", ".join(row) or "no fields"
    raise InputError(
        f'{place}: no field "{names[0]}"; set `{key}`, or mend it: it has {found:.200}'
    )

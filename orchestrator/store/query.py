"""A user's SQL, unable to change anything.

Opening the file read-only is not enough: ATTACH can open it again for writing, and VACUUM INTO
writes elsewhere. So an authorizer allows reading and nothing else.
"""

import sqlite3
from contextlib import closing
from time import monotonic

from orchestrator.store.connection import connect, readable_path
from workers.errors import InputError

MAX_ROWS = 1_000_000
MAX_SECONDS = 60.0
MAX_VALUE_BYTES = 16 * 2**20
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}


def _authorise(action: int, subject: str | None, *_: str | None) -> int:
    describes = action == sqlite3.SQLITE_PRAGMA and (subject or "").lower() == "table_info"
    return sqlite3.SQLITE_OK if action in _READING or describes else sqlite3.SQLITE_DENY


def run_query(
    db: str, sql: str, max_seconds: float = MAX_SECONDS, max_rows: int = MAX_ROWS
) -> tuple[list[str], list[tuple[object, ...]]]:
    """The column names and the rows of one statement."""
    with closing(connect(readable_path(db), "ro")) as connection:
        # A table function registers itself on first use, which the authorizer takes for a write.
        connection.execute("SELECT * FROM json_each('[]'), json_tree('[]')").fetchall()
        deadline = monotonic() + max_seconds
        connection.set_authorizer(_authorise)
        connection.set_progress_handler(lambda: monotonic() > deadline, 10_000)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        try:
            cursor = connection.execute(sql)
            rows = cursor.fetchmany(max_rows + 1)
        except sqlite3.Error as error:
            if monotonic() > deadline:
                raise InputError(f"query: stopped after {max_seconds:g} s; narrow it") from None
            way_out = "write one SELECT, on the views `results` and `decode_results` for example"
            raise InputError(f"query: {error}; {way_out}") from None
    if cursor.description is None:
        raise InputError("query: there is no statement; write one SELECT")
    if len(rows) > max_rows:
        raise InputError(f"query: over the limit of {max_rows:,} rows; add a WHERE or a LIMIT")
    return [description[0] for description in cursor.description], rows

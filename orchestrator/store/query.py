"""A user's SQL, unable to change anything."""

import json
import sqlite3
from contextlib import closing
from decimal import Decimal
from time import monotonic
from typing import Any

from sqlalchemy.exc import DBAPIError

from orchestrator.store.connection import Store, cause, locate
from workers.errors import InputError

MAX_ROWS = 1_000_000
MAX_SECONDS = 60.0
MAX_VALUE_BYTES = 16 * 2**20
_WAY_OUT = "write one SELECT, on the views `results` and `decode_results` for example"
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
# A read-only transaction leaves such a role free to read the server's files.
_PRIVILEGED = """
SELECT EXISTS (
    SELECT FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER')
    AND (rolsuper OR rolname IN ('pg_read_server_files', 'pg_write_server_files'))
)
"""

Table = tuple[list[str], list[tuple[object, ...]]]


def _authorise(action: int, subject: str | None, *_: str | None) -> int:
    describes = action == sqlite3.SQLITE_PRAGMA and (subject or "").lower() == "table_info"
    return sqlite3.SQLITE_OK if action in _READING or describes else sqlite3.SQLITE_DENY


def _on_sqlite(store: Store, sql: str, max_seconds: float, limit: int) -> Table:
    """Read-only mode is not enough: ATTACH can open the file again, and VACUUM INTO writes."""
    with closing(store.sqlite("ro")) as connection:
        # A table function registers itself on first use, which the authorizer takes for a write.
        connection.execute("SELECT * FROM json_each('[]'), json_tree('[]')").fetchall()
        deadline = monotonic() + max_seconds
        connection.set_authorizer(_authorise)
        connection.set_progress_handler(lambda: monotonic() > deadline, 10_000)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        try:
            cursor = connection.execute(sql)
            rows = cursor.fetchmany(limit)
        except sqlite3.Error as error:
            if monotonic() > deadline:
                raise TimeoutError from None
            raise InputError(f"query: {error}; {_WAY_OUT}") from None
    if cursor.description is None:
        raise InputError("query: there is no statement; write one SELECT")
    return [description[0] for description in cursor.description], rows


def _plain(value: object) -> object:
    """As SQLite would give it."""
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    return value if isinstance(value, int | float | str | bytes | None) else str(value)


def _on_postgres(store: Store, sql: str, max_seconds: float, limit: int, trusted: bool) -> Table:
    """A cursor takes exactly one SELECT, and its transaction is read-only."""
    import psycopg

    try:
        with store.engine("ro").connect() as connection:
            if not trusted and connection.exec_driver_sql(_PRIVILEGED).scalar():
                raise InputError(
                    "query: this database role can read the server's files; "
                    "serve the dashboard with a role that may only SELECT"
                )
            milliseconds = max(1, round(1000 * max_seconds))
            connection.exec_driver_sql(f"SET LOCAL statement_timeout = {milliseconds}")
            raw: Any = connection.connection.driver_connection
            with raw.cursor("query") as cursor:
                rows = cursor.execute(sql).fetchmany(limit)
                names = [column.name for column in cursor.description or ()]
    except DBAPIError as error:
        raise InputError(f"{store}: {cause(error)}; check the server") from None
    except psycopg.errors.QueryCanceled:
        raise TimeoutError from None
    except psycopg.Error as error:
        raise InputError(f"query: {error.diag.message_primary or error}; {_WAY_OUT}") from None
    return names, [tuple(map(_plain, row)) for row in rows]


def run_query(
    db: str,
    sql: str,
    max_seconds: float = MAX_SECONDS,
    max_rows: int = MAX_ROWS,
    trusted: bool = False,
) -> Table:
    """The column names and rows of one statement. It is `trusted` if its author owns `db`."""
    store = locate(db).require_readable()
    try:
        if store.path:
            names, rows = _on_sqlite(store, sql, max_seconds, max_rows + 1)
        else:
            names, rows = _on_postgres(store, sql, max_seconds, max_rows + 1, trusted)
    except TimeoutError:
        raise InputError(f"query: stopped after {max_seconds:g} s; narrow it") from None
    if len(rows) > max_rows:
        raise InputError(f"query: over the limit of {max_rows:,} rows; add a WHERE or a LIMIT")
    return names, rows

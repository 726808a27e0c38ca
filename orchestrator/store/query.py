"""Runs a user's SQL in such a way that it cannot change anything."""

import json
import re
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from sys import getsizeof
from time import monotonic
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from orchestrator.store.connection import Store, cause, locate
from workers.errors import InputError

MAX_ROWS = 1_000_000
MAX_SECONDS = 60.0
MAX_BYTES = 2**31
MAX_VALUE_BYTES = 16 * 2**20
_WAY_OUT = "write one SELECT, on the views `results` and `comparisons` for example"
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
# These roles can read the server's files, even in a read-only transaction.
_PRIVILEGED = """
SELECT EXISTS (
    SELECT FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER')
    AND (rolsuper OR rolname IN ('pg_read_server_files', 'pg_write_server_files'))
)
"""
# SQLite's strings, comments and quoted names. Only the content of a "name" is captured.
_QUOTED = re.compile(
    r"""'[^']*'|--[^\n]*|/\*.*?(?:\*/|\Z)|\[[^]]*]|`[^`]*`|"((?:[^"]|"")*)\"""", re.DOTALL
)
# This only chooses the message for a statement that the database has refused.
_WRITE = re.compile(
    r"(^|[;()])\s*(UPDATE|DELETE|CREATE|DROP|ALTER|TRUNCATE|GRANT|REVOKE|REINDEX|VACUUM|ATTACH"
    r"|COPY|REFRESH|COMMENT)\b|\bINTO\b",
    re.IGNORECASE,
)
# The client holds a whole row at once, so the server sends NULLs in place of one that is too long.
_BOUNDED = """SELECT bounded.* FROM ({sql}
) AS whole LEFT JOIN LATERAL (
    SELECT whole.*, true WHERE octet_length(ROW(whole.*)::text) <= {most} OFFSET 0
) AS bounded ON true"""

Table = tuple[list[str], list[tuple[object, ...]]]


@dataclass(frozen=True)
class _Limits:
    deadline: float
    rows: int
    memory: int

    def collect(self, found: Iterable[Sequence[object]]) -> list[tuple[object, ...]]:
        """Read a row at a time, and stop at the first one that passes a limit."""
        rows, size = list[tuple[object, ...]](), 0
        for row in map(tuple, found):
            rows.append(row)
            size += getsizeof(row) + sum(getsizeof(value) for value in row if value is not None)
            if monotonic() > self.deadline:
                raise TimeoutError
            if len(rows) > self.rows:
                raise InputError(
                    f"query: over the limit of {self.rows:,} rows; add a WHERE or a LIMIT"
                )
            if size > self.memory:
                raise _too_large("the result", self.memory)
        return rows


def _too_large(what: str, most: int) -> InputError:
    return InputError(f"query: {what} is over {most // 2**20:,} MiB; select fewer rows or columns")


def _code(sql: str) -> str:
    """Return a text of the same length, with blanks for comments and x for anything quoted."""
    return _QUOTED.sub(lambda token: (" " if token[0][0] in "-/" else "x") * len(token[0]), sql)


def _refusal(sql: str, reason: str, is_write: bool) -> InputError:
    if is_write or _WRITE.search(_code(sql)):
        return InputError(f"query: this console only reads, so nothing was changed; {_WAY_OUT}")
    if reason.startswith("no such column"):
        return InputError(f"query: {reason}; check its spelling, and put text in 'single quotes'")
    return InputError(f"query: {reason}; {_WAY_OUT}")


def _authorise(action: int, subject: str | None, *_: str | None) -> int:
    describes = action == sqlite3.SQLITE_PRAGMA and (subject or "").lower() == "table_info"
    return sqlite3.SQLITE_OK if action in _READING or describes else sqlite3.SQLITE_DENY


def _in_backticks(token: re.Match[str]) -> str:
    if token[1] is None:
        return " " if token[0].startswith(("--", "/*")) else token[0]
    return " `" + token[1].replace('""', '"').replace("`", "``") + "` "


def _require_known_names(connection: Connection, sql: str) -> None:
    """Refuse an unknown name in double quotes, which SQLite would silently take for a string.

    Python 3.11 cannot switch that off. A name in backticks is never taken for a string, so a copy
    of the statement that uses them is compiled, without being run.
    """
    strict = _QUOTED.sub(_in_backticks, sql).lstrip("; \t\r\n")
    if "`" in strict:
        explain = "" if strict.upper().startswith("EXPLAIN") else "EXPLAIN "
        connection.exec_driver_sql(explain + strict).close()


def _on_sqlite(store: Store, sql: str, limits: _Limits) -> Table:
    """Run the statement under an authorizer, since ATTACH and VACUUM INTO defeat read-only mode."""
    with store.engine("ro").connect() as connection:
        # A table function registers itself on first use, which the authorizer takes for a write.
        connection.exec_driver_sql("SELECT * FROM json_each('[]'), json_tree('[]')").all()
        raw: Any = connection.connection.driver_connection
        raw.set_authorizer(_authorise)
        raw.set_progress_handler(lambda: monotonic() > limits.deadline, 10_000)
        raw.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        try:
            _require_known_names(connection, sql)
            result = connection.exec_driver_sql(sql)
            if not result.returns_rows:
                raise InputError("query: there is no statement; write one SELECT")
            return list(result.keys()), limits.collect(result)
        except DBAPIError as error:
            if monotonic() > limits.deadline:
                raise TimeoutError from None
            is_write = getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_AUTH
            raise _refusal(sql, cause(error), is_write) from None


def _plain(value: object) -> object:
    """Return a PostgreSQL value in the type that SQLite would give."""
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    return value if isinstance(value, int | float | str | bytes | None) else str(value)


def _whole_row(row: Sequence[object]) -> Sequence[object]:
    if not row[-1]:
        raise _too_large("a row", MAX_VALUE_BYTES)
    return list(map(_plain, row[:-1]))


def _on_postgres(store: Store, sql: str, limits: _Limits, trusted: bool) -> Table:
    """Stream the rows in a read-only transaction. Declaring a cursor first admits only a SELECT."""
    import psycopg

    def timeout() -> str:
        milliseconds = max(1, round(1000 * (limits.deadline - monotonic())))
        return f"SET LOCAL statement_timeout = {milliseconds}"

    code = _code(sql)
    end = len(code.rstrip("; \t\r\n"))
    bounded = _BOUNDED.format(sql=sql[:end] if ";" in code[end:] else sql, most=MAX_VALUE_BYTES)
    try:
        with store.engine("ro").connect() as connection:
            if not trusted and connection.exec_driver_sql(_PRIVILEGED).scalar():
                raise InputError(
                    "query: this database role can read the server's files; "
                    "serve the dashboard with a role that may only SELECT"
                )
            raw: Any = connection.connection.driver_connection
            connection.exec_driver_sql(timeout())
            with raw.cursor("query") as cursor:
                names = [column.name for column in cursor.execute(sql).description or ()]
            connection.exec_driver_sql(timeout())
            with closing(raw.cursor().stream(bounded)) as rows:
                return names, limits.collect(map(_whole_row, rows))
    except DBAPIError as error:
        raise InputError(f"{store}: {cause(error)}; check the server") from None
    except psycopg.errors.QueryCanceled:
        raise TimeoutError from None
    except psycopg.Error as error:
        is_write = isinstance(error, psycopg.errors.ReadOnlySqlTransaction)
        raise _refusal(sql, error.diag.message_primary or str(error), is_write) from None


def run_query(
    db: str,
    sql: str,
    max_seconds: float = MAX_SECONDS,
    max_rows: int = MAX_ROWS,
    trusted: bool = False,
    max_bytes: int = MAX_BYTES,
) -> Table:
    """Return the column names and the rows of one statement, which take at most `max_bytes`.

    A statement is `trusted` if its author supplied `db`, unlike a visitor of the dashboard.
    """
    store = locate(db).require_readable()
    limits = _Limits(monotonic() + max_seconds, max_rows, max_bytes)
    try:
        if store.path:
            return _on_sqlite(store, sql, limits)
        return _on_postgres(store, sql, limits, trusted)
    except TimeoutError:
        raise InputError(f"query: stopped after {max_seconds:g} s; narrow it") from None

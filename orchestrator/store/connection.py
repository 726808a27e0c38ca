"""Finds a store, checks that it is ours, and turns the database's faults into clear errors."""

import json
import os
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import sleep
from typing import Any, Literal, TypeVar

from sqlalchemy import URL, Engine, NullPool, create_engine, event, inspect, make_url, text
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

from workers.data.paths import expand_home
from workers.errors import InputError, require_extra

VERSION_TABLE = "qkvbench_version"
REVISIONS = ("0001", "0002", "0003", "0004", "0005")  # oldest first
BUSY_SECONDS = 30
RETRY_SECONDS = 1.0
# Without these, a server that vanishes would block its clients for a quarter of an hour.
POSTGRES_DEFAULTS = {
    "connect_timeout": "10",
    "tcp_user_timeout": "30000",
    "keepalives_idle": "15",
    "application_name": "qkvbench",
}

Mode = Literal["ro", "rwc"]
Result = TypeVar("Result")


class EmptyStoreError(InputError):
    """Nothing was ever run into this store."""


class StoreError(InputError):
    """A problem with the store. The message is the problem, a semicolon, and the way out."""

    @property
    def problem(self) -> str:
        return str(self).rpartition("; ")[0]


class UnusableStoreError(StoreError):
    """The database is damaged, or is not a qkvbench store."""


class StoreDownError(StoreError):
    """The store cannot be reached now. What failed is safe to repeat, even if it took effect."""


@dataclass(frozen=True)
class Store:
    """A SQLite file, or a database on a PostgreSQL server. Its text form shows no password."""

    path: Path | None = None
    server: URL | None = field(default=None, repr=False)

    def __str__(self) -> str:
        if self.server is None:
            return str(self.path)
        server = self.server
        return str(
            URL.create(
                "postgresql", server.username, None, server.host, server.port, server.database
            )
        )

    @property
    def url(self) -> str:
        """An address of this store that works from any folder. It includes the password."""
        if self.server is not None:
            return self.server.render_as_string(hide_password=False)
        assert self.path
        return str(self.path.resolve())

    def engine(self, mode: Mode) -> Engine:
        """Return an engine that raises `UnusableStoreError` on damage and `StoreDownError` on an
        outage, whichever statement meets them."""
        if self.server is not None:
            require_extra("psycopg", "postgres")
            engine = create_engine(
                self.server.set(query=POSTGRES_DEFAULTS | dict(self.server.query)),
                poolclass=NullPool,
                execution_options={"postgresql_readonly": mode == "ro"},
            )
        else:
            engine = create_engine(
                "sqlite://",
                creator=lambda: self.sqlite(mode),
                poolclass=NullPool,
                json_deserializer=self._read_json,
            )
            if mode == "rwc":  # the sqlite3 module would leave a migration outside the transaction
                event.listen(engine, "begin", lambda each: each.exec_driver_sql("BEGIN IMMEDIATE"))
        event.listen(engine, "handle_error", self._explain, retval=True)
        return engine

    def sqlite(self, mode: Mode) -> sqlite3.Connection:
        uri = f"{Path(self.url).as_uri()}?mode={mode}"
        connection = sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, uri=True)
        if mode == "rwc":  # without WAL, one open reader would block every commit
            for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON"):
                connection.execute(f"PRAGMA {pragma}")
        return connection

    def _explain(self, context: ExceptionContext) -> StoreError | None:
        """Return the error to raise instead of the database's own, or None to keep that."""
        error = context.sqlalchemy_exception
        if not isinstance(error, DBAPIError):
            return None
        if self.server is not None:
            if context.is_disconnect or isinstance(error, OperationalError | InterfaceError):
                return StoreDownError(f"{self}: {cause(error)}; check the server and the URL")
            return None
        match getattr(error.orig, "sqlite_errorcode", 0) & 0xFF:
            case sqlite3.SQLITE_BUSY:
                return StoreDownError(f"{self}: {cause(error)}; close the program that locks it")
            case sqlite3.SQLITE_NOTADB:
                return self._foreign("it does not begin like a SQLite file")
            case sqlite3.SQLITE_CORRUPT:
                return self._damaged(cause(error))
        return None

    def _read_json(self, stored: str) -> Any:
        """Parse a JSON column. SQLite does not notice damage in the last page of a long value."""
        try:
            return json.loads(stored)
        except ValueError:
            raise self._damaged("a stored value is unreadable") from None

    def _foreign(self, reason: str) -> UnusableStoreError:
        return UnusableStoreError(
            f"{self}: not a qkvbench store ({reason}); name another with --db"
        )

    def _damaged(self, reason: str) -> UnusableStoreError:
        return UnusableStoreError(
            f"{self}: the store is damaged ({reason}); restore it from a backup, or import an "
            "export into a new store"
        )

    def revision(self) -> str | None:
        """Return the store's format, or None if the database is missing or empty.

        A database that is not ours, or is newer than this version, is refused untouched.
        """
        try:
            if self.path and not self.path.exists():
                return None
            if self.path and not self.path.is_file():
                raise self._foreign("it is not a regular file")
            with self.engine("ro").connect() as connection:
                names = inspect(connection).get_table_names() + inspect(connection).get_view_names()
                if self.path:
                    page_bytes = connection.scalar(text("PRAGMA page_size"))
                    self._require_whole_pages(page_bytes, has_tables=bool(names))
                if not names:
                    return None
                if VERSION_TABLE not in names:
                    raise self._foreign(f"it holds {names[0]}")
                revision = str(connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}")))
        except (DBAPIError, OSError) as error:
            reason = cause(error) if isinstance(error, DBAPIError) else error.strerror
            raise UnusableStoreError(
                f"{self}: cannot be read ({reason}); check its permissions"
            ) from None
        if revision not in REVISIONS:
            raise InputError(
                f"{self}: written by a newer qkvbench (format {revision}); upgrade this one"
            )
        return revision

    def _require_whole_pages(self, page_bytes: int, has_tables: bool) -> None:
        """SQLite takes a one-byte file for an empty database, and pads a short page with zeros.

        Only the size is looked at, because closing the file would drop this process's locks on it.
        """
        if Path(self.url).stat().st_size % page_bytes and not self.has_unmerged_writes():
            if has_tables:
                raise self._damaged("its last page is cut short")
            raise self._foreign("it is not a SQLite file")

    def has_unmerged_writes(self) -> bool:
        """Return whether SQLite's write-ahead log, a second file, holds part of the store."""
        try:
            return Path(f"{self.url}-wal").stat().st_size > 0
        except FileNotFoundError:
            return False

    def require_intact(self) -> None:
        """Check every page of a SQLite store, so that nothing is added to a damaged one."""
        if self.path:
            with self.engine("ro").connect() as connection:
                if (finding := connection.scalar(text("PRAGMA quick_check(1)"))) != "ok":
                    raise self._damaged(finding.rpartition("\n")[2])

    def require_readable(self) -> "Store":
        revision = self.revision()
        if revision is None:
            raise EmptyStoreError(
                f"{self}: no results yet; `qkvbench run` makes some, or pass --db"
            )
        if revision != REVISIONS[-1]:
            copy = ", or, if it is read-only, `qkvbench import` it into a new store"
            raise InputError(
                f"{self}: its format ({revision}) is older than this qkvbench's; "
                f"run `qkvbench migrate` with the same --db{copy if self.path else ''}"
            )
        return self

    def wait_out_outages(self, action: Callable[[], Result], note: Callable[[str], None]) -> Result:
        """Call `action` until no outage of the store interrupts it, and return its result.

        If it fails twice in a row while the server is up, as with a wrong password, that is raised.
        """
        was_up = False
        while True:
            try:
                return action()
            except StoreDownError as error:
                is_up = self._server_is_up()
                if was_up and is_up:
                    raise
                was_up = is_up
                note(f"{error.problem}; waiting for it")
            sleep(RETRY_SECONDS)
            while self.server is not None and not self._server_is_up():
                sleep(RETRY_SECONDS)

    def _server_is_up(self) -> bool:
        """Return whether the server accepts connections, though it may refuse this user's."""
        if self.server is None:
            return False
        pq = require_extra("psycopg", "postgres").pq
        url = self.server.set("postgresql", query=POSTGRES_DEFAULTS | dict(self.server.query))
        return bool(pq.PGconn.ping(url.render_as_string().encode()) == pq.Ping.OK)


def cause(error: DBAPIError) -> str:
    """Return the database's own message, without the statement or its values."""
    return str(error.orig).strip().partition("\n")[0]


def locate(db: str) -> Store:
    """Return the store that `db` names, by a file's path or a SQLAlchemy URL."""
    way_out = "give a file's path, or postgresql://USER:PASSWORD@HOST/NAME"
    if "://" in db:
        try:
            url = make_url(db.strip())
        except (ArgumentError, ValueError):
            raise InputError(f"--db: not a database URL; {way_out}") from None
        if "@" in f"{url.host}{url.database}" and url.get_backend_name() != "sqlite":
            raise InputError("--db: the URL has two @; write the one in the password as %40")
        if url.get_backend_name() in ("postgresql", "postgres"):
            return Store(server=url.set(drivername="postgresql+psycopg"))
        if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
            raise InputError(f"--db: this {url.get_backend_name()} URL names no store; {way_out}")
        db = str(url.database)
    elif "password=" in db or db.startswith(("postgres:", "postgresql:")):
        raise InputError(f"--db: not a database URL; {way_out}")
    path = expand_home(db)
    if os.path.isdir(path):  # noqa: PTH112  # `Path.is_dir` raises in a folder that we may not read
        raise InputError(f"--db {path}: this is a folder; name a file, such as {path}/results.db")
    return Store(path)


def open_for_reading(db: str) -> Engine:
    return locate(db).require_readable().engine("ro")

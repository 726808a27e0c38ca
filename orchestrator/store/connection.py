"""Opening a store, and making sure first that it is one of ours."""

import sqlite3
from pathlib import Path

from sqlalchemy import Engine, NullPool, create_engine, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DatabaseError

from workers.errors import InputError

VERSION_TABLE = "qkvbench_version"
REVISIONS = ("0001", "0002")  # oldest first
BUSY_SECONDS = 30


class EmptyStoreError(InputError):
    """Nothing was ever run into this store."""


def store_path(db: str) -> Path:
    """`db` is a file's path or a SQLAlchemy URL."""
    if "://" in db:
        try:
            url = make_url(db)
        except (ArgumentError, ValueError):
            raise InputError("--db: not a database URL; give a path or sqlite:///PATH") from None
        if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
            raise InputError(f"--db {url}: only SQLite files are supported; give a path")
        db = str(url.database)
    path = Path(db).expanduser()
    if path.is_dir():
        raise InputError(f"--db {path}: this is a folder; name a file, such as {path}/results.db")
    return path


def connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.resolve().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, uri=True)


def _read_only(path: Path) -> Engine:
    return create_engine("sqlite://", creator=lambda: connect(path, "ro"), poolclass=NullPool)


def stored_revision(path: Path) -> str | None:
    """None for a missing or empty database. One that is foreign or newer is refused untouched."""
    if not path.exists():
        return None
    way_out = "name another file with --db"
    try:
        with _read_only(path).connect() as connection:
            names = inspect(connection).get_table_names() + inspect(connection).get_view_names()
            if not names:
                return None
            if VERSION_TABLE not in names:
                raise InputError(f"{path}: not a qkvbench store (it holds {names[0]}); {way_out}")
            revision = str(connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}")))
    except DatabaseError as error:
        raise InputError(f"{path}: not a qkvbench store ({error.orig}); {way_out}") from None
    if revision not in REVISIONS:
        raise InputError(
            f"{path}: written by a newer qkvbench (format {revision}); upgrade this one"
        )
    return revision


def readable_path(db: str) -> Path:
    path = store_path(db)
    if stored_revision(path) is None:
        raise EmptyStoreError(f"{path}: no results yet; `qkvbench run` makes some, or pass --db")
    return path


def open_for_reading(db: str) -> Engine:
    return _read_only(readable_path(db))

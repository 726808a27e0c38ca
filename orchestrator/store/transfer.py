"""Export and import. An export is itself a SQLite store, packed with xz if its name says so."""

import lzma
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import Connection

from orchestrator.store.connection import Store, locate
from orchestrator.store.merging import Added, Selection, merge
from orchestrator.store.schema import alone, migrate
from workers.errors import InputError

PACKED = ".xz"


@contextmanager
def _snapshot(store: Store) -> Iterator[Connection]:
    """The store as it is now, whatever a driver writes meanwhile."""
    with store.require_readable().engine("ro").connect() as connection:
        if store.path:
            connection.exec_driver_sql("BEGIN")
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
        yield connection


def _add(source: Store, target: Store, selection: Selection) -> Added:
    with _snapshot(source) as theirs:
        selection.check(theirs)
        migrate(target)
        with alone(target) as ours:
            return merge(theirs, ours, selection)


def export_store(db: str, file: Path, selection: Selection, force: bool = False) -> Added:
    source = locate(db)
    if source.path and file.resolve() == source.path.resolve():
        raise InputError(f"{file} is the store itself; name another file")
    if file.is_dir() or (file.exists() and not force):
        raise InputError(f"{file} exists; name another file, or pass --force to replace a file")
    try:
        with tempfile.TemporaryDirectory(prefix=".export", dir=file.parent) as scratch:
            made = Path(scratch, "export.db")
            added = _add(source, Store(made), selection)
            with closing(sqlite3.connect(made)) as connection:  # one file, readable anywhere
                connection.executescript("PRAGMA journal_mode = DELETE; VACUUM")
            if file.suffix.lower() == PACKED:
                with made.open("rb") as plain, lzma.open(made := Path(scratch, "xz"), "wb") as out:
                    shutil.copyfileobj(plain, out)
            made.replace(file)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}; name another file") from None
    return added


def import_store(file: Path, db: str) -> Added:
    """All of it or nothing. An export of an older format is migrated in a copy."""
    way_out = "name a file that `qkvbench export` wrote"
    if not file.is_file():
        raise InputError(f"{file}: no such file; {way_out}")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Store(path := Path(scratch, "import.db"))
        try:
            if file.suffix.lower() == PACKED:
                with lzma.open(file) as packed, path.open("wb") as plain:
                    shutil.copyfileobj(packed, plain)
            else:
                with closing(Store(file).sqlite("ro")) as it, closing(sqlite3.connect(path)) as to:
                    it.backup(to)
            with closing(sqlite3.connect(path)) as connection:
                sound = connection.execute("PRAGMA quick_check").fetchone() == ("ok",)
        except (OSError, EOFError, lzma.LZMAError, sqlite3.Error) as error:
            raise InputError(f"{file}: not a whole export ({error}); {way_out}") from None
        try:
            if not sound or copy.revision() is None:
                raise InputError(f"{file}: it is empty or damaged; {way_out}")
            migrate(copy)
        except InputError as error:
            message = str(error).replace(str(path), str(file))
            raise InputError(message.replace("name another with --db", way_out)) from None
        return _add(copy, locate(db), Selection())

"""Export and import. An export is itself a SQLite store, compressed if its name ends in .xz."""

import lzma
import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Connection

from orchestrator.store.connection import Store, UnusableStoreError, locate
from orchestrator.store.merging import Added, Selection, merge
from orchestrator.store.needs import list_imported_weights
from orchestrator.store.redaction import redact
from orchestrator.store.schema import exclusive_transaction, migrate
from workers.errors import InputError

PACKED = ".xz"
SCRATCH = ".qkvbench-copy-"


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """Lock a scratch folder, and delete it afterwards. Raise `OSError` if it is in use."""
    lock = folder.with_suffix(".lock")
    with FileLock(lock, timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)


@contextmanager
def _scratch(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new temporary folder, and first clear those that killed commands left beside it."""
    parent = parent or Path(tempfile.gettempdir())
    for left in parent.glob(f"{SCRATCH}*"):
        with suppress(OSError), _held(left.with_suffix("")):
            pass
    with _held(folder := parent / f"{SCRATCH}{secrets.token_hex(8)}"):
        folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def _snapshot(store: Store) -> Iterator[Connection]:
    """Open a view of the store as it is now, which a driver's later writes do not change."""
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
        with exclusive_transaction(target) as ours:
            return merge(theirs, ours, selection)


def _require_replaceable(file: Path, source: Store, force: bool) -> None:
    if source.path and str(file.resolve()) in (source.url + end for end in ("", "-wal", "-shm")):
        raise InputError(f"{file} is the store itself; name another file")
    if file.exists() and not (force and file.is_file()):
        raise InputError(f"{file} exists; name another file, or pass --force to replace a file")
    if Store(file).has_unmerged_writes():  # SQLite would apply them to the export, and damage it
        raise InputError(f"{file} is a database in use, with a log {file}-wal; name another file")


def export_store(db: str, file: Path, selection: Selection, force: bool = False) -> Added:
    source = locate(db)
    try:
        _require_replaceable(file, source, force)
        source.require_readable().require_intact()
        file.parent.stat()  # taking a lock would make a mistyped folder
        # Only the finished file goes beside its target, which may be a folder that is published.
        with _scratch() as scratch, _scratch(file.parent) as beside:
            made = Store(scratch / "export.db")
            added = _add(source, made, selection)
            if selection.slim:
                with _snapshot(source) as theirs, exclusive_transaction(made) as ours:
                    redact(ours, theirs)
            with closing(sqlite3.connect(made.url)) as connection:  # one file, with no free pages
                connection.executescript("PRAGMA journal_mode = DELETE; VACUUM")
            create = lzma.open if file.suffix.lower() == PACKED else open
            with Path(made.url).open("rb") as plain, create(beside / "export", "wb") as out:
                shutil.copyfileobj(plain, out)
            (beside / "export").replace(file)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}; name another file") from None
    return added


def _copy_export(file: Path, copy: Path) -> None:
    if file.suffix.lower() == PACKED:
        with lzma.open(file) as packed, copy.open("wb") as plain:
            shutil.copyfileobj(packed, plain)
    elif (export := Store(file)).revision():  # a backup includes what a live store has in its log
        with closing(export.sqlite("ro")) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)


def import_store(file: Path, db: str) -> Added:
    """Add an export to the store, wholly or not at all. An older format is migrated in a copy."""
    way_out = "name a file that `qkvbench export` wrote"
    if not file.is_file():
        raise InputError(f"{file}: no such file; {way_out}")
    with _scratch() as scratch:
        copy = Store(path := scratch / "import.db")
        try:
            _copy_export(file, path)
            if migrate(copy) is None:
                raise InputError(f"{file}: it is empty; {way_out}")
        except (OSError, EOFError, lzma.LZMAError, sqlite3.Error) as error:
            raise InputError(f"{file}: not a whole export ({error}); {way_out}") from None
        except InputError as error:
            message = str(error)
            if isinstance(error, UnusableStoreError):
                message = f"{error.problem}; {way_out}"
            raise InputError(message.replace(str(path), str(file))) from None
        added = _add(copy, target := locate(db), Selection())
    list_imported_weights(target)
    return added

"""Creates a store, or brings it to this version's format, before anything is written."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from alembic import command
from alembic.config import Config
from filelock import FileLock
from sqlalchemy import Connection, func, inspect, select
from sqlalchemy.exc import DBAPIError

from orchestrator.store.comparisons import refresh
from orchestrator.store.connection import REVISIONS, VERSION_TABLE, Store, cause
from orchestrator.store.tables import compared, metadata, origin
from orchestrator.store.views import define_views
from workers.errors import InputError

ADVISORY_LOCK = int.from_bytes(b"qkvbench")


def migration_config(connection: Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    folder = str(Path(__file__).parent / "migrations")
    config.set_main_option("script_location", folder.replace("%", "%%"))
    return config


def exclude_others(connection: Connection, idle_seconds: float | None = None) -> None:
    """Make this transaction exclusive. On SQLite, every one that writes is so anyway.

    With `idle_seconds`, the server ends it if its client is suspended or cut off for so long.
    """
    if connection.dialect.name == "postgresql":
        if idle_seconds:
            setting = f"idle_in_transaction_session_timeout = '{idle_seconds:g}s'"
            connection.exec_driver_sql(f"SET LOCAL {setting}")
        connection.execute(select(func.pg_advisory_xact_lock(ADVISORY_LOCK)))


@contextmanager
def exclusive_transaction(store: Store, idle_seconds: float | None = None) -> Iterator[Connection]:
    """Open a transaction during which no other process migrates, plans, imports or ends a job."""
    try:
        with store.engine("rwc").begin() as connection:
            exclude_others(connection, idle_seconds)
            yield connection
    except DBAPIError as error:
        raise InputError(
            f"{store}: cannot write here ({cause(error)}); fix that, or pass another --db"
        ) from None


def _upgrade(connection: Connection) -> None:
    """Make or migrate the tables. Another process may have done so while this one waited."""
    if inspect(connection).has_table(VERSION_TABLE):
        command.upgrade(migration_config(connection), "head")
    else:
        metadata.create_all(connection)
        command.stamp(migration_config(connection), "head")
    if not connection.scalar(select(origin.c.id)):
        connection.execute(origin.insert().values(id=secrets.token_hex(8)))
    compared.create(connection, checkfirst=True)  # like the views, it holds nothing of its own
    define_views(connection)
    refresh(connection)


def migrate(store: Store, again: bool = False) -> str | None:
    """Bring the store to the current format, and return the format that it had.

    A database that is damaged, not ours or newer than this version is refused untouched.
    With `again`, even a current store gets its views and its comparisons anew.
    """
    if before := store.revision():
        store.require_intact()
    if again or before != REVISIONS[-1]:
        with ExitStack() as stack:
            try:
                if store.path:
                    store.path.parent.mkdir(parents=True, exist_ok=True)
                    # SQLite does not wait for another process that is turning on WAL.
                    stack.enter_context(FileLock(f"{store.url}.lock"))
                    # SQLite would not let the group write, whatever the umask.
                    with suppress(FileExistsError):
                        Path(store.url).touch(exist_ok=False)
            except OSError as error:
                raise InputError(
                    f"{store}: cannot write here ({error.strerror}); pass another --db"
                ) from None
            _upgrade(stack.enter_context(exclusive_transaction(store)))
    return before

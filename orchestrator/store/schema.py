"""Making a store, or bringing it to this version's format, before anything is written."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from filelock import FileLock
from sqlalchemy import Connection, func, select
from sqlalchemy.exc import DBAPIError

from orchestrator.store.connection import REVISIONS, Store, cause
from workers.errors import InputError

ADVISORY_LOCK = int.from_bytes(b"qkvbench")


def migration_config(connection: Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    folder = str(Path(__file__).parent / "migrations")
    config.set_main_option("script_location", folder.replace("%", "%%"))
    return config


@contextmanager
def alone(store: Store) -> Iterator[Connection]:
    """A transaction beside which no other migrates, plans or imports. SQLite's all are."""
    try:
        with store.engine("rwc").begin() as connection:
            if store.server is not None:
                connection.execute(select(func.pg_advisory_xact_lock(ADVISORY_LOCK)))
            yield connection
    except DBAPIError as error:
        raise InputError(
            f"{store}: cannot write here ({cause(error)}); mend that, or pass another --db"
        ) from None


def migrate(store: Store) -> str | None:
    """Returns the format that it had. A store that is foreign or newer is refused untouched."""
    before = store.revision()
    if before != REVISIONS[-1]:
        with ExitStack() as stack:
            try:
                if store.path:  # SQLite does not wait for another that is turning on WAL
                    store.path.parent.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(f"{store.url}.lock"))
            except OSError as error:
                raise InputError(
                    f"{store}: cannot write here ({error.strerror}); pass another --db"
                ) from None
            command.upgrade(migration_config(stack.enter_context(alone(store))), "head")
    return before

"""The `migrate` command."""

from qkvbench.cli.options import Db
from qkvbench.defaults import DEFAULT_STORE
from qkvbench.output.formats import say


def migrate(db: Db = DEFAULT_STORE) -> None:
    """Bring a store to this version's format."""
    from orchestrator.store import schema
    from orchestrator.store.connection import REVISIONS, locate

    store = locate(db)
    before, now = schema.migrate(store, again=True), REVISIONS[-1]
    change = {None: "is new and has", now: "already had"}.get(before, f"went from {before} to")
    say(f"{store} {change} format {now}.")

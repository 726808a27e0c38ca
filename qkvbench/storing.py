"""The commands that look after a store."""

from pathlib import Path
from typing import Annotated

import typer

from qkvbench.options import DEFAULT_STORE, Db, say

File = Annotated[Path, typer.Argument(help="A SQLite file; packed if its name ends in .xz.")]


def migrate(db: Db = DEFAULT_STORE) -> None:
    """Bring a store to this version's format."""
    from orchestrator.store import schema
    from orchestrator.store.connection import REVISIONS, locate

    store = locate(db)
    before, now = schema.migrate(store), REVISIONS[-1]
    change = {None: "is new and has", now: "already had"}.get(before, f"went from {before} to")
    say(f"{store} {change} format {now}.")


def export(
    file: File,
    suite: Annotated[str | None, typer.Option(help="One suite's name. Default: all.")] = None,
    slim: Annotated[bool, typer.Option("--slim", help="Only what is worth publishing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file.")] = False,
    db: Db = DEFAULT_STORE,
) -> None:
    """Write a store's results to a file."""
    from orchestrator.store.merging import Selection
    from orchestrator.store.transfer import export_store

    added = export_store(db, file, Selection(suite, slim), force)
    say(f"Wrote {file}. Jobs: {added.jobs}, with a result: {added.results}. Plans: {added.plans}.")


def import_(file: File, db: Db = DEFAULT_STORE) -> None:
    """Add what an export has and the store lacks."""
    from orchestrator.store.transfer import import_store

    added = import_store(file, db)
    say(f"New jobs: {added.jobs}, with a result: {added.results}. New plans: {added.plans}.")

"""The `prune` command."""

from typing import Annotated

import typer

from qkvbench.cli.options import Db, DryRun, Storage, Yes
from qkvbench.defaults import DEFAULT_STORE


def prune(
    db: Db = DEFAULT_STORE,
    storage: Storage = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    history: Annotated[
        bool, typer.Option("--history", help="Also free the files that only earlier plans need.")
    ] = False,
) -> None:
    """Free the files that no stored run refers to. It asks first. Results stay."""
    from qkvbench.output.cleanup import open_cleaner, show_and_free

    show_and_free(open_cleaner(db, storage, None, history), yes, dry_run)

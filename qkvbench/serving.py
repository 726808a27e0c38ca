"""The `dashboard` command."""

from typing import Annotated

import typer

from qkvbench.options import DEFAULT_STORE, Db


def dashboard(
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8501,
    db: Db = DEFAULT_STORE,
) -> None:
    """Serve the dashboard, to this machine only."""
    from dashboard.server import serve

    serve(db, port)

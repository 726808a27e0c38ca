"""The `query` command."""

from typing import Annotated

import typer

from qkvbench.cli.options import Db, Example, Form
from qkvbench.cli.reading import chosen_store
from qkvbench.defaults import DEFAULT_STORE
from qkvbench.output.formats import Format, print_rows


def query(
    sql: Annotated[str, typer.Argument(help="One SELECT statement.")],
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
    example: Example = False,
) -> None:
    """Run read-only SQL, on the views `results` and `comparisons` for example."""
    from orchestrator.store.query import run_query

    print_rows(*run_query(chosen_store(db, example), sql, trusted=True), form)

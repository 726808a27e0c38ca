"""What the commands share: their common options, and the way they talk to the user."""

import sys
from typing import Annotated

import typer

from qkvbench.formats import Format, printable

DEFAULT_STORE = "results/results.db"

Db = Annotated[
    str, typer.Option(envvar="QKVBENCH_DB", help="The store: a file or a SQLAlchemy URL.")
]
Form = Annotated[Format, typer.Option("--format", case_sensitive=False, help="How to print rows.")]


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)

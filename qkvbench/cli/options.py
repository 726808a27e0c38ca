"""The options that several commands share, and their handling of bad input."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from qkvbench.output.formats import Format, say
from workers.errors import InputError

SuitePath = Annotated[Path, typer.Argument(help="A suite's file, or a ready suite's name.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.steps=50."),
]
Storage = Annotated[
    str | None,
    typer.Option(
        envvar="QKVBENCH_STORAGE", help="For checkpoints and weights: a folder, a URL or none."
    ),
]
Address = Annotated[str | None, typer.Option(help="A running Ray cluster: HOST:PORT.")]
InProcess = Annotated[bool, typer.Option("--in-process", help="Run without Ray.")]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Rerun failed jobs.")]
Retime = Annotated[bool, typer.Option("--retime", help="Replace stored timings.")]
RebuildWeights = Annotated[
    bool | None,
    typer.Option(help="Make all weights that the storage lacks. Default: only those it has lost."),
]
WaitForNodes = Annotated[bool, typer.Option("--wait-for-nodes", help="Wait for an autoscaler.")]
Db = Annotated[
    str, typer.Option(envvar="QKVBENCH_DB", help="The store: a file or a SQLAlchemy URL.")
]
Example = Annotated[
    bool, typer.Option("--example", help="Show the results that ship with qkvbench, not a store.")
]
Url = Annotated[
    str, typer.Option(envvar="QKVBENCH_ADDRESS", help="Ray's dashboard: http://HEAD:8265.")
]
Id = Annotated[str, typer.Argument(metavar="ID", help="The id that `submit` printed.")]
File = Annotated[Path, typer.Argument(help="A SQLite file, compressed if it ends in .xz.")]
RunId = Annotated[str, typer.Argument(help="A `run_id` of the view `results`, or its start.")]
Tokenizer = Annotated[
    str | None, typer.Option(help="The tokenizer of weights that were stored without theirs.")
]
OneSuite = Annotated[str | None, typer.Option(help="Show only this suite. Default: all.")]
Baseline = Annotated[
    str | None,
    typer.Option(metavar="VARIANT", help="Compare against this variant. Default: the suite's."),
]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would be freed.")]
Form = Annotated[Format, typer.Option("--format", case_sensitive=False, help="How to print rows.")]


@contextmanager
def as_a_command() -> Iterator[None]:
    """Turn an `InputError` into a one-line message and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has every character
    try:
        yield
    except InputError as error:
        say(f"error: {error}")
        sys.exit(2)

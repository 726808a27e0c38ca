"""The `shrink` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.driver.options import Options
from qkvbench.cli import options as flags
from qkvbench.cli.run import show_run
from qkvbench.defaults import DEFAULT_SHRINK_SUITE, DEFAULT_STORE
from qkvbench.output.formats import Format, printable, say


def shrink(
    model: Annotated[str, typer.Argument(help="A released model: a folder, or a name on the hub.")],
    text: Annotated[
        str, typer.Option(metavar="FILE", help="Text like that which the model will see.")
    ],
    budget: Annotated[str, typer.Option(help="A share of the 16-bit cache, or a size.")] = "50%",
    context: Annotated[
        int | None, typer.Option(min=32, help="The tokens in one sequence. Default: 1024.")
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The suite to write.")
    ] = DEFAULT_SHRINK_SUITE,
    address: flags.Address = None,
    in_process: flags.InProcess = False,
    db: flags.Db = DEFAULT_STORE,
    storage: flags.Storage = None,
) -> None:
    """Find the best way to fit a released model's cache into a budget."""
    from orchestrator.shrink.command import run_shrink

    options, run = Options(db, storage, address, in_process), partial(show_run, form=Format.TABLE)
    outcome, answer = run_shrink(model, text, budget, context, output, options, run, say)
    print("", *map(printable, answer), sep="\n")
    raise typer.Exit(outcome.status)

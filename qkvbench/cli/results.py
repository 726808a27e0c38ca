"""The `results` command."""

from typing import Annotated

import typer

from qkvbench.cli.options import Baseline, Db, Example, Form, OneSuite
from qkvbench.cli.reading import chosen_store
from qkvbench.defaults import DEFAULT_STORE
from qkvbench.output.formats import Format
from workers.errors import InputError


def results(
    suite: OneSuite = None,
    decode: Annotated[bool, typer.Option("--decode", help="Show every timed cell.")] = False,
    example: Example = False,
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
    baseline: Baseline = None,
    scale: Annotated[str | None, typer.Option(help="Show only this scale. Default: all.")] = None,
    task: Annotated[str | None, typer.Option(help="Show only this task. Default: all.")] = None,
    metric: Annotated[
        str | None, typer.Option(help="Such as kl. Default: each task's headline metric.")
    ] = None,
    columns: Annotated[
        str, typer.Option(help="The columns of a LaTeX table, as in cache,change,interval.")
    ] = "",
) -> None:
    """Show the stored comparisons."""
    from orchestrator.store.reader import Reader
    from qkvbench.output.results import Choice, print_results

    for name, given in {"baseline": baseline, "metric": metric}.items():
        if decode and given is not None:
            raise InputError(f"--{name}: the timings of --decode have no {name}; drop one of them")
    if columns and form is not Format.LATEX:
        raise InputError("--columns is for a paper's table; add --format latex")
    reader = Reader(chosen_store(db, example))
    choice = Choice(task, scale, metric, baseline, columns.split(",") if columns else ())
    print_results(reader, choice.suites(reader, suite), form, decode, choice)

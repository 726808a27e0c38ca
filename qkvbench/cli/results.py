"""The `results` command."""

from typing import Annotated

import typer

from qkvbench.cli.options import Baseline, Db, Example, Form, OneSuite
from qkvbench.cli.reading import chosen_store, chosen_suites, require_known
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
) -> None:
    """Show the stored comparisons."""
    from orchestrator.store.reader import Reader
    from qkvbench.output.results import print_results

    if decode and baseline is not None:
        raise InputError("--baseline: the timings of --decode have no baseline; drop one of them")
    reader = Reader(chosen_store(db, example))
    suites = chosen_suites(reader, suite)
    if scale is not None:
        reads = reader.runs, reader.cells
        known = (row.scale for each in suites for read in reads for row in read(each))
        require_known("--scale", [scale], known)
    print_results(reader, suites, form, decode, baseline, scale)

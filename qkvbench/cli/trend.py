"""The `trend` command."""

from typing import Annotated

import typer

from qkvbench.cli.options import Baseline, Db, Example, Form, OneSuite
from qkvbench.cli.reading import chosen_store
from qkvbench.defaults import DEFAULT_STORE
from qkvbench.output.formats import Format, print_records, printable, say
from workers.errors import located


def trend(
    at: Annotated[
        str, typer.Option(metavar="SIZE", help="The baseline's parameters, such as 1.2B.")
    ],
    suite: OneSuite = None,
    baseline: Baseline = None,
    example: Example = False,
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
) -> None:
    """Estimate each variant's gap to the baseline at another size, from three or more scales."""
    from orchestrator.analysis.scaling import read_size
    from orchestrator.store.reader import Reader
    from qkvbench.output.results import Choice
    from qkvbench.output.trends import read_scalings, trend_lines, trend_records

    with located("--at"):
        size = read_size(at)
    reader = Reader(chosen_store(db, example))
    scalings = read_scalings(reader, Choice().suites(reader, suite), baseline)
    if form is Format.TABLE:
        print(*(printable(line) for each in scalings for line in trend_lines(each, size)), sep="\n")
    else:
        print_records(trend_records(scalings, size), form)
        for method in dict.fromkeys(each.method for each in scalings):
            say(method)

"""The `plan` command."""

import sys
from typing import Annotated

import typer

from qkvbench.cli.options import Db, Form, Overrides, SuitePath
from qkvbench.defaults import DEFAULT_STORE, DEFAULT_SUITE
from qkvbench.output.formats import Format, say


def plan(
    suite: SuitePath = DEFAULT_SUITE,
    overrides: Overrides = None,
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
    device: Annotated[
        str | None,
        typer.Option(help="Plan for this GPU, such as H100, or for cpu. Default: this machine."),
    ] = None,
    devices: Annotated[
        int | None, typer.Option(help="Give the elapsed time on this many of them.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="Give the cost, at this price for one device's hour.")
    ] = None,
) -> None:
    """Show each variant's costs, the time, money and memory it needs, and the jobs left.

    It trains and stores nothing.
    """
    from orchestrator.suite.loading import load_suite

    file = load_suite(suite, overrides or ())

    from qkvbench.output.plan import quote
    from qkvbench.output.plan_table import print_plan

    planned = quote(file, db, device, devices, rate)
    print_plan(planned.rows, form)
    sys.stdout.flush()
    for remark in planned.remarks:
        say(remark)

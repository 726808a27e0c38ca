"""The `plan` command."""

from typing import Annotated

import typer

from qkvbench.cli.options import Db, Form, Overrides, SuitePath
from qkvbench.defaults import DEFAULT_STORE, DEFAULT_SUITE
from qkvbench.output.formats import Format, print_records, say


def plan(
    suite: SuitePath = DEFAULT_SUITE,
    overrides: Overrides = None,
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
    device: Annotated[
        str | None,
        typer.Option(help="Plan for this GPU, such as H100, or for cpu. Default: this machine."),
    ] = None,
) -> None:
    """Show each variant's costs, the hours and memory it needs, and the jobs left.

    It trains and stores nothing.
    """
    from orchestrator.suite.loading import load_suite

    file = load_suite(suite, overrides or ())

    from orchestrator.driver.launch import planning_probe
    from orchestrator.plan.jobs import make_plan
    from orchestrator.resolution.resolver import resolve_entries
    from qkvbench.output.plan import plan_records

    probe = planning_probe(device)
    planned = make_plan(file.suite, resolve_entries(file, offline=True), probe)
    records, remarks = plan_records(planned, db)
    print_records(records, form)
    for remark in remarks:
        say(remark)

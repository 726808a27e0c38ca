"""The command line. Each command imports what it needs, so that reading never loads torch or Ray.

Exit status: 0 done, 1 a job or check failed, 2 bad input, 130 interrupted.
"""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from qkvbench import storing, submitting
from qkvbench.formats import Format, print_records, print_rows
from qkvbench.options import (
    DEFAULT_STORE,
    DEFAULT_SUITE,
    Db,
    Form,
    Overrides,
    SuitePath,
    as_a_command,
    say,
)
from qkvbench.reporting import report
from qkvbench.running import run
from qkvbench.serving import Example, dashboard
from qkvbench.sizing import size
from workers.errors import InputError, suggest

app = typer.Typer(
    help="Compare attention designs on quality, cache size and decode speed.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def init(
    path: Annotated[Path, typer.Argument(help="The file to write.")] = DEFAULT_SUITE,
    like: Annotated[str, typer.Option(help="The ready suite to copy.")] = "starter",
) -> None:
    """Write a commented suite to start from."""
    from orchestrator.suite import ready_suites

    if like not in (ready := ready_suites()):
        raise InputError(f'--like: there is no ready suite "{like}"; {suggest(like, ready)}')
    try:
        with path.open("xb") as file:
            file.write(ready[like].read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name another file") from None
    say(f"Wrote {path}. Next: qkvbench run {shlex.quote(str(path))}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a suite, for an editor."""
    from orchestrator.suite_schema import suite_schema

    print(json.dumps(suite_schema(), indent=1))


@app.command()
def plan(
    suite: SuitePath = DEFAULT_SUITE,
    overrides: Overrides = None,
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
) -> None:
    """Show each variant's costs and the jobs left. It trains and stores nothing."""
    from orchestrator.suite import load_suite

    file = load_suite(suite, overrides or ())

    from orchestrator.entries import resolve_entries
    from orchestrator.launch import local_plan
    from qkvbench.planning import plan_records

    records, remarks = plan_records(local_plan(file, resolve_entries(file, offline=True)), db)
    print_records(records, form)
    for remark in remarks:
        say(remark)


app.command()(run)


@app.command()
def results(
    suite: Annotated[str | None, typer.Option(help="One suite's name. Default: all.")] = None,
    decode: Annotated[bool, typer.Option("--decode", help="Show every timed cell.")] = False,
    example: Example = False,
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
) -> None:
    """Show the stored comparisons."""
    from orchestrator.example import describe, example_store
    from orchestrator.store.reader import Reader
    from qkvbench.tables import print_results

    reader = Reader(example_store() if example else db)
    suites = reader.suites()
    if suite is not None and suite not in suites:
        raise InputError(f'--suite: the store has no "{suite}"; {suggest(suite, suites)}')
    if example:
        say(describe())
    print_results(reader, [suite] if suite else suites, form, decode)


@app.command()
def query(
    sql: Annotated[str, typer.Argument(help="One SELECT statement.")],
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
) -> None:
    """Run read-only SQL, on the views `results` and `decode_results` for example."""
    from orchestrator.store.query import run_query

    print_rows(*run_query(db, sql, trusted=True), form)


@app.command()
def check(
    variant: Annotated[str, typer.Argument(help="A name, a YAML mapping, or a plug-in's file.")],
    plugin: Annotated[list[Path] | None, typer.Option(help="A plug-in that it needs.")] = None,
    suite: Annotated[Path | None, typer.Option(help="Take it from this suite.")] = None,
    form: Form = Format.TABLE,
) -> None:
    """Test a variant's causality, cache, decoding and gradients."""
    from qkvbench.checking import variants_to_check
    from workers.hardware import local_hardware
    from workers.soundness import check_model

    findings = [
        {"variant": each.name} | asdict(finding)
        for each in variants_to_check(variant, plugin or [], suite)
        for finding in check_model(each.model, local_hardware("auto").device)
    ]
    print_records(findings, form)
    if not all(finding["passed"] for finding in findings):
        raise typer.Exit(1)


app.command()(dashboard)
app.command()(report)
app.command()(size)
app.command()(submitting.submit)
app.command()(submitting.status)
app.command()(submitting.logs)
app.command()(submitting.cancel)
app.command()(storing.export)
app.command("import")(storing.import_)
app.command()(storing.migrate)


def main() -> None:
    with as_a_command():
        app(prog_name="qkvbench")

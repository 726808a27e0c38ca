"""The command line. Each command imports what it needs, so that reading never loads torch or Ray.

Exit status: 0 done, 1 a job or check failed, 2 bad input, 130 interrupted.
"""

import io
import shlex
import signal
import sys
from contextlib import closing
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from qkvbench.formats import Format, print_records, print_rows
from qkvbench.options import DEFAULT_STORE, Db, Form, say
from qkvbench.reporting import report
from qkvbench.serving import dashboard
from qkvbench.sizing import size
from workers.errors import InputError, suggest

DEFAULT_SUITE = Path("benchmarks.yaml")

app = typer.Typer(
    help="Compare attention designs on quality, cache size and decode speed.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

SuitePath = Annotated[Path, typer.Argument(help="The suite file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.steps=50."),
]


@app.command()
def init(path: SuitePath = DEFAULT_SUITE) -> None:
    """Write a commented suite to start from."""
    try:
        with path.open("xb") as file:
            file.write((resources.files("qkvbench") / "starter.yaml").read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name another file") from None
    say(f"Wrote {path}. Next: qkvbench run {shlex.quote(str(path))}")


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


@app.command()
def run(
    suite: SuitePath = DEFAULT_SUITE,
    overrides: Overrides = None,
    address: Annotated[str | None, typer.Option(help="A running Ray cluster: HOST:PORT.")] = None,
    in_process: Annotated[bool, typer.Option("--in-process", help="Run without Ray.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Rerun failed jobs.")
    ] = False,
    retime: Annotated[bool, typer.Option("--retime", help="Replace stored timings.")] = False,
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
) -> None:
    """Run the jobs of a suite that the store lacks, and show the comparison."""
    from orchestrator.suite import load_suite

    file = load_suite(suite, overrides or ())

    from orchestrator.launch import run_suite
    from orchestrator.store.reader import Reader
    from qkvbench.progress import ProgressDisplay, last_line
    from qkvbench.results import print_results

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(ProgressDisplay()) as display:
            outcome = run_suite(file, db, display, address, in_process, retry_failed, retime)
    except KeyboardInterrupt:
        say("Interrupted. Finished jobs are stored; the same command runs the rest.")
        raise typer.Exit(130) from None
    print_results(Reader(db), [file.suite.name], form, decode=False)
    sys.stdout.flush()
    say(f"Ran {outcome.ran} of {outcome.planned} jobs; the store had the rest.")
    if not outcome.planned:
        say("The suite has neither `tasks` nor `decode`; `qkvbench plan` shows its costs.")
    for label, error in outcome.failures.items():
        say(f"Failed: {label}: {last_line(error)}")
    if outcome.failures:
        say("The views' `error` column has the tracebacks; --retry-failed runs these again.")
        raise typer.Exit(1)
    program = sys.argv[0] if Path(sys.argv[0]).name == "qkvbench" else "qkvbench"
    store = [] if db == DEFAULT_STORE else ["--db", db]
    say(f"To see the chart: {shlex.join([program, 'dashboard', *store])}")


@app.command()
def results(
    suite: Annotated[str | None, typer.Option(help="One suite's name. Default: all.")] = None,
    decode: Annotated[bool, typer.Option("--decode", help="Show every timed cell.")] = False,
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
) -> None:
    """Show the stored comparisons."""
    from orchestrator.store.reader import Reader
    from qkvbench.results import print_results

    reader = Reader(db)
    suites = reader.suites()
    if suite is not None and suite not in suites:
        raise InputError(f'--suite: the store has no "{suite}"; {suggest(suite, suites)}')
    print_results(reader, [suite] if suite else suites, form, decode)


@app.command()
def query(
    sql: Annotated[str, typer.Argument(help="One SELECT statement.")],
    db: Db = DEFAULT_STORE,
    form: Form = Format.TABLE,
) -> None:
    """Run read-only SQL, on the views `results` and `decode_results` for example."""
    from orchestrator.store.query import run_query

    print_rows(*run_query(db, sql), form)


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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has every character
    try:
        app(prog_name="qkvbench")
    except InputError as error:
        say(f"error: {error}")
        sys.exit(2)

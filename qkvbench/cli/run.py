"""The `run` command."""

import shlex
import signal
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from orchestrator.driver.options import Options
from qkvbench.cli import options as flags
from qkvbench.defaults import DEFAULT_STORE, DEFAULT_SUITE
from qkvbench.output.formats import Format, say
from workers.errors import headline

if TYPE_CHECKING:
    from orchestrator.driver.outcome import Outcome
    from orchestrator.suite.loading import SuiteFile
    from qkvbench.subprocess import Work


def run_until_interrupted(work: "Work") -> "Outcome":
    """An interrupt ends the command."""
    from qkvbench.subprocess import run_here

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return run_here(work)
    except KeyboardInterrupt:
        say("Interrupted. Finished jobs are stored; the same command runs the rest.")
        sys.exit(130)


def say_outcome(outcome: "Outcome", retrying: str = "--retry-failed") -> None:
    rest = "" if outcome.halted or outcome.ran == outcome.planned else "; the store had the rest"
    say(f"Ran {outcome.ran} of {outcome.planned} jobs{rest}.")
    if not outcome.planned:
        say("The suite has neither `tasks` nor `decode`; `qkvbench plan` shows its costs.")
    for label, error in outcome.failures.items():
        say(f"Failed: {label}: {headline(error)}")
    if outcome.failures:
        say(f"The views' `error` column has the tracebacks; {retrying} runs these again.")
    if outcome.failures and outcome.search_unfinished:
        say("The search is not finished: it cannot go on until the failed jobs have a result.")
    if outcome.halted:
        say(f"Stopped early: {outcome.halted}. Fix that, and run the same command to continue.")
    elif outcome.has_no_figures and not outcome.failures:
        say("Failed: every run diverged, or every timing failed, so there is nothing to compare.")


def show_run(file: "SuiteFile", options: Options, form: Format) -> "Outcome":
    """Run a suite, and print its results and its failures."""
    from orchestrator.driver.launch import run_suite
    from orchestrator.store.reader import Reader
    from qkvbench.output.results import print_results

    outcome = run_until_interrupted(partial(run_suite, file, options))
    print_results(Reader(options.db, outcome.plan_id), [file.suite.name], form, decode=False)
    sys.stdout.flush()
    say_outcome(outcome)
    return outcome


def run(
    suite: flags.SuitePath = DEFAULT_SUITE,
    overrides: flags.Overrides = None,
    address: flags.Address = None,
    in_process: flags.InProcess = False,
    retry_failed: flags.RetryFailed = False,
    retime: flags.Retime = False,
    db: flags.Db = DEFAULT_STORE,
    form: flags.Form = Format.TABLE,
    storage: flags.Storage = None,
    wait_for_nodes: flags.WaitForNodes = False,
    rebuild_weights: flags.RebuildWeights = None,
) -> None:
    """Run the jobs of a suite that the store lacks, and show the comparison."""
    from orchestrator.store.connection import locate
    from orchestrator.suite.loading import load_suite

    file = load_suite(suite, overrides or ())
    options = Options(
        db, storage, address, in_process, retry_failed, retime, wait_for_nodes, rebuild_weights
    )
    if status := show_run(file, options, form).status:
        raise typer.Exit(status)
    program = sys.argv[0] if Path(sys.argv[0]).name == "qkvbench" else "qkvbench"
    store = [] if db == DEFAULT_STORE else ["--db", str(locate(db))]
    say(f"To see the chart: {shlex.join([program, 'dashboard', *store])}")

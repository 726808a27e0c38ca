"""The commands that hand a suite to a cluster, and follow it there."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.options import Options
from qkvbench import options as flags
from qkvbench.formats import Format, print_records, printable
from qkvbench.options import say

if TYPE_CHECKING:
    from orchestrator.executors.ray_jobs import JobServer

Url = Annotated[
    str, typer.Option(envvar="QKVBENCH_ADDRESS", help="Ray's dashboard: http://HEAD:8265.")
]
Id = Annotated[str, typer.Argument(metavar="ID", help="What `submit` printed.")]


def _server(address: str) -> "JobServer":
    from orchestrator.executors.ray_jobs import JobServer

    return JobServer(address)


def submit(
    address: Url,
    suite: flags.SuitePath = flags.DEFAULT_SUITE,
    overrides: flags.Overrides = None,
    db: flags.Db = flags.DEFAULT_STORE,
    storage: flags.Storage = None,
    retry_failed: flags.RetryFailed = False,
    retime: flags.Retime = False,
    wait_for_nodes: flags.WaitForNodes = False,
    python: Annotated[str, typer.Option(help="The head's Python.")] = "python",
) -> None:
    """Hand a suite to a cluster, and print its id. It runs on without this machine."""
    from orchestrator.submission import submit_suite
    from orchestrator.suite import load_suite

    options = Options(db, storage, address, False, retry_failed, retime, wait_for_nodes)
    submission = submit_suite(load_suite(suite, overrides or ()), options, python, say)
    print(submission.id)
    where = shlex.join([submission.id, "--address", submission.server.url])
    say(f"Submitted. To follow it: qkvbench logs {where} --follow")


def status(
    address: Url,
    name: Annotated[str | None, typer.Argument(metavar="[ID]", help="Default: all.")] = None,
    form: flags.Form = Format.TABLE,
) -> None:
    """Show a cluster's submissions, the latest first."""
    server = _server(address)
    found = [server.find(name)] if name else server.submissions()
    print_records([each.describe() for each in found], form)
    if not found:
        say(f"Nothing was submitted to {server.url}.")


def logs(
    name: Id,
    address: Url,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until it ends.")] = False,
) -> None:
    """Print a submission's log."""
    submission = _server(address).find(name)
    for line in submission.follow() if follow else submission.logs().splitlines():
        print(printable(line), flush=follow)
    if follow and submission.status() != "done":
        raise typer.Exit(1)


def cancel(name: Id, address: Url) -> None:
    """Stop a submission. Submitting it again goes on from its checkpoints."""
    ended = _server(address).find(name).cancel()
    say(f"{name} is cancelled." if ended == "cancelled" else f"{name} had already ended: {ended}.")

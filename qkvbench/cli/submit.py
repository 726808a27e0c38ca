"""The `submit` command."""

import shlex
from typing import Annotated

import typer

from orchestrator.driver.options import Options
from qkvbench.cli import options as flags
from qkvbench.defaults import DEFAULT_STORE, DEFAULT_SUITE
from qkvbench.output.formats import say


def submit(
    address: flags.Url,
    suite: flags.SuitePath = DEFAULT_SUITE,
    overrides: flags.Overrides = None,
    db: flags.Db = DEFAULT_STORE,
    storage: flags.Storage = None,
    retry_failed: flags.RetryFailed = False,
    retime: flags.Retime = False,
    wait_for_nodes: flags.WaitForNodes = False,
    rebuild_weights: flags.RebuildWeights = None,
    python: Annotated[str, typer.Option(help="The Python interpreter on the head.")] = "python",
) -> None:
    """Submit a suite to a cluster, and print its id. It keeps running without this machine."""
    from orchestrator.driver.submission import submit_suite
    from orchestrator.suite.loading import load_suite

    options = Options(
        db,
        storage,
        address,
        retry_failed=retry_failed,
        retime=retime,
        wait_for_nodes=wait_for_nodes,
        rebuild_weights=rebuild_weights,
    )
    submission = submit_suite(load_suite(suite, overrides or ()), options, python, say)
    print(submission.id)
    where = shlex.join([submission.id, "--address", submission.server.url])
    say(f"Submitted. To follow it: qkvbench logs {where} --follow")

"""The `shrink` command."""

import json
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.driver.options import Options
from qkvbench.cli import options as flags
from qkvbench.cli.run import run_until_interrupted, say_outcome
from qkvbench.defaults import DEFAULT_BUDGET, DEFAULT_SHRINK_SUITE, DEFAULT_STORE
from qkvbench.output.formats import printable


class AnswerFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def shrink(
    command: typer.Context,
    model: Annotated[str, typer.Argument(help="A released model: a folder, or a name on the hub.")],
    text: Annotated[
        str, typer.Option(metavar="FILE", help="Text or conversations like those it will serve.")
    ],
    budget: Annotated[
        str, typer.Option(help="A share of the 16-bit cache, or a size.")
    ] = DEFAULT_BUDGET,
    max_kl: Annotated[
        float | None, typer.Option(help="Find the smallest cache within this KL instead.")
    ] = None,
    engine: Annotated[
        str | None, typer.Option(help="Answer only for llama.cpp, vllm or transformers.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=32, help="The tokens in one sequence. Default: 1024.")
    ] = None,
    field: Annotated[str | None, typer.Option(help="The records' field with the text.")] = None,
    score: Annotated[
        str | None, typer.Option(help="The tokens of a conversation that count: all or assistant.")
    ] = None,
    form: Annotated[
        AnswerFormat, typer.Option("--format", case_sensitive=False, help="How to print it.")
    ] = AnswerFormat.TEXT,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The suite to write.")
    ] = DEFAULT_SHRINK_SUITE,
    address: flags.Address = None,
    in_process: flags.InProcess = False,
    db: flags.Db = DEFAULT_STORE,
    storage: flags.Storage = None,
) -> None:
    """Find the flags that fit a released model's cache into a budget, for each engine."""
    from orchestrator.shrink.answer import Answer
    from orchestrator.shrink.command import Call, run_shrink
    from orchestrator.store.reader import Reader

    source = command.get_parameter_source("budget")
    is_replaced = max_kl is not None and source and source.name == "DEFAULT"
    call = Call(model, text, None if is_replaced else budget, max_kl, engine, context, field, score)
    options = Options(db, storage, address, in_process)
    outcome = run_until_interrupted(partial(run_shrink, call, output, options))
    say_outcome(outcome, retrying="the same command")
    if not outcome.halted:
        answer = Answer.read(Reader(db, outcome.plan_id), output.stem)
        if form is AnswerFormat.JSON:
            print(json.dumps(list(answer.engines.values()), indent=1))
        else:
            print("", *map(printable, answer.split("\n")), sep="\n")
    raise typer.Exit(outcome.status)

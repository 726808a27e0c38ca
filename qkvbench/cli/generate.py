"""The `generate` command."""

import sys
from typing import Annotated

import typer

from qkvbench.cli.options import Db, RunId, Storage, Tokenizer
from qkvbench.defaults import DEFAULT_STORE
from qkvbench.output.formats import printable, say


def generate(
    run_id: RunId,
    text: Annotated[str, typer.Argument(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(help="The most tokens to write.")] = 64,
    temperature: Annotated[
        float, typer.Option(help="0 is greedy; above it, tokens are sampled.")
    ] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample within this much probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    db: Db = DEFAULT_STORE,
    storage: Storage = None,
    tokenizer: Tokenizer = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run a stored plug-in that is not your own.")
    ] = False,
) -> None:
    """Continue a text with a run's model, and print the continuation."""
    from orchestrator.models.loading import StoredModel

    model = StoredModel.find(run_id, db, say).load(storage, "auto", tokenizer, trust_code)
    written = model.generate(
        text, max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    # A model may write control characters, which a terminal would obey.
    print("\n".join(map(printable, written.split("\n"))) if sys.stdout.isatty() else written)

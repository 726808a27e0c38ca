"""The `save` command."""

from pathlib import Path
from typing import Annotated

import typer

from qkvbench.cli.options import Db, RunId, Storage, Tokenizer
from qkvbench.defaults import DEFAULT_STORE
from qkvbench.output.formats import say
from workers.data.paths import expand_home


def save(
    run_id: RunId,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    db: Db = DEFAULT_STORE,
    storage: Storage = None,
    tokenizer: Tokenizer = None,
) -> None:
    """Write a run's model as a folder that transformers loads."""
    from orchestrator.models.loading import StoredModel
    from orchestrator.models.saving import save_run

    run = StoredModel.find(run_id, db, say)
    if warning := save_run(run, expand_home(folder), storage, tokenizer):
        say(f"warning: {warning}")
    say(f"Wrote {folder}, for AutoModelForCausalLM and AutoTokenizer of transformers.")

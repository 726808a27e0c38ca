"""How the commands that only read choose their store."""

from qkvbench.output.formats import say


def chosen_store(db: str, example: bool) -> str:
    """Return the store to read. If that is the example, say so first."""
    from orchestrator.store.example import describe, example_store

    if not example:
        return db
    say(describe())
    return example_store()

"""How the commands that only read choose their store and their suites."""

from typing import TYPE_CHECKING

from qkvbench.output.formats import say
from workers.errors import InputError, suggest

if TYPE_CHECKING:
    from orchestrator.store.reader import Reader


def chosen_store(db: str, example: bool) -> str:
    """Return the store to read. If that is the example, say so first."""
    from orchestrator.store.example import describe, example_store

    if not example:
        return db
    say(describe())
    return example_store()


def chosen_suites(reader: "Reader", suite: str | None) -> list[str]:
    suites = reader.suites()
    if suite is not None and suite not in suites:
        raise InputError(f'--suite: the store has no "{suite}"; {suggest(suite, suites)}')
    return suites if suite is None else [suite]

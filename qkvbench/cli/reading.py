"""How the commands that only read choose their store and their suites."""

from collections.abc import Iterable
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


def require_known(option: str, asked: Iterable[str] | None, names: Iterable[str]) -> None:
    known = list(dict.fromkeys(names))
    for name in asked or ():
        if name not in known:
            way_out = suggest(name, known) if known else f"leave {option} out"
            raise InputError(f'{option}: there is no "{name}"; {way_out}')


def chosen_suites(reader: "Reader", suite: str | None) -> list[str]:
    suites = reader.suites()
    if suite is not None and suite not in suites:
        raise InputError(f'--suite: the store has no "{suite}"; {suggest(suite, suites)}')
    return suites if suite is None else [suite]

"""Refuses a choice of suites, tasks and scales that would show nothing."""

from collections.abc import Collection

from orchestrator.store.catalog import read_catalog, timed_rounds
from orchestrator.store.reader import Reader
from workers.errors import InputError, suggest

KINDS = "suite", "task", "scale"
Place = dict[str, str]
"""A suite, task and scale that has runs, or a suite and scale that has timings."""


def _names(places: list[Place], kind: str) -> list[str]:
    return list(dict.fromkeys(place[kind] for place in places if kind in place))


def _where(places: list[Place], kind: str, name: str) -> str:
    own = [place for place in places if place.get(kind) == name]
    others = {other: _names(own, other) for other in KINDS if other != kind}
    found = [f"{other} {' or '.join(names)}" for other, names in others.items() if names]
    return f'{kind} "{name}" has results only with {", ".join(found)}'


def require_matches(
    reader: Reader, suites: Collection[str], tasks: Collection[str], scales: Collection[str]
) -> None:
    """Refuse any of these names that matches nothing together with the others."""
    if not (suites or tasks or scales):
        return
    places: list[Place] = []
    for name, suite in read_catalog(reader).suites.items():
        places += ({"suite": name, "task": task, "scale": scale} for task, scale in suite.trained)
        places += ({"suite": name, "scale": each.scale} for each in timed_rounds(reader, suite))
    asked = {kind: own for kind, own in zip(KINDS, (suites, tasks, scales), strict=True) if own}
    pairs = [(kind, name) for kind, own in asked.items() for name in own]
    for kind, name in pairs:
        if name not in (known := _names(places, kind)):
            way_out = suggest(name, known) if known else f"leave --{kind} out"
            raise InputError(f'--{kind}: the store has no results for "{name}"; {way_out}')
    matching = [place for place in places if all(place.get(k) in own for k, own in asked.items())]
    if unmatched := [(kind, name) for kind, name in pairs if name not in _names(matching, kind)]:
        flags = " ".join(f"--{kind} {name}" for kind, name in pairs)
        reasons = "; ".join(_where(places, *each) for each in unmatched)
        raise InputError(f"{flags} do not go together: {reasons}")

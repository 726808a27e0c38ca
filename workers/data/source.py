"""What a suite asks of a task's data, and what it gets."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from workers.data.arrays import Draft, Facts, Prepared, is_prepared, prepare
from workers.spec.data import TaskData

SPLITS = ("train", "validation", "test")


class NotHereError(Exception):
    """It would have to be downloaded or computed at length, and the request is offline."""


@dataclass(frozen=True)
class Request:
    folder: Path = Path()
    """The suite's, which paths are relative to."""
    offline: bool = False
    shortest_context: int = 2**24
    tokens: int | None = None
    """The suite's largest budget, unless one is in epochs."""
    announce: Callable[[str], None] = lambda _: None

    def path(self, name: str) -> Path:
        return self.folder / Path(name).expanduser()

    def prepare(self, key: str, write: Callable[[Draft], Facts], costly: bool) -> Prepared:
        if costly and not is_prepared(key):
            if self.offline:
                raise NotHereError
            self.announce("preparing its data")
        return prepare(key, write)


@dataclass(frozen=True)
class Source:
    data: TaskData
    arrays: Prepared | None = None
    notes: tuple[str, ...] = ()
    unknown: Literal["content", "sizes"] | None = None
    """Offline, `data` may hold stand-ins: for its fingerprint, or also for a model's sizes."""
    origin: str | None = None
    """How an error names it."""

"""A suite's request for a task's data, and the prepared data that answers it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from workers.data.arrays import Draft, Facts, Prepared, is_prepared, prepare
from workers.data.files import reading
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.paths import expand_home
from workers.spec.data import TaskData, TestData

SPLITS = ("train", "validation", "test")


class NotHereError(Exception):
    """The request is offline, but the data needs a download or a long computation."""


@dataclass(frozen=True)
class Request:
    folder: Path = Path()
    """The folder of the suite file. Relative paths start there."""
    offline: bool = False
    shortest_context: int = 2**24
    tokens: int | None = None
    """The suite's largest training budget in tokens, or None if a budget is in epochs."""
    announce: Callable[[str], None] = lambda _: None
    tokenizer: ModelTokenizer | None = None
    """The tokenizer of a model that exists already. It replaces the one that the task names."""

    def path(self, name: str) -> Path:
        """Return the path that a suite names. It need not exist, but can be tested for that."""
        path = self.folder / expand_home(name)
        with reading(path):
            path.exists()  # This raises if a folder is forbidden, or if the name is too long.
        return path

    def prepare(self, key: str, write: Callable[[Draft], Facts], costly: bool) -> Prepared:
        if costly and not is_prepared(key):
            if self.offline:
                raise NotHereError
            self.announce("preparing its data")
        return prepare(key, write)


@dataclass(frozen=True)
class Source:
    data: TaskData | TestData
    arrays: Prepared | None = None
    notes: tuple[str, ...] = ()
    """Warnings for the user."""
    unknown: Literal["content", "sizes"] | None = None
    """What `data` has placeholders for when offline: its fingerprint, or the model's sizes too."""
    origin: str | None = None
    """The key and value by which an error message names this data."""

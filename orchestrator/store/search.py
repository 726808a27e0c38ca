"""The searches that a stored plan asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from orchestrator.suite.settings import SeedSearch, split_task_label


@dataclass(frozen=True)
class Search:
    """What a suite left to a search, for one task and scale."""

    lr: bool = False
    """Whether the suite says `lr: auto`."""
    within: float | None = None
    """The half-width of a paired interval at which no more seeds are added."""
    max_seeds: int | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], task: str, scale: str) -> Self:
        """Read a plan's stored settings, in which a task or a scale may override `train`."""
        train: dict[str, object] = {}
        task, test = split_task_label(settings.get("tasks") or {}, task)
        own = (
            (settings.get(key) or {}).get(name)
            for key, name in (("scales", scale), ("tasks", task))
        )
        for section in filter(None, (settings, *own)):
            train |= section.get("train") or {}
        released = "model" in (settings.get("scales") or {}).get(scale, ())
        if test or released or not isinstance(seeds := settings.get("seeds"), dict):
            return cls(train.get("lr") == "auto")
        target = SeedSearch.parse(seeds)
        return cls(train.get("lr") == "auto", target.within, target.max)

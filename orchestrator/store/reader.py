"""Typed rows from the views."""

from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import column, select, table

from orchestrator.store.connection import open_for_reading
from orchestrator.store.tables import jobs, plans
from workers.spec.events import Status


@dataclass(frozen=True)
class Run:
    """The columns of `results` that comparisons use."""

    suite: str
    run_id: str
    variant: str
    task: str
    scale: str
    seed: int
    lr: float
    status: Status
    error: str | None
    comparison_id: str
    selected: bool
    baseline: str
    device: str
    dtype: str
    context: int
    vocab: int
    train_tokens: int
    parameters: int
    cache_bytes: int
    cache_bytes_per_token: int
    cache_read_bytes: int
    state_bytes: int
    loss: float | None
    bits_per_byte: float | None
    accuracy: float | None
    task_kind: str
    macs: int
    source_cache_bytes: int
    validation_loss: float | None
    sequence_accuracy: float | None
    steps_to_99: int | None
    bleu: float | None
    chance: float | None

    @property
    def has_cache(self) -> bool:
        return self.task_kind in ("language", "recall", "translation")


@dataclass(frozen=True)
class Cell:
    """The columns of `decode_results` that tables show."""

    suite: str
    variant: str
    scale: str
    vocab: int
    device: str
    device_name: str | None
    dtype: str
    threads: int
    context: int
    batch: int
    status: Status
    kernel: str | None
    tokens_per_second: float | None
    spread: float | None
    noisy: bool | None
    prefill_tokens_per_second: float | None
    cache_bytes: int | None
    peak_bytes: int | None
    roofline_fraction: float | None
    bound: str | None


class Reader:
    """It holds no connection between calls, so it never stands in a writer's way."""

    def __init__(self, db: str) -> None:
        self._engine = open_for_reading(db)

    def suites(self) -> list[str]:
        """The most recently planned first."""
        with self._engine.connect() as connection:
            names = connection.scalars(select(plans.c.suite).order_by(plans.c.id.desc()))
            return list(dict.fromkeys(names))

    def statuses(self) -> dict[str, Status]:
        with self._engine.connect() as connection:
            return {
                row.id: row.status for row in connection.execute(select(jobs.c.id, jobs.c.status))
            }

    def errors(self) -> dict[str, str]:
        failed = select(jobs.c.id, jobs.c.error).where(jobs.c.error.is_not(None))
        with self._engine.connect() as connection:
            return {row.id: row.error for row in connection.execute(failed)}

    def runs(self, suite: str) -> list[Run]:
        return [Run(*row) for row in self._view("results", Run, suite, "position")]

    def cells(self, suite: str) -> list[Cell]:
        order = "context", "batch", "position"
        return [Cell(*row) for row in self._view("decode_results", Cell, suite, *order)]

    def _view(self, name: str, record: type[Run | Cell], suite: str, *order: str) -> list[Any]:
        view = table(name, *(column(field.name) for field in fields(record)))
        query = select(view).where(view.c.suite == suite).order_by(*map(column, order))
        with self._engine.connect() as connection:
            return list(connection.execute(query))

"""Reads what the views leave out about a run: its job, curve, breakdowns and attention maps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Table, select

from orchestrator.store import tables
from orchestrator.store.reader import Reader, Run
from workers.spec.cache import CacheLayout
from workers.spec.events import AttentionMap, Breakdown, CurvePoint, Similarity
from workers.spec.model import ModelSpec

Record = TypeVar("Record", AttentionMap, Breakdown, CurvePoint, Similarity)


@dataclass(frozen=True)
class JobRecord:
    """A run's row in `jobs`. The spec stays plain data, so that no plug-in in it is ever run."""

    spec: dict[str, Any]
    provenance: dict[str, Any] | None
    started_at: datetime | None
    finished_at: datetime | None
    attempt: int
    lease_until: float | None
    progress: float | None
    seconds: float | None
    """The time that all attempts took. Stores of older formats did not record it."""

    @property
    def placement(self) -> dict[str, Any]:
        """The fields of the `Placement` that the last attempt had, or none before it starts."""
        return dict((self.provenance or {}).get("placement", {}))


def _rows(
    reader: Reader,
    table: Table,
    key: str,
    names: Iterable[str],
    runs: Iterable[Run],
    *conditions: ColumnElement[bool],
) -> Iterator[Any]:
    """Yield the columns `key` and `names` of the rows whose `key` is the id of one of `runs`."""
    query = select(*(table.c[name] for name in (key, *names))).order_by(*table.primary_key)
    for ids in tables.in_chunks({run.run_id for run in runs}):
        yield from reader.rows(query.where(table.c[key].in_(ids), *conditions))


def _by_run(
    reader: Reader,
    table: Table,
    record: type[Record],
    runs: Iterable[Run],
    *conditions: ColumnElement[bool],
) -> dict[str, list[Record]]:
    found = defaultdict(list)
    names = [field.name for field in fields(record)]
    for run_id, *values in _rows(reader, table, "run_id", names, runs, *conditions):
        found[run_id].append(record(*values))
    return found


def curves(reader: Reader, runs: Iterable[Run]) -> dict[str, list[CurvePoint]]:
    return _by_run(reader, tables.curve_points, CurvePoint, runs)


def validation_curves(reader: Reader, runs: Iterable[Run]) -> dict[str, list[CurvePoint]]:
    """Return only the points of each curve that have a validation loss."""
    measured = tables.curve_points.c.validation_loss.is_not(None)
    return _by_run(reader, tables.curve_points, CurvePoint, runs, measured)


def breakdowns(reader: Reader, runs: Iterable[Run]) -> dict[str, list[Breakdown]]:
    return _by_run(reader, tables.breakdowns, Breakdown, runs)


def similarities(reader: Reader, run: Run) -> list[Similarity]:
    found = _by_run(reader, tables.similarities, Similarity, [run])[run.run_id]
    return sorted(found, key=lambda each: layer_order(each.layer))


def cache_layouts(reader: Reader, runs: Iterable[Run]) -> dict[str, CacheLayout]:
    rows = _rows(reader, tables.runs, "id", ["cache_layout"], runs)
    return {run_id: CacheLayout.model_validate(layout) for run_id, layout in rows}


def job_record(reader: Reader, run: Run) -> JobRecord:
    names = [field.name for field in fields(JobRecord)]
    ((_, *values),) = _rows(reader, tables.jobs, "id", names, [run])
    return JobRecord(*values)


def model_spec(reader: Reader, run: Run) -> ModelSpec:
    """Return a run's model. Parsing its spec runs no plug-in, but asking for its cache would."""
    return ModelSpec.model_validate(job_record(reader, run).spec["model"])


def layer_order(layer: str) -> tuple[str, int]:
    """Return the sort key of a layer's name, such as "2", "10" or "encoder 0"."""
    stack, _, number = layer.rpartition(" ")
    return stack, int(number)


def mapped_layers(reader: Reader, run: Run) -> list[str]:
    rows = _rows(reader, tables.attention_maps, "run_id", ["layer"], [run])
    return sorted((row.layer for row in rows), key=layer_order)


def attention_map(reader: Reader, run: Run, layer: str) -> AttentionMap | None:
    maps = tables.attention_maps
    found = _by_run(reader, maps, AttentionMap, [run], maps.c.layer == layer)[run.run_id]
    return found[0] if found else None

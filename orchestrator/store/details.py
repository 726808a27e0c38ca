"""What the store holds about given runs beyond the views. Each read goes by primary key."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, TypeVar

from sqlalchemy import Table, select

from orchestrator.store import tables
from orchestrator.store.reader import Reader, Run
from workers.spec.cache import CacheLayout
from workers.spec.events import AttentionMap, Breakdown, CurvePoint, Similarity

IDS_AT_ONCE = 500  # databases limit a statement's parameters
Record = TypeVar("Record", AttentionMap, Breakdown, CurvePoint, Similarity)


@dataclass(frozen=True)
class JobRecord:
    """The spec stays plain data: parsing one would run the plug-in that it holds."""

    spec: dict[str, Any]
    provenance: dict[str, Any] | None
    started_at: datetime | None
    finished_at: datetime | None
    attempt: int
    lease_until: float | None


def _rows(
    reader: Reader, table: Table, key: str, names: Iterable[str], runs: Iterable[Run]
) -> Iterator[Any]:
    ids = list({run.run_id for run in runs})
    query = select(*(table.c[name] for name in (key, *names))).order_by(*table.primary_key)
    for start in range(0, len(ids), IDS_AT_ONCE):
        yield from reader.rows(query.where(table.c[key].in_(ids[start : start + IDS_AT_ONCE])))


def _by_run(
    reader: Reader, table: Table, record: type[Record], runs: Iterable[Run]
) -> dict[str, list[Record]]:
    found = defaultdict(list)
    names = [field.name for field in fields(record)]
    for run_id, *values in _rows(reader, table, "run_id", names, runs):
        found[run_id].append(record(*values))
    return found


def curves(reader: Reader, runs: Iterable[Run]) -> dict[str, list[CurvePoint]]:
    return _by_run(reader, tables.curve_points, CurvePoint, runs)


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


def layer_order(layer: str) -> tuple[str, int]:
    """Of names such as "2", "10" and "encoder 0"."""
    stack, _, number = layer.rpartition(" ")
    return stack, int(number)


def mapped_layers(reader: Reader, run: Run) -> list[str]:
    rows = _rows(reader, tables.attention_maps, "run_id", ["layer"], [run])
    return sorted((row.layer for row in rows), key=layer_order)


def attention_map(reader: Reader, run: Run, layer: str) -> AttentionMap | None:
    maps = tables.attention_maps
    query = select(*(maps.c[field.name] for field in fields(AttentionMap)))
    rows = reader.rows(query.filter_by(run_id=run.run_id, layer=layer))
    return AttentionMap(*rows[0]) if rows else None

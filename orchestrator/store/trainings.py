"""Finds the finished runs that have trained the same weights as those that a job needs."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cache
from typing import Any

from sqlalchemy import Connection, Select, select

from orchestrator.store.tables import curve_points, in_chunks, jobs, runs
from workers.data.arrays import cached_training_fingerprint
from workers.spec.base import DeviceKind
from workers.spec.data import TextData
from workers.spec.events import RESULTS, CurvePoint, StoredTraining, TrainResult
from workers.spec.jobs import TrainJob

WeightsKey = tuple[str, DeviceKind]
"""The id of some weights, and the kind of device that trains them."""
Wanted = Mapping[WeightsKey, TrainJob | None]
"""The job that trains each, or None for weights that are only converted."""

_FIGURES = [field.name for field in fields(TrainResult)]


def _finished(*columns: Any) -> Select[Any]:
    facts = runs.c.id, jobs.c.kind, jobs.c.device, jobs.c.status, jobs.c.error, jobs.c.finished_at
    query = select(*facts, *runs.c[*_FIGURES], *columns).select_from(runs.join(jobs))
    return query.where(jobs.c.status.in_(RESULTS))


def _of_format_0002(connection: Connection, wanted: Wanted) -> Iterator[tuple[WeightsKey, Any]]:
    """Yield the matching runs that were stored before weights had an id.

    They record one hash for all three splits. The data that they were run on tells which training
    data that hash stands for, if it is still in the cache.
    """
    texts = [job for job in wanted.values() if job and isinstance(job.data, TextData)]
    if not texts:
        return
    hashes = {
        job.data.fingerprint: job.data.training_fingerprint
        for job in texts
        if isinstance(job.data, TextData)
    }
    from_cache, budgets = cache(cached_training_fingerprint), {job.tokens for job in texts}
    query = _finished(jobs.c.spec).where(
        runs.c.weights_id.is_(None), runs.c.train_tokens.in_(budgets)
    )
    for row in connection.execute(query).all():
        job = TrainJob.model_validate(row.spec)
        if job.id != row.id or not isinstance(job.data, TextData):  # its result may have been wrong
            continue
        for candidate in set(hashes.values()):
            key = (
                job.replace(data=job.data.replace(training_fingerprint=candidate)).weights_id,
                row.device,
            )
            own = job.data.fingerprint
            if key in wanted and candidate == (hashes.get(own) or from_cache(own)):
                yield key, row


def _training(connection: Connection, row: Any) -> StoredTraining:
    columns = curve_points.c[*(field.name for field in fields(CurvePoint))]
    points = connection.execute(
        select(*columns).where(curve_points.c.run_id == row.id).order_by("step")
    )
    return StoredTraining(
        TrainResult(**{name: getattr(row, name) for name in _FIGURES}),
        tuple(CurvePoint(*point) for point in points),
        (row.error or "its training diverged") if row.status == "diverged" else None,
    )


def stored_trainings(connection: Connection, wanted: Wanted) -> dict[WeightsKey, StoredTraining]:
    """Return the latest training of each of these weights, if there is one that kept them."""
    found: list[tuple[WeightsKey, Any]] = [
        ((row.weights_id, row.device), row)
        for ids in in_chunks({weights_id for weights_id, _ in wanted})
        for row in connection.execute(
            _finished(runs.c.weights_id).where(runs.c.weights_id.in_(ids))
        )
    ]
    found += _of_format_0002(connection, wanted)
    found.sort(
        key=lambda each: (each[1].status == "done", bool(each[1].weights), str(each[1].finished_at))
    )
    return {key: _training(connection, row) for key, row in dict(found).items() if key in wanted}


def is_reusable(training: StoredTraining | None) -> bool:
    """Return whether a run with these weights needs no training, unless their file is gone."""
    return bool(training and (training.result.weights or training.divergence))

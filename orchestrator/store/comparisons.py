"""The rows of the view `comparisons`, which are those of `qkvbench.compare`.

SQL has no t or beta quantiles, so the rows are stored. Whatever changes a plan or a job's outcome
calls `refresh` in the same exclusive transaction. A change to the statistics or their wording
needs a migration, even an empty one, after which all rows are computed again.
"""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from sqlalchemy import Connection, Executable, func, select

from orchestrator.analysis.comparison import FROM_RELEASED, MEANS, VariantResult, compare
from orchestrator.analysis.metrics import LONG_CONTEXT, Metric
from orchestrator.analysis.speed_ratio import speed_ratio
from orchestrator.analysis.statistics import estimate_columns
from orchestrator.store.connection import StoreError
from orchestrator.store.reader import Reader
from orchestrator.store.tables import (
    OPEN,
    compared,
    in_chunks,
    insert_rows,
    planned_runs,
    planned_timings,
    plans,
)

Setting = tuple[int, str, str]
"""A plan's id, a task and a scale. Its rows depend on its own runs and its scale's timings."""
LATEST = select(func.max(plans.c.id)).group_by(plans.c.suite).correlate(None)
COSTS = (
    "parameters",
    "cache_bytes",
    "cache_bytes_per_token",
    "cache_read_bytes",
    "state_bytes",
    "source_cache_bytes",
    "macs",
)


def _stored_estimate(result: VariantResult, metric: Metric) -> dict[str, float | None]:
    """Return a metric and its interval in the unit of its SQL column, where a share runs to 1."""
    estimate, scale = result.estimate(metric), metric.shown(1)
    return estimate_columns(estimate and estimate.through(lambda x: x / scale), metric.column)


def _notes(result: VariantResult) -> str:
    """Return the notes, with each job that has not ended counted as pending.

    So no row depends on a lease, and none says that the job of a killed driver is running.
    """
    runs = [replace(run, status="pending") if run.status in OPEN else run for run in result.runs]
    if (speed := result.speed) and speed.status in OPEN:
        speed = replace(speed, status="pending")
    return "; ".join(replace(result, runs=runs, speed=speed).notes)


def result_record(result: VariantResult) -> dict[str, object]:
    """Return a row of `qkvbench.compare` and of the view."""
    run, speed, difference = vars(result.run), result.speed, result.difference
    return {
        **{key: run[key] for key in ("suite", "task", "scale", "variant", "comparison_id", "lr")},
        "seeds": len(result.finished),
        "metric": result.metric.name,
        **estimate_columns(result.quality, "quality"),
        **{column: result.means[column] for column in MEANS},
        "baseline": result.run.baseline,
        **estimate_columns(result.change, "change"),
        "change_unit": result.metric.change_unit,
        "verdict": result.verdict,
        "pareto": result.on_front,
        **{key: run[key] for key in COSTS},
        "decode_tokens_per_second": speed and speed.tokens_per_second,
        "decode_context": speed and speed.context,
        "decode_batch": speed and speed.batch,
        "notes": _notes(result),
        "answer": result.answer,
        "change_half_width": difference and difference.half_width,
        "detectable_change": difference and difference.detectable,
        "seeds_needed": difference.pairs_needed if difference and not result.run.model else None,
        "provisional": bool(result.run.provisional),
        "recipe": result.run.recipe,
        "context_chance": result.context_chance,
        "model": result.run.model,
        "paired_by": result.run.unit,
        "pairs": difference and difference.pairs,
        **{column: result.means[column] for column in FROM_RELEASED},
        **{key: run[key] for key in ("cache_format", "train_tokens")},
        **estimate_columns(speed_ratio(speed) if speed else None, "speed_ratio"),
        "kl_floor": result.run.kl_floor,
        **{key: run[key] for key in ("backend", "key_tokens", "retrieval_questions")},
        **{
            column: value
            for metric in LONG_CONTEXT
            for column, value in _stored_estimate(result, metric).items()
        },
        **{key: run[key] for key in ("shared_cache_bytes", "kept_cache_bytes", "matched")},
    }


class _TransactionReader(Reader):
    """A reader that sees what a transaction has written so far."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self.plan_id = connection, None

    def rows(self, query: Executable) -> Sequence[Any]:
        return self._connection.execute(query).all()


def settings_of(connection: Connection, job_ids: Collection[str]) -> set[Setting]:
    """Return the settings whose rows depend on these jobs, in every suite that shares them."""
    planned, timed, found = planned_runs.c, planned_timings.c, set[Setting]()
    of_runs = select(planned.plan_id, planned.task, planned.scale).distinct()
    of_rounds = select(compared.c.plan_id, compared.c.task, compared.c.scale).join(
        planned_timings, (timed.plan_id == compared.c.plan_id) & (timed.scale == compared.c.scale)
    )
    for ids in in_chunks(job_ids):
        for query, job_id in ((of_runs, planned.run_id), (of_rounds, timed.round_id)):
            found.update(map(tuple, connection.execute(query.where(job_id.in_(ids)))))
    return found


def refresh(connection: Connection, settings: Collection[Setting] | None = None) -> None:
    """Compute the rows of these settings again, or of all. Only the latest plans have rows."""
    reader, planned = _TransactionReader(connection), planned_runs.c
    if settings is None:
        settings = reader.rows(select(planned.plan_id, planned.task, planned.scale).distinct())
    if not settings:
        return
    suites = dict(reader.rows(select(plans.c.id, plans.c.suite).where(plans.c.id.in_(LATEST))))
    cells_at = cache(reader.cells)
    connection.execute(compared.delete().where(compared.c.plan_id.not_in(LATEST)))
    for plan_id, task, scale in settings:
        if (suite := suites.get(plan_id)) is None:
            continue
        connection.execute(compared.delete().filter_by(plan_id=plan_id, task=task, scale=scale))
        try:
            runs = reader.runs(suite, plan_id, task=task, scale=scale)
            comparisons = compare(runs, cells_at(suite, plan_id, scale=scale))
            records = [result_record(one) for each in comparisons for one in each.results]
        except StoreError:
            raise
        except (ArithmeticError, ValueError) as error:  # a statistic must never cost a result
            warnings.warn(f"`comparisons` lacks {suite}, {task}, {scale}: {error!r}", stacklevel=1)
            continue
        placed = (row | {"plan_id": plan_id, "position": n} for n, row in enumerate(records))
        insert_rows(connection, compared, placed)

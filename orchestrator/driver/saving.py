"""Writes a plan to the store, and reads the results that a search depends on."""

from datetime import UTC, datetime
from functools import cache
from itertools import product
from operator import itemgetter

from sqlalchemy import Connection, Table, func, select

from orchestrator.analysis.metrics import metrics_of
from orchestrator.plan.jobs import Plan
from orchestrator.plan.runs import PlannedRun
from orchestrator.plan.search import Result
from orchestrator.store import tables
from orchestrator.store.comparisons import refresh
from orchestrator.store.tables import Row, insert_rows
from workers.model.costs import costs, timed_batch
from workers.spec.base import digest
from workers.spec.events import RESULTS
from workers.spec.jobs import Hardware, Job
from workers.spec.model import ModelSpec


def read_results(connection: Connection, plan: Plan) -> dict[str, Result]:
    """Return the stored results by job id, or none if the plan does not depend on them."""
    if not plan.is_search:
        return {}
    jobs, runs, listed = tables.jobs.c, tables.runs.c, tables.run_scores.c
    scores = []
    for name in {each.metric.column for each in plan.trainings}:
        own = select(listed.value).where(listed.run_id == runs.id, listed.metric == name).limit(1)
        scores.append(func.coalesce(runs[name], own.scalar_subquery()).label(name))
    rows = connection.execute(
        select(runs.id, jobs.status, runs.task_kind, runs.validation_loss, *scores)
        .select_from(tables.runs.join(tables.jobs))
        .where(jobs.status.in_(RESULTS))
    )
    return {
        row["id"]: Result(row["validation_loss"], row.get(metrics_of(row["task_kind"])[0].column))
        if row["status"] == "done"
        else Result()
        for row in rows.mappings()
    }


def save_plan(connection: Connection, plan: Plan, continued: bool = False) -> int:
    """Add the jobs that are new, make this the suite's latest plan, and return its id.

    All the rounds of a search share one stored plan, which grows. `continued` says that this driver
    has saved an earlier round. That plan then grows even if the suite has been planned with other
    settings since, so that two drivers do not take turns to add plans.
    """
    known = set(connection.scalars(select(tables.jobs.c.id)))
    _add_runs(connection, plan, known)
    _add_timings(connection, plan, known)
    return _save_labels(connection, plan, continued)


def _job_row(job: Job, hardware: Hardware, dtype: str) -> Row:
    spec = job.model_dump(mode="json")
    row = {"id": job.id, "kind": job.kind, "spec": spec, "dtype": dtype}
    return row | {"status": "pending", "device": hardware.device}


def _run_row(run: PlannedRun, costs: Row) -> Row:
    job, training = run.job, run.job.training
    row = costs | {"id": job.id, "weights_id": job.weights_id, "task_kind": job.data.kind}
    if training is None:
        return row | {
            "seed": 0,
            "lr": 0,
            "train_tokens": 0,
            "train_context": None,
            "recipe": "none",
        }
    return row | {
        "seed": training.seed,
        "lr": training.lr,
        "train_tokens": training.tokens,
        "train_context": training.context,
        "recipe": training.recipe.name,
    }


def cost_columns(model: ModelSpec, context: int) -> Row:
    """Return the costs of a model that is scored at `context`."""
    layout = model.cache_layout()
    # A compression after the last token changes no score, so the run cannot claim its bytes.
    is_scored = all(slot.budget.every < context for slot in layout.slots if slot.budget)
    return {
        "context": context,
        "cache_format": str(model.cache) if model.cache else None,
        "backend": model.backend,
        "vocab": model.shape.vocab,
        "parameters": costs(model).parameters,
        "macs": costs(model.reshaped(context=context)).forward_macs,
        "cache_layout": layout.model_dump(mode="json"),
        "cache_bytes_per_token": layout.bytes_per_token(),
        "cache_bytes": layout.stored_bytes(context),
        "cache_read_bytes": layout.read_bytes(context),
        "state_bytes": layout.state_bytes(),
        "source_cache_bytes": layout.source_bytes(context),
        "shared_cache_bytes": layout.shared_bytes(),
        "kept_cache_bytes": (layout.kept_bytes if is_scored else layout.stored_bytes)(context),
    }


def _add_runs(connection: Connection, plan: Plan, known: set[str]) -> None:
    new = {run.job.id: run for run in plan.runs if run.job.id not in known}.values()
    columns = cache(cost_columns)
    insert_rows(
        connection, tables.jobs, (_job_row(run.job, run.hardware, run.job.dtype) for run in new)
    )
    rows = (_run_row(run, columns(run.job.model, run.job.context)) for run in new)
    insert_rows(connection, tables.runs, rows)
    # Runs of format 0002 get the id of their weights when a plan lists them again.
    runs = tables.runs
    for run_id in plan.run_ids.intersection(
        connection.scalars(select(runs.c.id).filter_by(weights_id=None))
    ):
        connection.execute(
            runs.update().filter_by(id=run_id).values(weights_id=plan.jobs[run_id].weights_id)
        )


def _add_timings(connection: Connection, plan: Plan, known: set[str]) -> None:
    new = {each.job.id: each.job for each in plan.timings if each.job.id not in known}
    for job in new.values():
        insert_rows(connection, tables.jobs, [_job_row(job, job.hardware, job.dtype)])
        own = {"id": job.id, "threads": job.hardware.threads, "memory": job.memory}
        insert_rows(connection, tables.rounds, [own])
        cells = (
            {"round_id": job.id, "model_id": digest(model), "context": context}
            | {"batch": timed_batch(job, model, context, batch)}
            for model, context, batch in product(job.models, job.contexts, job.batches)
        )
        insert_rows(connection, tables.timed_cells, cells)


def _labels(plan: Plan) -> tuple[list[Row], list[Row]]:
    """Return the rows of `planned_runs` and of `planned_timings`."""
    runs: list[Row] = [
        {"run_id": run.job.id, "comparison": run.comparison, "task": run.task}
        | {"variant": run.entry.variant, "scale": run.entry.setting.scale}
        | ({"model": released.name} if (released := run.entry.setting.released) else {})
        | ({"matched": run.entry.matched} if run.entry.matched else {})
        for run in plan.runs
    ]
    timings: list[Row] = [
        {
            "round_id": each.job.id,
            "model_id": digest(entry.model),
            "vocab": entry.setting.shape.vocab,
        }
        | {"variant": entry.variant, "scale": entry.setting.scale}
        for each in plan.timings
        for entry in each.entries
    ]
    return runs, timings


def _search_prefix(plan: Plan) -> str:
    """Return the start of a search's digest, which is the same in all of its rounds."""
    first_round = _labels(plan.given({}))
    # A list of learning rates can give the same first round as `lr: auto`, and then stays as it is.
    rates = [each.entry.setting.train.lr for each in plan.trainings]
    listed = [place for place, own in enumerate(rates) if own != "auto" and len(own or ()) > 1]
    return f"{digest(first_round, plan.resolution.baseline, plan.suite.seeds, *listed)}-"


def _insert_labels(connection: Connection, table: Table, plan_id: int, rows: list[Row]) -> None:
    blank = {"model": None, "matched": None} if table is tables.planned_runs else {}
    placed = (blank | row | {"plan_id": plan_id, "position": n} for n, row in enumerate(rows))
    insert_rows(connection, table, placed)


def _extends(connection: Connection, plan: Plan, plan_id: int) -> bool:
    """Return whether a plan has every run of a stored one.

    An earlier round of the same search may have others, if it was imported from a store where
    the same jobs gave slightly different results.
    """
    stored = select(tables.planned_runs.c.run_id).filter_by(plan_id=plan_id)
    return plan.run_ids.issuperset(connection.scalars(stored))


def _save_labels(connection: Connection, plan: Plan, continued: bool) -> int:
    plans, (runs, timings) = tables.plans, _labels(plan)
    prefix = _search_prefix(plan) if plan.is_search else ""
    question = [plan.suite.shrink] if plan.suite.shrink else []
    header = {
        "digest": prefix + digest(runs, timings, plan.resolution.baseline, *question),
        "created_at": datetime.now(UTC),
    }
    earlier = select(plans.c.id, plans.c.digest).filter_by(suite=plan.suite.name)
    if continued:
        earlier = earlier.where(plans.c.digest.startswith(prefix))
    latest = connection.execute(earlier.order_by(plans.c.id.desc()).limit(1)).first()
    if latest and latest.digest == header["digest"]:
        return int(latest.id)
    if (
        latest
        and plan.is_search
        and latest.digest.startswith(prefix)
        and _extends(connection, plan, latest.id)
    ):
        connection.execute(plans.update().filter_by(id=latest.id).values(header))
        replaced = tables.planned_runs.delete().filter_by(plan_id=latest.id)
        keys = "task", "scale", "variant", "run_id"
        before = set(
            map(tuple, connection.execute(replaced.returning(*tables.planned_runs.c[*keys])))
        )
        _insert_labels(connection, tables.planned_runs, latest.id, runs)
        changed = before ^ set(map(itemgetter(*keys), runs))
        refresh(connection, {(latest.id, task, scale) for task, scale, *_ in changed})
        return int(latest.id)
    insert = plans.insert().values(
        **header,
        suite=plan.suite.name,
        baseline=plan.resolution.baseline,
        settings=plan.suite.model_dump(mode="json", exclude_unset=True),
    )
    plan_id = connection.execute(insert.returning(plans.c.id)).scalar_one()
    _insert_labels(connection, tables.planned_runs, plan_id, runs)
    _insert_labels(connection, tables.planned_timings, plan_id, timings)
    refresh(connection, {(plan_id, run["task"], run["scale"]) for run in runs})
    return int(plan_id)

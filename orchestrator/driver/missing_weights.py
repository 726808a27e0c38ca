"""Finds the finished runs of a plan whose weights have to be made again."""

import platform
from collections import defaultdict

from sqlalchemy import select

from orchestrator.driver.options import Options
from orchestrator.plan.jobs import Plan
from orchestrator.store.reader import Reader
from orchestrator.store.tables import jobs, runs
from workers.storage import Storage, file_at


def runs_to_rebuild(plan: Plan, storage: Storage | None, options: Options) -> set[str]:
    """Return one run for each of the plan's weights that the storage has lost.

    Weights that were pruned, were never kept or lie elsewhere are not lost, and count only with
    `--rebuild-weights`. Nor are those that another node wrote to its own default storage.
    """
    if storage is None or options.rebuild_weights is False:
        return set()
    host = jobs.c.provenance["host"].as_string().label("host")
    query = select(runs.c.id, runs.c.weights, runs.c.weights_id, jobs.c.device, host)
    done = Reader(options.db).rows(query.join(jobs).where(jobs.c.status == "done"))
    rows, files = {row.id: row for row in done}, defaultdict(set)
    for row in done:
        if row.weights:
            files[row.weights_id, row.device].add(file_at(row.weights))
    wanted: dict[tuple[str, str], str] = {}
    for run in plan.runs:
        if (row := rows.get(run.job.id)) and (run.job.training or run.job.conversion):
            was_here = (
                row.weights
                and row.weights == storage.location(*file_at(row.weights))
                and row.device == run.hardware.device
                and (options.storage or row.host == platform.node())
            )
            if was_here or options.rebuild_weights:
                wanted.setdefault((row.weights_id, row.device), row.id)
    present = storage.files_of({job_id for key in wanted for job_id, _ in files[key]})
    return {run_id for key, run_id in wanted.items() if not files[key] & present.keys()}

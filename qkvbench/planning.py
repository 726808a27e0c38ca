"""What `plan` prints."""

from collections import Counter

from orchestrator.driver import jobs_left
from orchestrator.plan import Plan
from orchestrator.store.connection import EmptyStoreError
from orchestrator.store.reader import Reader


def plan_records(plan: Plan, db: str) -> tuple[list[dict[str, object]], str]:
    """A row for each variant, scale and task, and a line that sums them up."""
    try:
        left = jobs_left(plan, Reader(db).statuses())
    except EmptyStoreError:
        left = plan.job_ids
    jobs = Counter(id(run.entry) for run in plan.runs)
    waiting = Counter(id(run.entry) for run in plan.runs if run.job.id in left)
    records: list[dict[str, object]] = []
    for entry in plan.entries:
        layout, shape = entry.model.cache_layout(), entry.model.shape
        records.append(
            {
                "variant": entry.variant,
                "scale": entry.scale,
                "task": entry.task,
                "parameters": entry.costs.parameters,
                "macs": entry.costs.forward_macs,
                "cache_bytes_per_token": layout.bytes_per_token(),
                "cache_bytes": layout.stored_bytes(shape.context),
                "cache_read_bytes": layout.read_bytes(shape.context),
                "state_bytes": layout.state_bytes(),
                "ffn": shape.ffn,
                "jobs": jobs[id(entry)],
                "jobs_left": waiting[id(entry)],
                "layers": entry.pattern,
            }
        )
    runs, rounds = {run.job.id for run in plan.runs}, {each.job.id for each in plan.rounds}
    summary = (
        f"Left to run on {plan.hardware.name}: {len(runs & left)} of {len(runs)} training jobs, "
        f"{len(rounds & left)} of {len(rounds)} timing jobs."
    )
    return records, summary

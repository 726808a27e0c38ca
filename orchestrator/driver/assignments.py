"""Gives a plan's jobs their placement, and decides their order."""

from collections.abc import Collection

from orchestrator.executors import Assignment, Capacity
from orchestrator.plan.jobs import Plan
from orchestrator.pricing.placement import Placer
from workers.spec.jobs import Placement
from workers.storage import Storage

SCORING_PASSES = 100  # a rough figure for a released model, which only orders the jobs


def runs(
    plan: Plan, wanted: Collection[str], capacity: Capacity, storage: Storage | None
) -> list[Assignment]:
    """Return the wanted runs, longest first, so that no long one runs alone at the end."""
    left = list({run.job.id: run for run in plan.runs if run.job.id in wanted}.values())
    placer = Placer.of(plan, capacity)
    jobs = len(plan.jobs if plan.is_search else left)  # a search's rounds overlap
    assignments, by_entry = [], dict[int, tuple[Placement, int]]()
    for run in left:
        entry, training = run.entry, run.job.training
        if id(entry) not in by_entry:
            placement = placer.place(entry.setting, run.hardware, training, jobs)
            by_entry[id(entry)] = placement, entry.costs.forward_macs
        placement, macs = by_entry[id(entry)]
        passes = training.recipe.steps * training.recipe.batch if training else SCORING_PASSES
        cost = macs * passes / placement.ranks
        assignments.append(
            Assignment(run.job, placement, entry.setting.resources, cost, run.inputs, storage)
        )
    return sorted(assignments, key=lambda each: -each.cost)


def timing(plan: Plan, wanted: Collection[str]) -> list[Assignment]:
    timings = {each.job.id: each for each in plan.timings if each.job.id in wanted}
    return [
        Assignment(
            each.job,
            Placement(device=each.job.hardware.device, threads=each.job.hardware.threads),
            each.resources,
            sum(entry.costs.parameters for entry in each.entries),
        )
        for each in timings.values()
    ]

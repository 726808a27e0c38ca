"""Warns of the jobs that, by the estimates, cannot fit their device. `plan` and `run` both ask."""

from collections.abc import Collection, Iterator
from itertools import product

from orchestrator.analysis.display import listed
from orchestrator.executors import Capacity
from orchestrator.plan.jobs import Plan
from orchestrator.plan.runs import PlannedRun
from orchestrator.plan.timings import PlannedTiming
from orchestrator.pricing.memory import (
    USABLE,
    decoding_bytes,
    scoring_bytes,
    training_bytes,
    training_fits,
)
from orchestrator.pricing.placement import Placer
from workers.spec.jobs import Placement, TrainJob


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def layout_in_words(job: TrainJob, placement: Placement) -> str:
    parts = [f"micro-batch {placement.micro_batch_of(job)}"]
    if placement.ranks > 1:
        parts.append(f"{placement.ranks} {'sharded ranks' if placement.shard else 'ranks'}")
    return ", ".join([*parts, "recomputed"] if placement.recompute else parts)


def _unfit_run(run: PlannedRun, placer: Placer) -> str | None:
    setting, job, hardware = run.entry.setting, run.job, run.hardware
    if not (hardware.memory and setting.has_known_size):
        return None
    placement = placer.place(setting, hardware, job.training)
    share = placer.memory(setting, hardware)
    usable, training = USABLE * share, job.training
    if training and not training_fits(training, placement, usable):
        needed = training_bytes(training, placement)
        need = f"a rank needs about {_gigabytes(needed)} ({layout_in_words(training, placement)})"
        can_shard = placement.device == "cuda" and not job.released
        ways = {
            "drop `train.micro_batch`": placement.micro_batch_of(job) > 1,
            "drop `resources.recompute: false`": not placement.recompute,
            "drop `resources.shard: false`": placement.ranks > 1 and not placement.shard,
            "shard it over more GPUs with `resources.gpus`": can_shard,
        }
    elif (needed := scoring_bytes(job, placement)) > usable:
        work = "converting and scoring" if job.conversion else "scoring"
        need = f"{work} it needs about {_gigabytes(needed)}"
        ways = {
            "drop `train.micro_batch`": bool(setting.train.micro_batch),
            "set `train.precision: bfloat16`": job.dtype == "float32",
            "shorten the context": True,
        }
    else:
        return None
    ways["give each job more of the device"] = share < hardware.memory
    way_out = ", or ".join([*filter(ways.get, ways), "use a device with more memory"])
    return f"{need}, and can count on {_gigabytes(usable)} of {hardware.name}; {way_out}"


def _unfit_cells(timing: PlannedTiming) -> Iterator[str]:
    job, hardware, scale = timing.job, timing.job.hardware, timing.entries[0].setting.scale

    def needs(context: int, batch: int) -> dict[str, int]:
        cell = context, batch, hardware.device, job.dtype
        return {entry.variant: decoding_bytes(entry.model, *cell) for entry in timing.entries}

    if job.memory and job.memory > USABLE * hardware.memory:
        yield (
            f"at scale {scale}, decode.memory is {_gigabytes(job.memory)}, and only "
            f"{_gigabytes(USABLE * hardware.memory)} of {hardware.name} can be used; lower it"
        )
    for context, batch in () if job.memory else product(job.contexts, job.batches):
        sizes = needs(context, batch)
        if unfit := [variant for variant, size in sizes.items() if size > hardware.memory]:
            halves = (batch >> halvings for halvings in range(1, batch.bit_length()))
            most = next(
                (n for n in halves if max(needs(context, n).values()) <= hardware.memory), 0
            )
            yield (
                f"at scale {scale}, context {context:,} and batch {batch}, {listed(unfit)} "
                f"cannot be timed: that needs up to {_gigabytes(max(sizes.values()))}, and "
                f"{hardware.name} has {_gigabytes(hardware.memory)}; "
                + (f"a batch of {most} fits" if most else "shorten the context")
            )


def memory_warnings(plan: Plan, left: Collection[str], capacity: Capacity) -> Iterator[str]:
    """Yield the warnings for the jobs that are `left`, and for those that may come later."""
    placer, warned = Placer.of(plan, capacity), set()
    searching = {id(each.entry) for each, search in plan.searches.items() if search.is_open}
    one_of_each = {
        (id(run.entry), run.task): run
        for run in plan.expected_runs
        if run.job.id in left or not run.is_known or id(run.entry) in searching
    }
    for run in one_of_each.values():
        if id(run.entry) not in warned and (problem := _unfit_run(run, placer)):
            warned.add(id(run.entry))
            yield f"{run.entry.variant}, {run.task}, {run.entry.setting.scale}: {problem}"
    for timing in plan.timings:
        if timing.job.id in left and timing.job.hardware.memory:
            yield from _unfit_cells(timing)

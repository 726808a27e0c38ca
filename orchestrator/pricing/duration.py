"""Estimates how long a job takes, from its arithmetic and its device's ceilings.

`python -m benchmarks.pricing` compares the estimates with real runs on a CPU.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from orchestrator.pricing.devices import Speed
from orchestrator.pricing.memory import logits_of_example
from workers.model.activations import activations
from workers.model.costs import costs, timed_batch
from workers.spec.base import ELEMENT_BYTES
from workers.spec.jobs import Placement, TimingJob, TrainJob

GPU_UTILISATION = 0.4  # of the data sheet's FLOP/s; it is our target, and was never measured
GPU_PASSES = 8  # how often a kept activation is read or written, forward and back
GPU_LAUNCH_SECONDS = 20e-6  # of one operation of the forward pass, with its backward ones
BLOCK_OPERATIONS = 15  # beside those of the mixer
COMPILE_SECONDS, START_SECONDS = 120, {"cpu": 1, "cuda": 10}
# On a CPU, the cost of each kind of work in the FLOPs of a large product that take as long.
# They were fitted to the steps of 17 models, none of which the benchmark uses.
CPU_COSTS = {"matrix": 1.0, "mixing": 1.35, "muon": 1.4, "kept": 105.0}
CPU_SERIAL_COSTS = {"operation": 5.8e6, "weight": 700.0}
THREAD_EXPONENT = 0.67  # two threads are 2^0.67 times as fast as one; more were never tried
SHARED_SLOWDOWN = 1.2  # of a job beside which others use the same memory
INSPECTED_TOKENS = 8192
EVALUATION_SHARE = 0.55  # of a training token's time, for a token that is only scored
TIMING_START_SECONDS = 10.0
CURVE_SHARE = 0.05  # the validation passes of the curve, as a share of the trained tokens


def training_flops(job: TrainJob) -> float:
    """Count as papers do: three passes, with no discount for the mask and no recomputation."""
    return 6.0 * costs(job.model).forward_macs * job.tokens / job.model.shape.context


@dataclass(frozen=True)
class StepWork:
    """What one rank does in one optimiser step."""

    matrix: float
    """The FLOPs of linear layers."""
    mixing: float
    """The FLOPs of attention, or of what takes its place."""
    muon: float
    kept: float
    """The bytes of activations and logits."""
    operation: float
    """The calls of torch in forward passes."""
    weight: float

    @classmethod
    def of(cls, job: TrainJob, placement: Placement) -> Self:
        shape, counted = job.model.shape, costs(job.model)
        examples = math.ceil(job.recipe.batch / placement.ranks)
        passes = math.ceil(examples / placement.micro_batch_of(job))
        filled = examples * job.data.example_tokens(shape.context) / shape.context
        blocks = activations(job.model, job.dtype, bool(job.recipe.dropout))
        logits = 4 * logits_of_example(job)
        # A recovery also runs the released model, and saves as much on its frozen weights.
        repeats = 4 / 3 if placement.recompute else 1
        hidden = max(0, counted.matrix_entries - shape.vocab * shape.width)
        return cls(
            matrix=6 * repeats * filled * counted.matrix_macs,
            mixing=6 * repeats * filled * (counted.forward_macs - counted.matrix_macs),
            muon=25.0 * shape.width * hidden if job.recipe.name == "modern" else 0,
            kept=filled * (repeats * sum(each.saved_bytes for each in blocks) + logits),
            operation=repeats * passes * sum(BLOCK_OPERATIONS + each.operations for each in blocks),
            weight=counted.parameters,
        )


def _seconds(work: StepWork, placement: Placement, speed: Speed) -> float:
    if placement.device == "cuda":
        return max(
            (work.matrix + work.mixing + work.muon) / (GPU_UTILISATION * speed.flops_per_second),
            GPU_PASSES * work.kept / speed.bytes_per_second,
            GPU_LAUNCH_SECONDS * work.operation,
        )
    divisible, serial = (
        sum(cost * getattr(work, kind) for kind, cost in each.items())
        for each in (CPU_COSTS, CPU_SERIAL_COSTS)
    )
    flops: float = serial + divisible / placement.threads**THREAD_EXPONENT
    return flops / speed.flops_per_second * (SHARED_SLOWDOWN if placement.shared else 1)


def step_seconds(job: TrainJob, placement: Placement, speed: Speed) -> float:
    return _seconds(StepWork.of(job, placement), placement, speed)


def job_seconds(job: TrainJob, placement: Placement, speed: Speed, scored_tokens: float) -> float:
    """Add to a job's steps its start, its curve and its scoring, which one rank does alone."""
    work, steps = StepWork.of(job, placement), job.recipe.steps
    passes = _seconds(replace(work, muon=0, weight=0), placement, speed) * placement.ranks
    scored_share = CURVE_SHARE + (scored_tokens + INSPECTED_TOKENS) / job.tokens
    compiles = placement.compiles(job, costs(job.model).forward_macs)
    start = COMPILE_SECONDS if compiles else START_SECONDS[placement.device]
    a_step = _seconds(work, placement, speed) + EVALUATION_SHARE * scored_share * passes
    return start + steps * a_step


def timing_seconds(job: TimingJob, speed: Speed) -> float:
    """Each turn builds the model, fills its cache, and times at least a tenth of a second."""
    rate, seconds = speed.flops_per_second * job.hardware.threads, TIMING_START_SECONDS
    # Few machines are so quiet that the intervals are narrow before the last turn.
    turns = max(job.turns, job.max_turns) if job.within and job.turns > 1 else job.turns
    for model, context, asked in product(job.models, job.contexts, job.batches):
        batch = timed_batch(job, model, context, asked)
        element, counted = ELEMENT_BYTES[job.dtype], costs(model)
        cache = batch * model.cache_layout().stored_bytes(context, element)
        held = element * counted.parameters + cache
        seconds += (turns + 1) * (0.12 + 30 * held / speed.bytes_per_second)
        if job.prefill:
            prefill = 2 * batch * context * counted.decode_macs(max(1, context // 2))
            seconds += (1 + min(3, job.turns)) * prefill / (0.5 * rate)
    return seconds

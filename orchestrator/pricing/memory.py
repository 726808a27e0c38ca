"""Estimates the memory that one rank needs, and chooses how to make a job fit its device."""

import math
from collections.abc import Iterator
from itertools import product

from workers.model.activations import activations
from workers.model.costs import costs
from workers.spec.base import ELEMENT_BYTES, DeviceKind, Dtype
from workers.spec.jobs import Placement, RunJob, TrainJob
from workers.spec.model import ModelSpec
from workers.spec.resources import Resources
from workers.tasks.language import MAX_LOGITS

USABLE = 0.9  # of a device's memory; the rest is for the allocator's waste and the estimate's error
# Python with torch and the kernels, or CUDA's context with its libraries.
PROCESS_BYTES = {"cpu": 520e6, "cuda": 1e9}
HEAP_WASTE = {"cpu": 1.3, "cuda": 1.0}  # what the system's allocator holds for each byte in use
EFFICIENT_TOKENS = {"cpu": 1024, "cuda": 8192}  # a smaller pass leaves the device partly idle


def _trained_parameters(job: TrainJob) -> int:
    """A recovery trains only the mixers."""
    shape, parameters = job.model.shape, costs(job.model).parameters
    if not job.start:
        return parameters
    return costs(job.model).matrix_entries - shape.width * (
        shape.vocab + shape.layers * shape.ffn * (3 if shape.style == "llama" else 2)
    )


def _state_bytes(job: TrainJob, placement: Placement) -> tuple[float, float]:
    """Return the bytes of the weights with the optimisers' state, and those of the gradients."""
    shape, trained = job.model.shape, _trained_parameters(job)
    outside_blocks = min(trained, shape.width * (shape.vocab + shape.context))
    by_muon = trained - outside_blocks if job.recipe.name == "modern" else 0
    state, gradients = 12.0 * trained - 4 * by_muon, 4.0 * trained
    if job.start:
        state += ELEMENT_BYTES[job.dtype] * costs(job.model).parameters
    if placement.ranks == 1:
        return state, gradients
    if not placement.shard:
        return state + gradients, gradients  # DDP exchanges copies of them
    # Two blocks and all that lies outside the blocks are gathered at once, with their gradients.
    gathered = outside_blocks + 2 * (trained - outside_blocks) / shape.layers
    return state / placement.ranks + 8 * gathered, gradients / placement.ranks


def _bytes_a_logit(job: TrainJob, placement: Placement) -> int:
    if job.start:
        return 24  # two models' logits, their logarithms, and the gradients
    fused_on_cpu = (placement.device, job.dtype, job.data.kind) == ("cpu", "float32", "language")
    return 4 if fused_on_cpu or placement.compiles(job, costs(job.model).forward_macs) else 12


def _pass_bytes(job: TrainJob, placement: Placement) -> float:
    """Return what a micro-batch holds when its backward pass starts."""
    shape = job.model.shape
    blocks = [e.saved_bytes for e in activations(job.model, job.dtype, bool(job.recipe.dropout))]
    kept = sum(blocks)
    if placement.recompute:
        kept = len(blocks) * shape.context * shape.width * 4 + max(blocks)
    logits = shape.vocab * (shape.context if job.data.kind in ("language", "translation") else 1)
    # The gradients inside one block come once those of the logits are gone.
    passing = max(max(blocks) / 2, logits * _bytes_a_logit(job, placement))
    examples = min(placement.micro_batch_of(job), math.ceil(job.recipe.batch / placement.ranks))
    halved = 2 * _trained_parameters(job) * (job.dtype == "bfloat16") * (not placement.recompute)
    return halved + examples * (kept + passing)


def training_bytes(job: TrainJob, placement: Placement) -> int:
    """Return the peak memory of one rank's process."""
    shape, micro_batch = job.model.shape, placement.micro_batch_of(job)
    state, gradients = _state_bytes(job, placement)
    in_pass = _pass_bytes(job, placement)
    if micro_batch * placement.ranks < job.recipe.batch:  # the gradients of earlier passes stay
        in_pass += gradients
    scoring = 8 * min(MAX_LOGITS, micro_batch * shape.context * shape.vocab)
    peak = state + HEAP_WASTE[placement.device] * max(in_pass, gradients + scoring)
    if placement.shard:  # rank 0 scores the whole model
        peak = max(peak, 4 * costs(job.model).parameters + scoring)
    return round(PROCESS_BYTES[placement.device] + peak)


def decoding_bytes(
    model: ModelSpec, context: int, batch: int, device: DeviceKind, dtype: Dtype
) -> int:
    """Return the memory of a timed cell. Its weights are made in float32, before the cache."""
    element, weights = ELEMENT_BYTES[dtype], costs(model).parameters_at(context)
    cache = batch * model.cache_layout().stored_bytes(context, element)
    return round(PROCESS_BYTES[device] + max(4 * weights, element * weights + cache))


def _is_far_below(job: TrainJob, placement: Placement, memory: float) -> bool:
    """Return whether any mixer would fit, which saves the second that tracing one takes."""
    shape = job.model.shape
    a_token = shape.layers * (1000 * shape.width + 16 * (shape.ffn + shape.heads * shape.context))
    tokens = placement.micro_batch_of(job) * shape.context
    most = 32 * costs(job.model).parameters + tokens * (a_token + 32 * shape.vocab)
    return PROCESS_BYTES[placement.device] + most < memory


def _choices(job: TrainJob, asked: Placement, resources: Resources) -> Iterator[Placement]:
    """Yield the ways to run a job that its suite allows, from the fastest to the smallest.

    A smaller micro-batch costs least while it keeps the device busy. Sharding costs traffic, and
    recomputing a third more arithmetic.
    """
    sizes = [asked.micro_batch_of(job)]
    while sizes[-1] > 1 and not asked.micro_batch:
        sizes.append(sizes[-1] // 2)
    least = min(sizes[0], EFFICIENT_TOKENS[asked.device] / job.model.shape.context)
    shards = [resources.shard] if resources.shard is not None else [False, True]
    recomputes = [resources.recompute] if resources.recompute is not None else [False, True]
    for own in ([n for n in sizes if n >= least], [n for n in sizes if n < least]):
        for recompute, shard, size in product(recomputes, shards, own):
            yield asked.replace(
                micro_batch=asked.micro_batch if size == sizes[0] else size,
                shard=shard and asked.ranks > 1,
                recompute=recompute,
            )


def fitted(job: TrainJob, asked: Placement, resources: Resources, memory: float) -> Placement:
    """Return the fastest placement that fits a rank's memory, or else the smallest."""
    choices, usable = list(_choices(job, asked, resources)), USABLE * memory
    if not memory or _is_far_below(job, choices[0], usable):
        return choices[0]
    return next((each for each in choices if training_bytes(job, each) <= usable), choices[-1])


def after_out_of_memory(
    job: RunJob, failed: Placement, resources: Resources
) -> tuple[Placement, str] | None:
    """Return a placement that needs less memory and what it changes, if there is one."""
    own = job.training.recipe.batch / failed.ranks if job.training else math.inf
    if half := math.ceil(min(failed.micro_batch_of(job), own)) // 2:
        return failed.replace(micro_batch=half), f"a micro-batch of {half}"
    if job.training and failed.ranks > 1 and resources.shard is None and not failed.shard:
        return failed.replace(shard=True), "to shard the model"
    if job.training and resources.recompute is None and not failed.recompute:
        return failed.replace(recompute=True), "to recompute activations"
    return None

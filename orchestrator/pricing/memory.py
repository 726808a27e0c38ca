"""Estimates the memory that one rank needs, and chooses how to make a job fit its device."""

import math
from collections.abc import Iterator
from itertools import product

from orchestrator.resolution.scored_data import longest_context
from workers.backends.logits import block_tokens
from workers.model.activations import activations
from workers.model.costs import costs
from workers.spec.base import ELEMENT_BYTES, DeviceKind, Dtype
from workers.spec.jobs import BALANCE_WINDOW, Placement, RunJob, TrainJob
from workers.spec.model import ModelSpec
from workers.spec.resources import Resources
from workers.spec.shape import Shape

USABLE = 0.9  # of a device's memory; the rest is for the allocator's waste and the estimate's error
# Python with torch and the kernels, or CUDA's context with its libraries.
PROCESS_BYTES = {"cpu": 520e6, "cuda": 1e9}
HEAP_WASTE = {"cpu": 1.3, "cuda": 1.0}  # what the system's allocator holds for each byte in use
BYTES_A_LOGIT = {"scored": 12, "compared": 24, "differentiated": 32}  # with all of its copies
EFFICIENT_TOKENS = {"cpu": 1024, "cuda": 8192}  # a smaller pass leaves the device partly idle


def _trained_parameters(job: TrainJob) -> int:
    """A recovery trains only the mixers."""
    shape, parameters = job.model.shape, costs(job.model).parameters
    if not job.start:
        return parameters
    ffn = shape.layers * shape.ffn * (3 if shape.style == "llama" else 2)
    return costs(job.model).matrix_entries - shape.width * (shape.vocab + ffn)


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


def logits_of_example(job: TrainJob) -> int:
    shape = job.model.shape
    return shape.vocab * (shape.context if job.data.kind in ("language", "translation") else 1)


def _block_bytes(shape: Shape, placement: Placement, tokens: int, use: str) -> int:
    """Return the memory of the logits that are held at once, except in training from scratch."""
    held = min(tokens, block_tokens(shape.vocab, placement.device))
    return BYTES_A_LOGIT[use] * held * shape.vocab


def _frozen_head_bytes(job: RunJob, placement: Placement) -> int:
    """Return what calibration and recovery need for their loss, which is in float32."""
    shape = job.model.shape
    widened = 0 if job.dtype == "float32" else 4 * shape.vocab * shape.width
    return widened + _block_bytes(shape, placement, shape.context, "differentiated")


def _bytes_a_logit(job: TrainJob, placement: Placement) -> int:
    fused_on_cpu = (placement.device, job.dtype, job.data.kind) == ("cpu", "float32", "language")
    return 4 if fused_on_cpu or placement.compiles(job, costs(job.model).forward_macs) else 12


def _pass_bytes(job: TrainJob, placement: Placement) -> float:
    """Return what a micro-batch holds when its backward pass starts."""
    shape = job.model.shape
    blocks = [e.saved_bytes for e in activations(job.model, job.dtype, bool(job.recipe.dropout))]
    kept = sum(blocks)
    if placement.recompute:
        kept = len(blocks) * shape.context * shape.width * 4 + max(blocks)
    examples = min(placement.micro_batch_of(job), math.ceil(job.recipe.batch / placement.ranks))
    logits = examples * logits_of_example(job) * _bytes_a_logit(job, placement)
    loss = _frozen_head_bytes(job, placement) if job.start else logits
    # The gradients inside one block come once those of the logits are gone.
    passing = max(examples * max(blocks) / 2, loss)
    keeps_halves = job.dtype == "bfloat16" and not placement.recompute
    return examples * kept + passing + (2 * _trained_parameters(job) if keeps_halves else 0)


def training_bytes(job: TrainJob, placement: Placement) -> int:
    """Return the peak memory of one rank's process."""
    shape, micro_batch = job.model.shape, placement.micro_batch_of(job)
    state, gradients = _state_bytes(job, placement)
    in_pass = _pass_bytes(job, placement)
    if micro_batch * placement.ranks < job.recipe.batch:  # the gradients of earlier passes stay
        in_pass += gradients
    scoring = _block_bytes(shape, placement, micro_batch * shape.context, "scored")
    peak = state + HEAP_WASTE[placement.device] * max(in_pass, gradients + scoring)
    if placement.shard:  # rank 0 scores the whole model
        peak = max(peak, 4 * costs(job.model).parameters + scoring)
    return round(PROCESS_BYTES[placement.device] + peak)


def scoring_bytes(job: RunJob, placement: Placement) -> int:
    """Return the peak memory of a run apart from its training: converting and scoring a model."""
    shape, element = job.model.shape, ELEMENT_BYTES[job.dtype]
    weights = (element if job.released else 4) * costs(job.model).parameters
    longest = longest_context(job.data, job.context)
    tokens = max(longest, placement.micro_batch_of(job) * shape.context)
    # With no gradients, a pass holds one block's activations, and the features of the last.
    passing: float = tokens * (element * (8 * shape.width + 3 * shape.ffn) + 12 * shape.width)
    passing += _block_bytes(shape, placement, tokens, "compared" if job.released else "scored")
    if job.model.balanced or job.calibration:  # they take a window forward and back
        a_token = element * shape.layers * (12 * shape.width + 3 * shape.ffn) + 16 * shape.vocab
        window = min(shape.context, BALANCE_WINDOW)
        if fit := job.calibration:
            window = fit.window(shape)
        passing = max(passing, window * a_token)
    if job.conversion and not job.model.balanced:  # calibration takes one window forward and back
        blocks = activations(job.conversion.released.model, job.dtype, False)
        kept = sum(each.saved_bytes for each in blocks)
        passing = max(passing, kept + _frozen_head_bytes(job, placement))
    return round(PROCESS_BYTES[placement.device] + weights + HEAP_WASTE[placement.device] * passing)


def decoding_bytes(
    model: ModelSpec, context: int, batch: int, device: DeviceKind, dtype: Dtype
) -> int:
    """Return the memory of a timed cell. Its weights are made in float32, before the cache."""
    element, weights = ELEMENT_BYTES[dtype], costs(model).parameters_at(context)
    cache = batch * model.cache_layout().stored_bytes(context, element)
    return round(PROCESS_BYTES[device] + max(4 * weights, element * weights + cache))


def training_fits(job: TrainJob, placement: Placement, memory: float) -> bool:
    """Return whether a rank fits. Where any mixer would, this spares the second of tracing one."""
    shape = job.model.shape
    a_token = shape.layers * (1000 * shape.width + 16 * (shape.ffn + shape.heads * shape.context))
    tokens = placement.micro_batch_of(job) * shape.context
    most = 32 * costs(job.model).parameters + tokens * (a_token + 32 * shape.vocab)
    is_far_below = PROCESS_BYTES[placement.device] + most < memory
    return is_far_below or training_bytes(job, placement) <= memory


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
    choices, usable = list(_choices(job, asked, resources)), USABLE * memory or math.inf
    return next((each for each in choices if training_fits(job, each, usable)), choices[-1])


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

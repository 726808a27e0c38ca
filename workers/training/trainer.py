"""A model with its task and its optimisers. It takes one training step at a time."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from workers.backends.native import autocast
from workers.data.arrays import Arrays
from workers.devices.hardware import keep_freed_memory, require_c_compiler
from workers.model.blocks import Stack
from workers.model.costs import costs
from workers.model.weights import derive_seed, job_model, restore_trained
from workers.scoring.scorer import Scorer
from workers.spec.jobs import Placement, TrainJob
from workers.tasks.base import Batch, Task, in_batches
from workers.tasks.registry import make_task
from workers.training.checkpoints import Checkpoint
from workers.training.optimisers import Optimisers, recovery_step_sizes
from workers.training.ranks import Ranks, whole

T = TypeVar("T")


@dataclass(frozen=True)
class Recovery:
    """A converted model with the task that distils it, in place of a new model."""

    model: Stack
    task: Task


class _Objective(nn.Module):
    """Computes the whole loss in one `forward`, as both DDP and FSDP require."""

    def __init__(self, model: Stack, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss to differentiate, and the task's loss alone."""
        with self.model.auxiliary_losses() as auxiliary:
            loss = self.task.loss(self.model, batch)
        return sum(auxiliary, loss), loss.detach()

    def evaluate(self, work: Callable[[], None]) -> None:
        """Run `work`. FSDP gathers the weights outside the blocks for this, as for `forward`."""
        work()


class Trainer:
    def __init__(
        self,
        job: TrainJob,
        placement: Placement,
        arrays: Arrays | None,
        recovery: Recovery | None = None,
    ) -> None:
        self.job, self.device = job, placement.device
        if self.device == "cpu":
            keep_freed_memory()
        recipe, context = job.recipe, job.model.shape.context
        self.task: Task = (
            recovery.task if recovery else make_task(job.data, arrays, context, job.seed)
        )
        self.model = recovery.model if recovery else job_model(job, self.task.longest_context)
        for stack in (each for each in self.model.modules() if isinstance(each, Stack)):
            stack.recomputes = placement.recompute
        self.micro_batch, self.ranks = placement.micro_batch_of(job), Ranks(placement)
        if placement.compiles(job, costs(job.model).forward_macs):
            self._compile()
        self._objective = self.ranks.wrap(_Objective(self.model, self.task))
        self.scorer = Scorer(self.model, self.task, recipe.dtype, self.micro_batch)
        sizes = recovery_step_sizes(self.model, self._first_loss) if recovery else None
        self.optimisers = Optimisers(self.model, recipe, sizes)
        self.macs_per_token = 3 * costs(job.model).forward_macs / context  # forward and backward

    @property
    def evaluates(self) -> bool:
        """Whether this rank evaluates and saves. A sharded model needs all its ranks for that."""
        return self.ranks.rank == 0 or self.ranks.sharded

    def evaluated(self, work: Callable[[Scorer], T]) -> T:
        if not self.ranks.sharded:
            return work(self.scorer)
        objective: Any = self._objective  # FSDP has added to its class
        found: list[T] = []
        with torch.no_grad():
            objective.evaluate(lambda: found.append(work(self.scorer)))
        objective.reshard()
        return found[0]

    def _first_loss(self) -> float:
        with autocast(self.model.device, self.job.dtype):
            example = tuple(x.to(self.device) for x in self.task.batch(0, 1))
            return self.task.loss(self.model, example).item()

    def _compile(self) -> None:
        """Compile block by block, so that equal blocks are compiled once."""
        if self.device == "cuda":
            require_c_compiler()
        torch.compiler.reset()
        for block in self.model.blocks:
            block.compile(dynamic=False)
        self.task.compile()

    def step(self, step: int) -> Tensor:
        """Take one step, and return its loss and gradient norm without waiting for the device."""
        job, model, task = self.job, self.model, self.task
        rank, world = self.ranks.rank, self.ranks.world
        # Like the batch, the random state is a function of the step, so a checkpoint needs neither.
        seed = torch.default_generator.manual_seed if self.device == "cpu" else torch.manual_seed
        seed(derive_seed(job.seed, "dropout", step) + rank)  # `torch.manual_seed` is slow.
        for mixer in model.mixers:
            mixer.begin_step(step / job.recipe.steps)
        batch = task.batch(step, job.recipe.batch)
        total, weight = torch.zeros((), device=self.device), task.weight(batch)
        own = in_batches(tuple(x[rank::world] for x in batch), self.micro_batch)
        parts = [(part, task.weight(part) / weight) for part in own]
        # Sharded ranks exchange weights in every pass, so one with fewer passes adds an idle one.
        if self.ranks.sharded and len(parts) < math.ceil(len(batch[0]) / world / self.micro_batch):
            parts.append((parts[-1][0], 0.0))
        for number, (part, share) in enumerate(parts, 1):
            with self.ranks.accumulating(self._objective, last=number == len(parts)):
                with autocast(model.device, job.recipe.dtype):
                    objective, loss = self._objective(
                        tuple(x.to(self.device, non_blocking=True) for x in part)
                    )
                torch.autograd.backward(objective * (share * world))  # DDP takes the mean
            total += loss * share
        norm = self.optimisers.step(job.recipe.learning_rate(job.lr, step))
        return torch.stack((self.ranks.sum(total), norm))

    def weights(self) -> dict[str, Tensor]:
        """Return the model's state. A recovery leaves out the released weights, which it keeps."""
        parameters = self.model.named_parameters() if self.job.start else ()
        frozen = {name for name, each in parameters if not each.requires_grad}
        return {name: each for name, each in self.model.state_dict().items() if name not in frozen}

    def state(self) -> dict[str, Tensor]:
        weights = {f"model.{name}": each for name, each in self.weights().items()}
        return weights | self.optimisers.state()

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, weight in self.weights().items():
            checkpoint.fill(f"model.{name}", weight)
        self.optimisers.restore(checkpoint)

    def finish(self) -> None:
        """Free the optimisers. Rank 0 replaces a sharded model with a whole one, to score it."""
        del self.optimisers, self._objective
        if not self.ranks.sharded:
            return
        weights = {}
        for name, shard in self.weights().items():
            gathered = whole(shard)
            if self.ranks.rank == 0:
                weights[name] = gathered.cpu()
        if self.ranks.rank == 0:
            model = job_model(self.job, self.task.longest_context)
            self.model = restore_trained(model, self.job, weights)
            self.scorer = replace(self.scorer, model=self.model)
            gc.collect()  # FSDP's hooks form cycles, which would keep the shards on the device
            self.model.to(self.device)

"""The one training loop."""

import math
from collections.abc import Iterator
from time import perf_counter

import torch
from torch import Tensor

from workers.costs import costs
from workers.data.arrays import Arrays
from workers.hardware import clock
from workers.inspection import SAMPLE_TOKENS, Inspection
from workers.spec.events import CurvePoint, Details, Event, Finished, Progress, TrainResult
from workers.spec.jobs import Placement, Recipe, TrainJob
from workers.tasks.base import HeldOut, Scores, in_batches
from workers.tasks.registry import make_task
from workers.timing.roofline import matrix_rate
from workers.weights import derive_seed, initial_model

CURVE_POINTS = 200
SOLVED_CHECKS = 100
PROGRESS_SECONDS = 0.5
MICRO_BATCH_TOKENS = {"cpu": 8192, "cuda": 32768}
COMPILE_MACS = 1e16  # about a minute of an H100; below it, compiling costs more than it saves
UNTIMED_STEPS = 2  # they allocate and compile
BLOWN_UP = 2.0  # times the loss of guessing uniformly


def learning_rate(recipe: Recipe, peak: float, step: int) -> float:
    if step < recipe.warmup:
        return peak * (step + 1) / recipe.warmup
    progress = (step - recipe.warmup) / max(1, recipe.steps - 1 - recipe.warmup)
    floor = recipe.final_lr_fraction
    return peak * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)


class Trainer:
    def __init__(self, job: TrainJob, placement: Placement, arrays: Arrays | None) -> None:
        self.job, self.device = job, placement.device
        recipe, context = job.recipe, job.model.shape.context
        self.task = make_task(job.data, arrays, context, job.seed)
        self.model = initial_model(
            job.model, job.seed, recipe.dropout, self.task.longest_context
        ).to(self.device)
        self.micro_batch = placement.micro_batch or max(
            1, min(recipe.batch, MICRO_BATCH_TOKENS[self.device] // context)
        )
        weights = list(self.model.parameters())
        groups = [
            {"params": [w for w in weights if w.ndim >= 2], "weight_decay": recipe.weight_decay},
            {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, job.lr, recipe.betas, fused=True)
        self.macs_per_token = 3 * costs(job.model).forward_macs / context  # forward and backward
        long_on_gpu = self.device == "cuda" and self.macs_per_token * job.tokens > COMPILE_MACS
        worthwhile = long_on_gpu and self.task.fills_context  # or each length would compile anew
        if worthwhile if placement.compile is None else placement.compile:
            self._compile()

    def _compile(self) -> None:
        """Block by block, so that equal layers are compiled once."""
        torch.compiler.reset()
        for block in self.model.blocks:
            block.compile(dynamic=False)
        self.task.compile()

    def precision(self) -> torch.autocast:
        """Weights and optimiser stay in float32; bfloat16 is for the arithmetic."""
        return torch.autocast(self.device, torch.bfloat16, self.job.recipe.dtype == "bfloat16")

    def step(self, step: int) -> Tensor:
        """One optimiser step. Returns its loss and gradient norm without waiting for the device."""
        job, model, task = self.job, self.model, self.task
        if job.recipe.dropout:
            torch.manual_seed(derive_seed(job.seed, "dropout", step))
        for mixer in model.mixers:
            mixer.begin_step(step / job.recipe.steps)
        batch = task.batch(step, job.recipe.batch)
        total, whole = torch.zeros((), device=self.device), task.weight(batch)
        for part in in_batches(batch, self.micro_batch):
            share, model.auxiliary_losses = task.weight(part) / whole, []
            with self.precision():
                loss = task.loss(model, tuple(x.to(self.device, non_blocking=True) for x in part))
            torch.autograd.backward(sum(model.auxiliary_losses, loss) * share)
            total += loss.detach() * share
        model.auxiliary_losses = None
        norm = torch.nn.utils.clip_grad_norm_(
            model.parameters(), job.recipe.clip or math.inf, foreach=True
        )
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate(job.recipe, job.lr, step)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return torch.stack((total, norm))

    @torch.no_grad()
    def evaluate(self, split: HeldOut) -> Scores:
        with self.precision(), torch.compiler.set_stance("force_eager"):
            scores = self.task.evaluate(self.model.eval(), split, self.micro_batch)
        self.model.train()
        return scores

    def inspect(self) -> Inspection:
        """On the first examples of the validation split, in float32."""
        size = max(1, SAMPLE_TOKENS // self.job.model.shape.context)
        sample = tuple(x.to(self.device) for x in next(self.task.held_out("validation", size)))
        with torch.compiler.set_stance("force_eager"):
            inspection = Inspection(
                self.model.eval(), lambda: self.task.predict(self.model, sample)
            )
        self.model.train()
        return inspection


def train(job: TrainJob, placement: Placement, arrays: Arrays | None) -> Iterator[Event]:
    trainer = Trainer(job, placement, arrays)
    untrained, steps = trainer.inspect(), job.recipe.steps
    interval, check = math.ceil(steps / CURVE_POINTS), max(5, steps // SOLVED_CHECKS)
    recent: list[Tensor] = []
    solved = None
    started = reported = perf_counter()
    for done in range(1, steps + 1):
        recent.append(trainer.step(done - 1))
        if done == UNTIMED_STEPS:
            started = clock(placement.device)
        if done % interval == 0 or done == steps:
            loss, norm = torch.stack(recent).mean(0).tolist()
            recent.clear()
            if not math.isfinite(loss + norm):
                yield Finished("diverged", error=f"loss {loss:g}, gradient {norm:g} by step {done}")
                return
            yield CurvePoint(done, loss, norm, learning_rate(job.recipe, job.lr, done - 1))
        if trainer.task.solved_at and not solved and (done % check == 0 or done == steps):
            paused = clock(placement.device)
            solved = (
                done if trainer.evaluate("validation").accuracy >= trainer.task.solved_at else None
            )
            started += clock(placement.device) - paused
        if perf_counter() - reported > PROGRESS_SECONDS:
            reported = perf_counter()
            yield Progress(done / steps)
    timed_tokens = job.tokens * (steps - UNTIMED_STEPS) / steps
    speed = timed_tokens / (clock(placement.device) - started) if timed_tokens > 0 else None
    yield _evaluate(trainer, placement, speed, solved, untrained)


def _evaluate(
    trainer: Trainer,
    placement: Placement,
    tokens_per_second: float | None,
    solved: int | None,
    untrained: Inspection,
) -> Finished:
    job, validation = trainer.job, trainer.evaluate("validation")
    uniform = math.log(job.model.shape.vocab)
    test = trainer.evaluate("test") if validation.loss < BLOWN_UP * uniform else None
    if test is None or not test.loss < math.log(1e300):
        error = f"validation loss {validation.loss:.4g}, where guessing scores {uniform:.4g}"
        return Finished("diverged", error=error)
    utilisation = None
    if tokens_per_second and trainer.task.fills_context:
        ceiling = matrix_rate(placement.device, job.recipe.dtype)
        utilisation = 2 * trainer.macs_per_token * tokens_per_second / ceiling
    result = TrainResult(
        validation_loss=validation.loss,
        loss=test.loss,
        perplexity=test.metrics.get("perplexity"),
        bits_per_byte=test.metrics.get("bits_per_byte"),
        accuracy=test.accuracy,
        scored_tokens=test.tokens,
        train_tokens_per_second=tokens_per_second,
        train_utilisation=utilisation,
        device_shared=placement.shared,
        sequence_accuracy=test.metrics.get("sequence_accuracy"),
        steps_to_99=solved,
        bleu=test.metrics.get("bleu"),
        chance=test.metrics.get("chance"),
    )
    trained, finite = trainer.inspect(), [b for b in test.breakdowns if math.isfinite(b.value)]
    details = Details(tuple(finite), trained.beside(untrained), tuple(trained.maps.values()))
    return Finished("done", result, details=details)

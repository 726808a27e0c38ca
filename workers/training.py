"""The one training loop."""

import math
from collections.abc import Iterator
from time import perf_counter

import torch
from torch import Tensor

from workers.costs import costs
from workers.hardware import clock
from workers.spec.events import CurvePoint, Event, Finished, Progress, TrainResult
from workers.spec.jobs import Placement, Recipe, TrainJob
from workers.tasks.corpus import Corpus
from workers.tasks.language import LanguageTask
from workers.timing.roofline import matrix_rate
from workers.weights import derive_seed, initial_model

CURVE_POINTS = 200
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
    def __init__(self, job: TrainJob, placement: Placement, corpus: Corpus) -> None:
        self.job, self.device = job, placement.device
        recipe, context = job.recipe, job.model.shape.context
        self.task = LanguageTask(corpus, context, job.seed)
        self.model = initial_model(job.model, job.seed, recipe.dropout).to(self.device)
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
        self.loss = self.task.loss
        long_on_gpu = self.device == "cuda" and self.macs_per_token * job.tokens > COMPILE_MACS
        if long_on_gpu if placement.compile is None else placement.compile:
            self._compile()

    def _compile(self) -> None:
        """Block by block, so that equal layers are compiled once."""
        torch.compiler.reset()
        for block in self.model.blocks:
            block.compile(dynamic=False)
        self.loss = torch.compile(self.task.loss, dynamic=False)

    def precision(self) -> torch.autocast:
        """Weights and optimiser stay in float32; bfloat16 is for the arithmetic."""
        return torch.autocast(self.device, torch.bfloat16, self.job.recipe.dtype == "bfloat16")

    def step(self, step: int) -> Tensor:
        """One optimiser step. Returns its loss and gradient norm without waiting for the device."""
        job, model = self.job, self.model
        if job.recipe.dropout:
            torch.manual_seed(derive_seed(job.seed, "dropout", step))
        for mixer in model.mixers:
            mixer.begin_step(step / job.recipe.steps)
        batch = self.task.batch(step, job.recipe.batch).to(self.device, non_blocking=True)
        total = torch.zeros((), device=self.device)
        for windows in batch.split(self.micro_batch):
            share, inputs = len(windows) / len(batch), windows[:, :-1]
            steps = model.steps(inputs, auxiliary=True)
            with self.precision():
                loss = self.loss(model, model.hidden(inputs, steps), windows[:, 1:])
            objective = sum((extra for layer in steps for extra in layer.losses), loss)
            torch.autograd.backward(objective * share)
            total += loss.detach() * share
        norm = torch.nn.utils.clip_grad_norm_(
            model.parameters(), job.recipe.clip or math.inf, foreach=True
        )
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate(job.recipe, job.lr, step)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return torch.stack((total, norm))


def train(job: TrainJob, placement: Placement, corpus: Corpus) -> Iterator[Event]:
    trainer = Trainer(job, placement, corpus)
    steps = job.recipe.steps
    interval = math.ceil(steps / CURVE_POINTS)
    recent: list[Tensor] = []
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
        if perf_counter() - reported > PROGRESS_SECONDS:
            reported = perf_counter()
            yield Progress(done / steps)
    timed_tokens = job.tokens * (steps - UNTIMED_STEPS) / steps
    speed = timed_tokens / (clock(placement.device) - started) if timed_tokens > 0 else None
    yield _evaluate(trainer, placement, speed)


def _evaluate(trainer: Trainer, placement: Placement, tokens_per_second: float | None) -> Finished:
    job, task, model = trainer.job, trainer.task, trainer.model.eval()
    with trainer.precision(), torch.compiler.set_stance("force_eager"):
        validation = task.evaluate(model, task.corpus.validation, trainer.micro_batch)
        test = task.evaluate(model, task.corpus.test, trainer.micro_batch)
    uniform = math.log(job.model.shape.vocab)
    if not (validation.loss < BLOWN_UP * uniform and test.loss < math.log(1e300)):
        error = f"validation loss {validation.loss:.4g}, where guessing scores {uniform:.4g}"
        return Finished("diverged", error=error)
    utilisation = None
    if tokens_per_second:
        ceiling = matrix_rate(placement.device, job.recipe.dtype)
        utilisation = 2 * trainer.macs_per_token * tokens_per_second / ceiling
    result = TrainResult(
        validation_loss=validation.loss,
        loss=test.loss,
        perplexity=math.exp(test.loss),
        bits_per_byte=test.bits_per_byte,
        accuracy=test.accuracy,
        scored_tokens=test.tokens,
        train_tokens_per_second=tokens_per_second,
        train_utilisation=utilisation,
        device_shared=placement.shared,
    )
    return Finished("done", result)

"""The one training loop, from a job's last checkpoint to its result."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from time import perf_counter

import torch
from torch import Tensor

from workers.data.arrays import Arrays
from workers.hardware import clock
from workers.inspection import Inspection
from workers.spec.events import CurvePoint, Details, Event, Finished, Notice, Progress, TrainResult
from workers.spec.jobs import Placement, TrainJob
from workers.storage import Storage
from workers.timing.roofline import matrix_rate
from workers.trainer import Trainer, learning_rate

CURVE_POINTS = 200
SOLVED_CHECKS = 100
PROGRESS_SECONDS = 0.5
UNTIMED_STEPS = 2  # they allocate and compile
BLOWN_UP = 2.0  # times the loss of guessing uniformly


@dataclass
class History:
    """What a checkpoint holds beside tensors. The step fixes rate, batch and random state."""

    done: int = 0
    curve: list[tuple[int, float, float, float]] = field(default_factory=list)
    unplotted: list[list[float]] = field(default_factory=list)
    """The loss and gradient norm of each step since the curve's last point."""
    solved: int | None = None
    timed_steps: int = 0
    seconds: float = 0.0
    shared: bool = False


def _resume(trainer: Trainer, storage: Storage | None) -> History:
    """Ranks that do not see the same checkpoint start over."""
    found = storage.load_checkpoint(trainer.job.id, trainer.device) if storage else None
    if not trainer.ranks.agree(found and found[1]) or not found:
        return History()
    trainer.restore(found[0])
    return History(**found[1])


def train(
    job: TrainJob, placement: Placement, arrays: Arrays | None, storage: Storage | None = None
) -> Iterator[Event]:
    """Only rank 0 evaluates, saves and reports a result."""
    trainer = Trainer(job, placement, arrays)
    untrained, steps, leads = trainer.inspect(), job.recipe.steps, trainer.ranks.rank == 0
    interval, check = math.ceil(steps / CURVE_POINTS), max(5, steps // SOLVED_CHECKS)
    history = _resume(trainer, storage)
    first = history.done
    if first:
        yield Notice(f"going on from its checkpoint at step {first}")
        yield from (CurvePoint(*point) for point in history.curve)
    recent = [torch.tensor(each, device=trainer.device) for each in history.unplotted]
    reported = saved = timed_from = perf_counter()
    for done in range(first + 1, steps + 1):
        recent.append(trainer.step(done - 1))
        history.timed_steps += done - first > UNTIMED_STEPS
        if done % interval == 0 or done == steps:
            loss, norm = _mean(recent)
            if not math.isfinite(loss + norm):
                yield Finished("diverged", error=f"loss {loss:g}, gradient {norm:g} by step {done}")
                return
            history.curve.append((done, loss, norm, learning_rate(job.recipe, job.lr, done - 1)))
            yield CurvePoint(*history.curve[-1])
        goal = None if history.solved else trainer.task.solved_at
        checks = leads and goal and (done % check == 0 or done == steps)
        # The last one stays until the result is stored, so that a lost result costs no training.
        due = done == steps or perf_counter() - saved > placement.checkpoint_seconds
        saves = leads and storage and due
        if checks or saves or done == steps or done - first == UNTIMED_STEPS:
            if done - first > UNTIMED_STEPS:
                history.seconds += clock(trainer.device) - timed_from
                history.shared |= placement.shared
            if checks and goal and trainer.evaluate("validation").accuracy >= goal:
                history.solved = done
            if saves and storage:
                history.done, history.unplotted = done, [each.tolist() for each in recent]
                storage.save_checkpoint(job.id, trainer.device, trainer.state(), asdict(history))
                saved = perf_counter()
            timed_from = clock(trainer.device)
        if perf_counter() - reported > PROGRESS_SECONDS:
            reported = perf_counter()
            yield Progress(done / steps)
    if leads:
        yield _evaluate(trainer, placement, history, untrained, storage)


def _mean(recent: list[Tensor]) -> list[float]:
    """It empties the list."""
    means = torch.stack(recent).mean(0).tolist()
    recent.clear()
    return means


def _evaluate(
    trainer: Trainer,
    placement: Placement,
    history: History,
    untrained: Inspection,
    storage: Storage | None,
) -> Finished:
    job, validation = trainer.job, trainer.evaluate("validation")
    uniform = math.log(job.model.shape.vocab)
    test = trainer.evaluate("test") if validation.loss < BLOWN_UP * uniform else None
    if test is None or not test.loss < math.log(1e300):
        error = f"validation loss {validation.loss:.4g}, where guessing scores {uniform:.4g}"
        return Finished("diverged", error=error)
    utilisation, tokens_per_second = None, None
    if history.timed_steps:
        tokens_per_second = job.tokens / job.recipe.steps * history.timed_steps / history.seconds
    if tokens_per_second and trainer.task.fills_context:
        ceiling = placement.ranks * matrix_rate(placement.device, job.recipe.dtype)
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
        device_shared=placement.shared or history.shared,
        sequence_accuracy=test.metrics.get("sequence_accuracy"),
        steps_to_99=history.solved,
        bleu=test.metrics.get("bleu"),
        chance=test.metrics.get("chance"),
        weights=storage.save_weights(job.id, trainer.model.state_dict()) if storage else None,
    )
    trained, finite = trainer.inspect(), [b for b in test.breakdowns if math.isfinite(b.value)]
    details = Details(tuple(finite), trained.beside(untrained), tuple(trained.maps.values()))
    return Finished("done", result, details=details)

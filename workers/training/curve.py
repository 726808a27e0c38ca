"""A run's training curve: mean training losses, with a validation loss at some of its points."""

import math

import torch
from torch import Tensor

from workers.scoring.scorer import Scorer
from workers.spec.events import CurvePoint
from workers.tasks.distillation import DistillationTask
from workers.training.trainer import Trainer

POINTS = 200
VALIDATED_POINTS = 10
# All of a run's validation passes together take this share of the examples that it trains on.
# They have no backward pass, so their share of the time is about half of that.
VALIDATED_SHARE = 0.05


class Curve:
    """On a rank that does not evaluate, its points have no validation loss."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._job = trainer, (job := trainer.job)
        steps, scorer = job.recipe.steps, trainer.scorer
        self._interval = math.ceil(steps / POINTS)
        self._validation_interval = self._interval * math.ceil(
            steps / self._interval / VALIDATED_POINTS
        )
        examples = int(VALIDATED_SHARE * steps * job.recipe.batch / VALIDATED_POINTS)
        self.sample = scorer.validation_sample(max(1, examples)) if trainer.evaluates else []
        self.points: list[CurvePoint] = []
        self.unplotted: list[Tensor] = []
        """The loss and the gradient norm of each step since the last point."""

    def has_point_at(self, step: int) -> bool:
        return step % self._interval == 0 or step == self._job.recipe.steps

    def add_start(self, validation_loss: float) -> list[CurvePoint]:
        """Add a recovery's step 0, once the first step has measured the loss of the conversion.

        Step -1 is the model before it was converted, whose KL from itself is zero.
        """
        trainer, (loss, norm) = self._trainer, self.unplotted[0].tolist()
        assert isinstance(trainer.task, DistillationTask)
        scorer = Scorer(trainer.task.released, trainer.task, self._job.dtype, trainer.micro_batch)
        released = trainer.evaluated(lambda _: scorer.mean_loss(self.sample))
        if math.isfinite(loss + norm + validation_loss + released):
            self.points.append(CurvePoint(-1, 0.0, 0.0, 0.0, released))
            self.points.append(CurvePoint(0, loss, norm, 0.0, validation_loss))
        return self.points

    def add_point(self, step: int) -> CurvePoint:
        """Average the steps since the last point. `step` counts the steps that are done."""
        loss, norm = torch.stack(self.unplotted).mean(0).tolist()
        self.unplotted.clear()
        lr = self._job.recipe.learning_rate(self._job.lr, step - 1)
        due = step % self._validation_interval == 0 or step == self._job.recipe.steps
        point = CurvePoint(step, loss, norm, lr, self.validation_loss() if due else None)
        self.points.append(point)
        return point

    def validation_loss(self) -> float | None:
        if not self._trainer.evaluates:
            return None
        loss = self._trainer.evaluated(lambda scorer: scorer.mean_loss(self.sample))
        return loss if math.isfinite(loss) else None

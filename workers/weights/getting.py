"""Gets a run's weights in the cheapest way: released or stored, or else converted or trained."""

from collections.abc import Generator, Mapping

from torch import Tensor

from workers.conversion.model import with_mixers
from workers.data.inputs import Inputs
from workers.model.weights import restore_trained
from workers.scoring.result import FinalModel
from workers.scoring.scorer import Scorer
from workers.spec.data import LanguageData
from workers.spec.events import Event, Finished, Notice, Progress, TrainResult
from workers.spec.jobs import Placement, RunJob, TrainJob
from workers.storage import Storage, find_weights
from workers.tasks.distillation import DistillationTask
from workers.tasks.registry import make_task
from workers.training.loop import Training
from workers.training.trainer import Recovery, Trainer
from workers.weights.building import ModelBuilder


class WeightGetter:
    def __init__(
        self, job: RunJob, placement: Placement, inputs: Inputs, storage: Storage | None
    ) -> None:
        self.job, self.placement, self.inputs, self.storage = job, placement, inputs, storage
        self.builder = ModelBuilder(job, placement.device, inputs.released)

    def get(self) -> Generator[Event, None, FinalModel | None]:
        """Return the run's model. There is none if it diverged, or on a rank but the first."""
        job, stored = self.job, self.inputs.stored
        if not (job.training or job.conversion):
            return (yield from self._final({}, TrainResult()))
        if stored and stored.divergence:
            yield from stored.curve
            yield Finished("diverged", error=stored.divergence)
            return None
        location = stored.result.weights if stored else None
        if stored and location and (saved := find_weights(location, self.storage)):
            yield from stored.curve
            yield Progress(float(bool(job.training)))
            return (yield from self._final(saved.tensors, stored.result))
        if job.training is None:
            weights = yield from self.builder.convert(self.inputs.training)
            location = self.storage.save_weights(job.id, weights) if self.storage else None
            return (yield from self._final(weights, TrainResult(weights=location)))
        if stored:
            reason = f"are no longer at {location}" if location else "were not kept"
            yield Notice(f"it has to train again, since its weights {reason}")
        return (yield from self._train(job.training))

    def _train(self, training: TrainJob) -> Generator[Event, None, FinalModel | None]:
        corpus, recovery = self.inputs.training, None
        if training.start:
            assert corpus
            assert isinstance(training.data, LanguageData)
            released, mixers = self.builder.released, (yield from self.builder.convert(corpus))
            model = with_mixers(released, training.model, mixers, trainable=True)
            del mixers  # the model has its own copy
            task = DistillationTask(training.data, corpus, training.seed, released)
            recovery = Recovery(model, task)
        trainer = Trainer(training, self.placement, corpus, recovery)
        final = yield from Training(trainer, self.placement, self.storage, self.job.id).run()
        if final is None or training is self.job:
            return final
        return (yield from self._final(trainer.weights(), final.trained))

    def _final(
        self, weights: Mapping[str, Tensor], trained: TrainResult
    ) -> Generator[Event, None, FinalModel]:
        """Build the model that the run scores, whose cache format no training has."""
        job, builder, location = self.job, self.builder, None
        if job.calibration:
            builder.matrices = yield from builder.calibrate(weights, self.inputs.training)
            location = self.storage.save_weights(job.id, builder.matrices) if self.storage else None
        if job.released or not isinstance(job, TrainJob):
            return FinalModel(builder.with_weights(weights), trained, matrices=location)
        model = builder.untrained()
        task = make_task(job.data, self.inputs.training, job.context, job.seed)
        untrained = Scorer(model, task, job.dtype, self.placement.micro_batch_of(job)).inspect()
        return FinalModel(restore_trained(model, job, weights), trained, untrained)

"""Scores a model with its final weights, and makes the run's result."""

import math
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, field, replace
from time import perf_counter
from typing import Any

from workers.backends.native import NativeBackend
from workers.backends.protocol import Backend
from workers.data.arrays import Arrays
from workers.data.model_tokenizer import ModelTokenizer
from workers.model.blocks import Stack
from workers.model.decoder import Decoder
from workers.scoring import loss, pass_key, retrieval
from workers.scoring.generation import LanguageModel
from workers.scoring.inspection import Inspection
from workers.scoring.kl import Reference
from workers.scoring.scorer import Scorer
from workers.spec.base import Dtype
from workers.spec.data import DownstreamData, PassKeyData, RetrievalData
from workers.spec.events import Details, Event, Finished, Notice, Progress, RunResult, TrainResult
from workers.spec.jobs import Placement, RunJob
from workers.tasks.base import Result, Watched
from workers.tasks.language import LanguageTask
from workers.tasks.registry import make_task

LARGEST_LOSS = math.log(1e300)  # above it, the perplexity would not fit a float
PROGRESS_SECONDS = 2.0


@dataclass(frozen=True)
class FinalModel:
    """A model that is ready to be scored, with the figures of its training, if it had any."""

    model: Stack | Backend
    trained: TrainResult = field(default_factory=TrainResult)
    untrained: Inspection | None = None
    """The inspection of its initial weights, which only a `TrainJob` makes."""
    reference: Reference | retrieval.Answers | None = None
    """What its released model gave on the same test."""
    matrices: str | None = None
    """Where the matrices of its fitted formats are stored."""

    def backend(self, dtype: Dtype) -> Backend:
        if not isinstance(self.model, Stack):
            return self.model
        assert isinstance(self.model, Decoder)
        return NativeBackend(self.model, dtype)


def _with_progress(
    work: Generator[float, None, Result], start: float
) -> Generator[Event, None, Result]:
    """Report a scoring's progress, which takes the run from `start` to its end."""
    watched, reported_at = Watched(work), perf_counter()
    for done in watched:
        if perf_counter() - reported_at > PROGRESS_SECONDS:
            reported_at = perf_counter()
            yield Progress(start + (1 - start) * done)
    return watched.result


def _score_downstream(
    job: RunJob, final: FinalModel, arrays: Arrays, start: float
) -> Iterator[Event]:
    from workers.scoring.downstream import Adapter, evaluate  # lm-eval is an extra

    model = LanguageModel(final.backend(job.dtype), ModelTokenizer.of_arrays(arrays))
    adapter = Adapter(model, job.context)
    scores = yield from _with_progress(
        evaluate(adapter, arrays, keep_items=bool(job.released)), start
    )
    if adapter.shortened:
        yield Notice(
            f"warning: {adapter.shortened:,} of its requests were longer than the context of "
            f"{job.context:,} tokens, so the model saw only their ends"
        )
    result = RunResult(**asdict(final.trained), matrices=final.matrices)
    yield Finished("done", result, details=Details(run_scores=tuple(scores)))


def score(
    job: RunJob, final: FinalModel, arrays: Arrays | None, placement: Placement
) -> Iterator[Event]:
    """Score the model on the job's test set."""
    start = float(bool(job.training))  # training has taken the progress to its end
    if isinstance(job.data, DownstreamData):
        assert arrays
        yield from _score_downstream(job, final, arrays, start)
        return
    released = final.reference
    if isinstance(job.data, PassKeyData):
        assert arrays
        test = yield from _with_progress(pass_key.evaluate(final.backend(job.dtype), arrays), start)
    elif isinstance(job.data, RetrievalData):
        assert arrays
        assert not isinstance(released, Reference)
        retrieval.require_compression(job.model.cache_layout(), int(arrays["prompts"].min()))
        work = retrieval.evaluate(final.backend(job.dtype), arrays, job.context, released)
        test = yield from _with_progress(work, start)
    else:
        task = make_task(job.data, arrays, job.context, job.training.seed if job.training else 0)
        batch = max(1, placement.micro_batch_of(job) * job.model.shape.context // job.context)
        if isinstance(final.model, Stack):
            scorer = Scorer(final.model, task, job.dtype, batch)
        if isinstance(task, LanguageTask):
            assert not isinstance(released, retrieval.Answers)
            work = loss.evaluate(final.backend(job.dtype), task, "test", batch, released)
            test = yield from _with_progress(work, start)
        else:
            test = scorer.evaluate("test")
    if not test.loss < LARGEST_LOSS:
        yield Finished("diverged", error=f"the test loss is {test.loss:.4g}")
        return
    # A released model has no seeds, so its intervals need the value on each window or question.
    by_item = tuple(test.by_item) if job.released else ()
    means = {} if by_item else {"loss": test.loss, "accuracy": test.accuracy}
    figures: dict[str, Any] = asdict(final.trained) | test.metrics | means
    result = RunResult(**figures, scored_tokens=test.tokens, matrices=final.matrices)
    breakdowns = tuple(each for each in test.breakdowns if math.isfinite(each.value))
    details = Details(breakdowns, run_scores=by_item)
    if final.untrained:
        inspection = scorer.inspect()
        similarities, maps = inspection.compared_with(final.untrained), inspection.maps.values()
        details = replace(details, similarities=similarities, attention_maps=tuple(maps))
    yield Finished("done", result, details=details)

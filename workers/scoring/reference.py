"""Runs a released model over a test once on each node, to compare all variants with it."""

from collections.abc import Generator, Iterator
from importlib import metadata
from itertools import accumulate, islice

import numpy as np

from workers.backends.loading import released_backend
from workers.backends.protocol import Backend
from workers.data.arrays import Arrays, Draft, Prepared, drafting
from workers.data.inputs import Inputs
from workers.scoring.key_tokens import key_tokens, short_context
from workers.scoring.kl import Reference, rounding_noise
from workers.scoring.retrieval import Answers, ask
from workers.spec.base import Dtype, digest
from workers.spec.data import LanguageData, RetrievalData
from workers.spec.events import Event, Notice, Progress
from workers.spec.jobs import SCORE_NUMERICS, Placement, RunJob, precision_corrections
from workers.tasks.base import UNSCORED, Watched
from workers.tasks.language import LanguageTask

NOISE_TOKENS = 4096


def record(released: Backend, task: LanguageTask, dtype: Dtype, draft: Draft) -> Iterator[Event]:
    """Write the fields of a `Reference`."""
    short = short_context(task.context)
    for inputs, (targets,) in task.held_out("test", 1):
        features, scored = released.read(inputs)[0], targets != UNSCORED
        draft.append("features", features.float().cpu()[scored], np.float32)
        if short:
            is_key = key_tokens(released, inputs[0], targets, features, short)
            draft.append("is_key", is_key[scored], np.bool_)
        yield Progress(0.0)
    if dtype != "float32":
        sizes = (int((targets != UNSCORED).sum()) for _, targets in task.held_out("test", 1))
        count = 1 + sum(total < NOISE_TOKENS for total in accumulate(sizes))
        windows = islice(task.held_out("test", 1), count)
        draft.facts = rounding_noise(released, Reference(draft.read("features"), False), windows)


def record_answers(
    released: Backend, arrays: Arrays, context: int, draft: Draft
) -> Iterator[Event]:
    """Write the fields of `Answers`."""
    for _ in (asking := Watched(ask(released, arrays, context))):
        yield Progress(0.0)
    draft.append("nats", asking.result.nats, np.float64)
    draft.append("right", asking.result.right, np.bool_)


def released_reference(
    job: RunJob, placement: Placement, inputs: Inputs
) -> Generator[Event, None, Reference | Answers | None]:
    """Return what a run's released model gives on its text, or on its questions of retrieval."""
    released, data, device, dtype = job.released, job.data, placement.device, job.dtype
    if not (released and isinstance(data, LanguageData | RetrievalData)):
        return None
    assert inputs.released
    assert inputs.test
    scored = released, data.fingerprint, job.context, short_context(job.context), dtype, device
    library = metadata.version("transformers") if released.model.hosted else None
    key = digest("reference", *scored, library, SCORE_NUMERICS, *precision_corrections(dtype))
    with drafting(key) as draft:
        if draft:
            yield Notice("running the released model on the test text, once for all variants")
            backend = released_backend(released.model, inputs.released, device, dtype)
            if isinstance(data, LanguageData):
                task = LanguageTask(data, inputs.test, job.context, 0)
                yield from record(backend, task, dtype, draft)
            else:
                yield from record_answers(backend, inputs.test, job.context, draft)
    stored = Prepared(key)
    is_own = job.model == released.model and not job.conversion
    if isinstance(data, LanguageData):
        return Reference(stored["features"], is_own, stored.facts, stored.get("is_key"))
    return Answers(stored["nats"], stored["right"], is_own)

"""Runs a released model over a test text once on each node, to compare all variants with it."""

import math
from collections.abc import Generator, Iterator
from itertools import islice

import numpy as np

from workers.backends.native import NativeBackend
from workers.backends.protocol import Backend
from workers.data.arrays import Draft, Prepared, drafting
from workers.data.inputs import Inputs
from workers.released.loading import load_released
from workers.scoring.key_tokens import key_tokens, short_context
from workers.scoring.kl import Reference, rounding_noise
from workers.spec.base import Dtype, digest
from workers.spec.data import LanguageData
from workers.spec.events import Event, Notice, Progress
from workers.spec.jobs import SCORE_NUMERICS, Placement, RunJob, precision_corrections
from workers.tasks.base import UNSCORED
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
        windows = islice(task.held_out("test", 1), math.ceil(NOISE_TOKENS / task.context))
        draft.facts = rounding_noise(released, Reference(draft.read("features"), False), windows)


def released_reference(
    job: RunJob, placement: Placement, inputs: Inputs
) -> Generator[Event, None, Reference | None]:
    """Return the reference of a run that scores a variant of a released model on a text."""
    released, data, device, dtype = job.released, job.data, placement.device, job.dtype
    if not (released and isinstance(data, LanguageData)):
        return None
    assert inputs.released
    assert inputs.test
    scored = released, data.fingerprint, job.context, short_context(job.context), dtype, device
    key = digest("reference", *scored, SCORE_NUMERICS, *precision_corrections(dtype))
    with drafting(key) as draft:
        if draft:
            yield Notice("running the released model on the test text, once for all variants")
            model = load_released(released.model, inputs.released, device, dtype)
            task = LanguageTask(data, inputs.test, job.context, 0)
            yield from record(NativeBackend(model, dtype), task, dtype, draft)
    stored = Prepared(key)
    is_own = job.model == released.model and not job.conversion
    return Reference(stored["features"], is_own, stored.facts, stored.get("is_key"))

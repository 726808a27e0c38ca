"""Scores a model's predictions of each next token of a text.

Perplexity depends on the tokenizer, so quality is also given in bits per byte of real text,
which does not.
"""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from statistics import fmean

import torch
from torch import Tensor

from workers.backends.logits import Figures, by_token
from workers.backends.protocol import Backend
from workers.scoring import kl_profile
from workers.scoring.items import numbered
from workers.scoring.kl import Reference
from workers.spec.events import Breakdown, Score
from workers.tasks.base import UNSCORED, HeldOut, Scores, Watched, binned, predicted
from workers.tasks.language import LanguageTask

HIGHER_IS_BETTER = ("accuracy", "top_agreement", "top_agreement_ceiling")


def of_targets(backend: Backend, inputs: Tensor, targets: Tensor) -> Figures:
    """Return the `predicted` figures of those targets [batch, time] that are scored, in order."""
    scored = targets != UNSCORED
    return by_token(backend, predicted, backend.read(inputs)[scored], targets[scored])


def _position_edges(start: int, end: int) -> list[int]:
    """Return two bins for each doubling, since the loss changes fastest at early positions."""
    edges = {round(2 ** (half / 2)) for half in range(2 * end.bit_length())}
    return sorted(edge for edge in edges | {start} if start <= edge < end)


def _kl_windows(
    kl: Tensor, scored: Tensor, reference: Reference, before: int
) -> Iterator[kl_profile.Window]:
    """Split the KL of a batch's scored tokens, which follow `before` others, into its windows."""
    for values, mask in zip(kl.split(scored.sum(1).tolist()), scored, strict=True):
        own = slice(before, before := before + len(values))
        is_key = None if reference.is_key is None else reference.is_key[own]
        yield kl_profile.Window(values.numpy(), mask.nonzero()[:, 0].numpy(), is_key)


def _at_context(
    backend: Backend,
    task: LanguageTask,
    split: HeldOut,
    size: int,
    context: int,
    reference: Reference | None,
) -> Generator[int, None, Scores]:
    """Score a split at one context, and yield the number of tokens in each pass."""
    scores, (sums, counts) = Scores(), torch.zeros(2, context, dtype=torch.float64)
    by_window, sizes = defaultdict[str, list[float]](list), list[int]()
    compared: list[kl_profile.Window] = []
    for inputs, targets in task.held_out(split, max(1, size * task.context // context), context):
        scored, before = targets != UNSCORED, scores.tokens
        if reference:
            found = reference.compare(backend, inputs, targets, before)
            compared += _kl_windows(found["kl"], scored, reference, before)
        else:
            found = of_targets(backend, inputs, targets)
        scores.count(found["loss"], found["accuracy"])
        positions, own = scored.nonzero()[:, 1], scored.sum(1).tolist()
        sums += positions.bincount(found["loss"], context)
        counts += positions.bincount(minlength=context)
        for name, values in found.items():
            by_window[name] += [float(part.mean()) for part in values.split(own)]
        sizes += own
        yield inputs.numel()
    first = 0 if context == task.context else task.context  # earlier positions are known already
    edges = _position_edges(first, context)
    scores.breakdowns = binned("loss_by_position", edges, sums, counts)
    metrics: list[Score | None] = [
        Score(0, name, fmean(items, sizes), name in HIGHER_IS_BETTER, None, items, sizes)
        for name, items in by_window.items()
    ]
    if reference:
        for name, value in reference.rounding.items():
            metrics.append(Score(0, name, value, name in HIGHER_IS_BETTER))
        metrics += kl_profile.scores(compared, context)
        scores.breakdowns += kl_profile.by_position(compared, edges, context)
    scores.by_item = numbered(metrics)
    return scores


def evaluate(
    backend: Backend,
    task: LanguageTask,
    split: HeldOut,
    size: int,
    reference: Reference | None = None,
) -> Generator[float, None, Scores]:
    """Score a split, `size` windows at once, and yield the share that is done."""
    contexts = [task.context, *(task.data.long_contexts if split == "test" else ())]
    by_context, done, total = {}, 0, sum(task.positions(split, each) for each in contexts)
    for context in contexts:
        compared = reference if context == task.context else None
        passes = Watched(_at_context(backend, task, split, size, context, compared))
        for tokens in passes:
            yield (done := done + tokens) / total
        by_context[context] = passes.result
    scores = by_context[task.context]
    scores.metrics["bits_per_byte"] = scores.nats / math.log(2) / task.text_bytes(split)
    scores.metrics["perplexity"] = math.exp(min(scores.loss, 700))
    if contexts[1:]:
        scores.breakdowns += by_context[max(by_context)].breakdowns
        scores.breakdowns += [
            Breakdown("loss_by_context", context, context, each.loss, each.tokens)
            for context, each in by_context.items()
        ]
    return scores

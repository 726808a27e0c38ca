"""Scores a model on the pass key. An answer is right if greedy decoding would give all of it."""

from collections import defaultdict
from collections.abc import Generator
from statistics import fmean

from workers.backends.protocol import Backend
from workers.data.arrays import Arrays
from workers.scoring.likelihood import log_likelihoods
from workers.spec.events import Breakdown, Score
from workers.tasks.base import Scores


def evaluate(backend: Backend, arrays: Arrays) -> Generator[float, None, Scores]:
    """Return the share of right answers, and the loss of a whole key. Yield the share done."""
    tokens, end, scores = arrays["tokens"], 0, Scores()
    losses, hits, bins = [], [], defaultdict(list)
    for context, depth, answer in arrays["questions"].tolist():
        text = tokens[end : (end := end + context + 1)].tolist()
        question = text[:-answer], text[-answer:]
        ((log_probability, is_right),) = log_likelihoods(backend, [question])
        losses.append(-log_probability)
        hits.append(float(is_right))
        for name, at in (("context", context), ("depth", depth), (f"depth_at_{context}", depth)):
            bins[f"accuracy_by_{name}", at].append(is_right)
        yield end / len(tokens)
    scores.nats, scores.correct, scores.tokens = sum(losses), int(sum(hits)), len(hits)
    scores.breakdowns = [
        Breakdown(name, at, at, fmean(own), len(own)) for (name, at), own in bins.items()
    ]
    scores.by_item = [
        Score(0, "accuracy", scores.accuracy, True, None, hits),
        Score(1, "loss", scores.loss, False, None, losses),
    ]
    return scores

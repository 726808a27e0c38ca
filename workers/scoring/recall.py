"""Scores a model on associative recall, by the distance to the value and by the number of pairs."""

import torch

from workers.backends.protocol import Backend
from workers.scoring.loss import of_targets
from workers.tasks.base import UNSCORED, HeldOut, Scores, binned
from workers.tasks.recall import RecallTask

DISTANCE_BINS = 16


def evaluate(backend: Backend, task: RecallTask, split: HeldOut, size: int) -> Scores:
    scores, parts = Scores(metrics={"chance": 1 / task.values}), []
    for tokens, targets, distances in task.held_out(split, size):
        found, asked = of_targets(backend, tokens, targets), targets != UNSCORED
        scores.count(found["loss"], found["accuracy"])
        pairs = asked.sum(1, keepdim=True).expand_as(asked)
        parts += torch.stack((found["accuracy"].long(), distances[asked], pairs[asked]), 1).tolist()
    hits, distances, pairs = torch.tensor(parts).T
    for name, numbers, stride in (
        ("accuracy_by_distance", distances, max(1, task.context // DISTANCE_BINS)),
        ("accuracy_by_pairs", pairs, 1),
    ):
        sums, counts = numbers.bincount(hits.double()), numbers.bincount()
        scores.breakdowns += binned(name, list(range(0, len(counts), stride)), sums, counts)
    return scores

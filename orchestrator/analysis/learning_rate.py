"""The choice of a variant's learning rate. The view `results` applies the same rule in SQL."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import fmean

from orchestrator.store.reader import Run

DIVERGED = math.inf

Outcomes = Mapping[float, Mapping[int, float | None]]
"""For each learning rate, each planned seed's validation loss.

A run that diverged has `DIVERGED`. One that is pending, failed or cancelled has None.
"""


def outcomes_of(runs: Iterable[Run]) -> Outcomes:
    """Return the outcomes of one variant's runs on one task at one scale."""
    outcomes: dict[float, dict[int, float | None]] = {}
    for run in runs:
        by_status = {"done": run.validation_loss, "diverged": DIVERGED}
        outcomes.setdefault(run.lr, {})[run.seed] = by_status.get(run.status)
    return outcomes


def swept_seeds(outcomes: Outcomes) -> set[int]:
    """Return the seeds planned at several learning rates. No other seed can compare them."""
    planned = Counter(seed for losses in outcomes.values() for seed in losses)
    return {seed for seed, count in planned.items() if count > 1}


def _finished(outcomes: Outcomes) -> dict[float, dict[int, float]]:
    """Return the losses on the swept seeds, for each learning rate that has any."""
    swept = swept_seeds(outcomes)
    losses = {
        lr: {s: loss for s in swept if (loss := own.get(s)) is not None and loss != DIVERGED}
        for lr, own in sorted(outcomes.items())
    }
    return {lr: own for lr, own in losses.items() if own}


def _candidates(outcomes: Outcomes) -> dict[float, dict[int, float]]:
    """Return the learning rates with the fewest divergences, and the losses that compare them."""
    finished = _finished(outcomes)
    seeds = {seed for own in finished.values() for seed in own}
    divergences = {lr: sum(outcomes[lr].get(s) == DIVERGED for s in seeds) for lr in finished}
    kept = [lr for lr, count in divergences.items() if count == min(divergences.values())]
    shared = seeds.intersection(*(finished[lr] for lr in kept))
    return {lr: {seed: finished[lr][seed] for seed in shared or finished[lr]} for lr in kept}


def choose_learning_rate(outcomes: Outcomes) -> float:
    """Return the learning rate with the fewest divergences, and then the lowest validation loss.

    A divergence counts only on a seed that another learning rate finished. Losses are averaged
    over the seeds that all the remaining learning rates finished, or over each one's own seeds
    if they share none. A tie, or a sweep with no finished run, gives the lowest learning rate.
    """
    losses = _candidates(outcomes)
    return min(losses, key=lambda lr: fmean(losses[lr].values()), default=min(outcomes))


def compared_losses(outcomes: Outcomes) -> dict[float, dict[int, float]]:
    """Return each learning rate's losses on the seeds that the choice was made on.

    A learning rate that finished none of those keeps its own, and one with no loss is left out.
    """
    seeds = {seed for own in _candidates(outcomes).values() for seed in own}
    return {
        lr: {seed: own[seed] for seed in sorted(seeds & own.keys() or own)}
        for lr, own in _finished(outcomes).items()
    }

"""Decides which learning rates and seeds to run, under `lr: auto` and `seeds: {within: ...}`.

A search has no stored state. It is replayed from its first round, and reads a run's result only
after it has asked for that run. So it asks for the same runs whatever else the store holds, and in
whichever order they finish. A run that failed holds it up in the same way as one that is pending.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.analysis.learning_rate import DIVERGED, choose_learning_rate
from orchestrator.analysis.metrics import Metric
from orchestrator.analysis.statistics import paired_half_width
from orchestrator.suite.settings import MAX_DOUBLINGS, MAX_LEARNING_RATES, SeedSearch, Suite
from workers.spec.settings import TrainSettings


@dataclass(frozen=True)
class Result:
    """What a search needs to know of a run that finished or diverged."""

    validation_loss: float = DIVERGED
    score: float | None = None
    """The stored value of the task's headline metric, or None if the run diverged."""


ResultOf = Callable[[float, int], Result | None]
"""Returns one variant's result at a learning rate and a seed, or None if there is none yet."""


class VariantSearch:
    """The runs of one variant in one setting, as far as the results so far lead.

    With listed learning rates and listed seeds, it is simply their grid.
    """

    def __init__(self, suite: Suite, train: TrainSettings, width: int, result_of: ResultOf) -> None:
        self._result_of = result_of
        self.target = suite.seeds if isinstance(suite.seeds, SeedSearch) else None
        self.searches_lr = train.searches_lr
        self.seeds: Sequence[int] = suite.first_seeds
        """The seeds that run at `lr`."""
        self.tuning_seeds = [min(self.seeds)] if self.searches_lr else self.seeds
        """The seeds that run at every learning rate."""
        self.learning_rates = list(train.learning_rates(width))
        self.lr: float | None = None
        """The chosen learning rate. It is None while `tuning`, and if all of them diverged."""
        self.tuning = False
        """Whether the choice of the learning rate still waits for results."""
        self.adding_seeds = False
        """Whether results to come may add seeds."""
        self.judged_seeds = 0
        """The number of seeds in the latest round whose results are all known."""
        self.pairs = 0
        """The number of those that both this variant and the baseline finished."""
        self.half_width: float | None = None
        """The half-width of the paired interval over those seeds."""
        if self.searches_lr:
            self._search_learning_rates()
        elif len(self.learning_rates) == 1:
            self.lr = self.learning_rates[0]
        elif self.target:
            self._choose()

    @property
    def trials(self) -> list[tuple[float, int]]:
        """The learning rate and the seed of each run that is planned so far."""
        return [
            (lr, seed)
            for lr in self.learning_rates
            for seed in (self.seeds if lr == self.lr else self.tuning_seeds)
        ]

    @property
    def is_open(self) -> bool:
        """Whether results to come may add runs."""
        return self.tuning or self.adding_seeds

    @property
    def all_diverged(self) -> bool:
        return self.lr is None and not self.tuning and bool(self.searches_lr or self.target)

    @property
    def at_limit(self) -> bool:
        """Whether `lr: auto` stopped with its best learning rate at an end of those it tried."""
        return self.searches_lr and self.lr in (self.learning_rates[0], self.learning_rates[-1])

    def tuning_rounds(self, at_most: bool) -> list[int]:
        """Return the runs of each round that follows `trials`, until the first seeds have run."""
        if not self.tuning:
            return []
        steps = MAX_LEARNING_RATES - len(self.learning_rates) if at_most and self.searches_lr else 0
        return [1] * steps + [len(self.seeds) - len(self.tuning_seeds)]

    def seed_rounds(self) -> list[int]:
        """Return the runs of each round that may add seeds after that."""
        rounds, seeds = [], len(self.seeds)
        while self.target and self.adding_seeds and seeds < self.target.max:
            rounds.append(self.target.next_round(seeds) - seeds)
            seeds += rounds[-1]
        return rounds

    @property
    def least_jobs(self) -> int:
        """The fewest runs that it can end with, unless every learning rate diverges."""
        return len(self.trials) + sum(self.tuning_rounds(at_most=False))

    @property
    def most_jobs(self) -> int:
        return len(self.trials) + sum(self.tuning_rounds(at_most=True)) + sum(self.seed_rounds())

    def _choose(self) -> float | None:
        """Set `lr` if the runs of every learning rate have ended, and return the best of them.

        If all of them diverged, the best is the lowest.
        """
        losses: dict[float, dict[int, float]] = {lr: {} for lr in self.learning_rates}
        for lr, own in losses.items():
            for seed in self.tuning_seeds:
                if (result := self._result_of(lr, seed)) is None:
                    self.lr, self.tuning = None, True
                    return None
                own[seed] = result.validation_loss
        best = choose_learning_rate(losses)
        self.lr = best if min(losses[best].values()) < DIVERGED else None
        return best

    def _search_learning_rates(self) -> None:
        (default,) = self.learning_rates
        self.learning_rates = tried = [default / 2, default, default * 2]
        while (best := self._choose()) is not None:
            if best == tried[0] and best > default / 2**MAX_DOUBLINGS:
                tried.insert(0, best / 2)
            elif best == tried[-1] and best < default * 2**MAX_DOUBLINGS:
                tried.append(best * 2)
            else:
                break

    def _scores(self, seeds: Sequence[int]) -> dict[int, float] | None:
        """Return the scores of the seeds that finished, or None if a result is still missing."""
        if self.lr is None:
            return None if self.tuning else {}
        scores = {}
        for seed in seeds:
            if (result := self._result_of(self.lr, seed)) is None:
                return None
            if result.score is not None:
                scores[seed] = result.score
        return scores

    def add_seeds(self, baseline: "VariantSearch", metric: Metric) -> None:
        """Add seeds, to the baseline too, until the interval against it is narrow enough.

        Only the interval's width is looked at, never where it lies.
        """
        if self.target is None or self.all_diverged or baseline.all_diverged:
            return
        while True:
            own, base = self._scores(self.seeds), baseline._scores(self.seeds)
            if own is None or base is None:
                self.adding_seeds = len(self.seeds) < self.target.max
                baseline.adding_seeds |= self.adding_seeds
                return
            self.half_width = paired_half_width(own, base, metric)
            self.judged_seeds, self.pairs = len(self.seeds), len(own.keys() & base.keys())
            hopeless = not own or not base  # every seed of one of them diverged
            if hopeless or self.is_narrow or len(self.seeds) == self.target.max:
                return
            self.seeds = range(self.target.next_round(len(self.seeds)))
            baseline.seeds = max(baseline.seeds, self.seeds, key=len)

    @property
    def is_narrow(self) -> bool:
        """Whether the interval is narrow enough. One from very few seeds can be so by luck."""
        if self.target is None or self.half_width is None:
            return False
        return self.half_width <= self.target.within and self.pairs >= self.target.first_round


def add_seeds(searches: Mapping[str, VariantSearch], baseline: str, metric: Metric) -> None:
    """Add seeds to the searches of one setting, which are given by their variants' names."""
    if baseline in searches:
        for variant, search in searches.items():
            if variant != baseline:
                search.add_seeds(searches[baseline], metric)

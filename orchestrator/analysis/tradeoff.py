"""The best variant within a budget, and how the others that fit compare with it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from orchestrator.analysis.comparison import Comparison, VariantResult
from orchestrator.analysis.cost_axes import Cost, CostAxis
from orchestrator.analysis.difference import Difference, too_few
from orchestrator.analysis.display import (
    SHARED,
    capitalised,
    format_estimate,
    format_interval,
    listed,
    lost_notes,
    quality_columns,
)
from orchestrator.analysis.metrics import KL, SAME_TOP
from orchestrator.analysis.ranking import Ranking
from orchestrator.analysis.speed_ratio import format_ratio
from workers.errors import InputError

MOST_NAMED = 3


def _share(share: float) -> str:
    """Write a percentage, with decimals unless it is exactly a whole number."""
    decimals = 0 if round(100 * share, 9).is_integer() else 1 if share >= 0.1 else 2
    return f"{share:.{decimals}%}"


def _subject(names: list[str]) -> str:
    return f"{listed(names)} {'is' if len(names) == 1 else 'are'}"


@dataclass(frozen=True)
class TradeOff:
    """A comparison along one cost, with an optional budget on that cost."""

    comparison: Comparison
    axis: CostAxis
    budget: float | None = None
    """The most that a variant may cost, or the lowest decode speed that it may have."""
    problem: str = ""
    """Why the budget could not be read. There is then a front, but no best variant."""

    @classmethod
    def within(cls, comparison: Comparison, axis: CostAxis, budget: str) -> Self:
        try:
            limit = axis.budget(budget, comparison.setting.baseline)
        except InputError as error:
            return cls(comparison, axis, problem=str(error))
        return cls(comparison, axis if limit is None else axis.beside(limit), limit)

    def fits(self, variant: str) -> bool:
        value, sign = self.axis.values.get(variant), self.axis.sign
        return value is not None and (self.budget is None or sign * value <= sign * self.budget)

    @cached_property
    def placed(self) -> dict[str, VariantResult]:
        """The variants that have both a result and a cost."""
        return {
            each.run.variant: each
            for each in self.comparison.results
            if each.samples and each.run.variant in self.axis.values
        }

    @cached_property
    def affordable(self) -> list[str]:
        return list(filter(self.fits, self.placed))

    def _ranking(self, names: list[str]) -> Ranking:
        values = {name: self.placed[name].values for name in names}
        costs = {name: self.axis.sign * self.axis.values[name] for name in names}
        return Ranking(values, costs, self.comparison.metric)

    @cached_property
    def front(self) -> set[str]:
        return self._ranking(list(self.placed)).front

    @cached_property
    def _affordable_ranking(self) -> Ranking:
        return self._ranking(self.affordable)

    @property
    def best(self) -> str | None:
        """The variant with the best quality within the budget. Of equals, it is the cheapest."""
        return None if self.problem else self._affordable_ranking.best

    @cached_property
    def _against_best(self) -> dict[str, Difference]:
        if self.best is None:
            return {}
        best, others = self.placed[self.best], (n for n in self.affordable if n != self.best)
        return {name: self.placed[name].against(best.values) for name in others}

    @cached_property
    def ties(self) -> list[str]:
        """The variants within the budget whose interval against the best includes zero."""
        return [n for n, e in self._against_best.items() if e.verdict == "not distinguishable"]

    @property
    def _limit(self) -> str:
        if self.budget is None:
            return "with no budget"
        amount = self.axis.amount(self.budget)
        if self.axis.cost.is_speed:
            return f"at {amount} or more"
        return f"within {amount} of cache" if self.axis.cost is Cost.CACHE else f"within {amount}"

    def _against_baseline(self, best: VariantResult) -> str:
        metric, change, name = self.comparison.metric, best.change, best.run.variant
        baseline, values = best.run.baseline, self.axis.values
        cost = self.axis.amount(values[name])
        if name == baseline:
            return f"the baseline, {name} ({cost})"
        if ratio := self.axis.ratios.get(name):
            cost += f", {format_ratio(ratio)} that of {baseline}"
        elif values.get(baseline):
            cost += f", {_share(values[name] / values[baseline])} of {baseline}'s"
        if self.comparison.baseline is None:
            return (
                f"{name} ({cost}), but the baseline, {baseline}, has no runs here to compare with"
            )
        if change is None:
            return f"{name} ({cost}), which has no seed in common with {baseline} to compare on"
        mean, low, high = format_estimate(change, metric.change_form)
        interval = "one seed, so no interval" if best.run.unit == "seed" else "no interval"
        if low:
            interval = f"95% interval {metric.with_unit(low)} to {metric.with_unit(high)}"
        difference = f"{metric.noun} {metric.with_unit(mean)}"
        return f"{name} ({cost}), with {difference} against {baseline} ({interval})"

    @property
    def _winner(self) -> str:
        """The answer's first clause, which names the best variant or says why there is none."""
        if not self.placed:
            return f"No variant has both a finished run and a figure for {self.axis.cost} yet"
        if self.best is None:
            nearest = min(self.placed, key=lambda name: self.axis.sign * self.axis.values[name])
            amount = self.axis.amount(self.axis.values[nearest])
            return f"No variant with a result is {self._limit}; the nearest is {nearest} ({amount})"
        best = self._against_baseline(self.placed[self.best])
        if lost := self.placed[self.best].lost:
            best += f", but only on the seeds that it finished: {lost}"
        return f"{capitalised(self._limit)}, the best is {best}"

    @property
    def headline(self) -> str:
        """The short answer: the best variant, and those that may be as good."""
        close = [n for n, e in self._against_best.items() if e.verdict not in ("better", "worse")]
        names = listed(close) if len(close) <= MOST_NAMED else f"{len(close)} others"
        return f"{self._winner}; {names} may be as good." if close else f"{self._winner}."

    @property
    def sentence(self) -> str:
        """The whole answer."""
        return f"{'; '.join([self._winner, *self._others])}."

    @property
    def rest(self) -> list[str]:
        """A sentence with all that the `headline` leaves out, if any variant is the best."""
        return [f"The best is {self.best}; {'; '.join(self._others)}."] if self.best else []

    @property
    def _others(self) -> list[str]:
        """Clauses that say how the other variants within the budget compare with the best."""
        if self.best is None:
            return []
        if not (others := self._against_best):
            return [f"no other with a result{' fits' if len(self.placed) > 1 else ' is here'}"]
        groups: dict[str, list[str]] = {}
        unsure = too_few(unit := self.comparison.setting.unit)
        untested = f"not tested against it, since an interval needs two {unit}s in common"
        for name, each in others.items():
            groups.setdefault(untested if each.half_width is None else each.answer, []).append(name)
        worse, unclear = groups.pop("worse", []), groups.pop(unsure, [])
        clauses = [f"{_subject(names)} {answer}" for answer, names in groups.items()]
        if unclear:
            least = min(others[name].detectable or 0 for name in unclear)
            clauses.append(
                f"{_subject(unclear)} not significantly different from it, with {unsure} more (the "
                "smallest difference that they could have shown is about "
                f"{self.comparison.metric.size_in_words(least)})"
            )
        if worse:
            rest = "each of the rest" if clauses else "every other"
            fits = "" if self.budget is None else " that fits"
            clauses.append(f"{rest}{fits} is significantly worse")
        return clauses

    @property
    def _seed_warnings(self) -> list[str]:
        found, results = [], [self.placed[name] for name in self.affordable]
        stated = self.placed[self.best].difference if self.best else None
        if any(each.pairs == 2 for each in (*self._against_best.values(), stated) if each):
            found.append(
                f"This answer compares variants on only two {self.comparison.setting.unit}s, so "
                "treat it with caution."
            )
        # A search gives the variants different seeds on purpose, so warn only of missing runs.
        is_missing = any(run.selected and run.status != "done" for e in results for run in e.runs)
        if is_missing and len({frozenset(each.values) for each in results}) > 1:
            found.append(
                "The variants have not finished the same seeds, so each pair is compared on the "
                "seeds that both finished."
            )
        if apart := [name for name, each in self._against_best.items() if not each.pairs]:
            found.append(f"{_subject(apart)} ranked against {self.best} with no seed in common.")
        if ahead := self._affordable_ranking.ahead_of_best:
            found.append(
                f"No variant is ahead of all the others: {_subject(ahead)} ahead of {self.best} on "
                "the seeds that they share. The pairs with the most seeds decided the best."
            )
        return found

    @property
    def warnings(self) -> list[str]:
        """The cautions that must be read with the sentence."""
        found, trained = [], self.comparison.setting.context
        if self.axis.context > trained:
            found.append(
                f"Quality was measured at context {trained:,}, and this {self.axis.cost} is for "
                f"{self.axis.context:,}. At that length, a window or a fixed state may lose more "
                "than is shown."
            )
        absent = [n for n in self.comparison.variants if n not in self.placed and self.fits(n)]
        if absent and self.placed:
            found.append(f"Left out, having no result: {listed(absent)}.")
        if shared := self.best and self.axis.details.get(SHARED, {}).get(self.best):
            found.append(
                f"Beside that cache, {self.best} needs {shared} of fitted matrices, once for all "
                "sequences."
            )
        if level := self.best and self.placed[self.best].guessing:
            found.append(
                f"Even {self.best} is not significantly above {level}. "
                "The task may not have been learned."
            )
        if provisional := [name for name in self.affordable if self.placed[name].run.provisional]:
            found.append(
                f"This answer is provisional: missing runs could change the learning rate of "
                f"{listed(provisional)}."
            )
        if self.comparison.metric in (KL, SAME_TOP):
            noisy = [name for name in self.affordable if self.placed[name].is_rounding_noise]
            if noisy:
                found.append(f"KL is mostly rounding noise of bfloat16 for {listed(noisy)}.")
        return [*found, *lost_notes([self.comparison]), *self._seed_warnings, *self.axis.notes]

    def _place(self, name: str) -> str:
        is_tie = name in self.ties
        is_equal = is_tie and self._against_best[name].is_narrow
        places = {
            "best": name == self.best,
            "tied with the best": is_equal,
            "may be as good": is_tie and not is_equal,
            "outside the budget": name in self.axis.values and not self.fits(name),
            "front": name in self.front,
        }
        return ", ".join(place for place, holds in places.items() if holds)

    @property
    def rows(self) -> list[dict[str, str]]:
        """The comparison's table, with the chosen cost in place of the usual cost columns."""
        axis, metric, rows = self.axis, self.comparison.metric, []
        for result in self.comparison.results:
            name, row = result.run.variant, quality_columns(result, {})
            cost = axis.amount(axis.values[name]) if name in axis.values else ""
            details = {column: texts.get(name, "") for column, texts in axis.details.items()}
            speed = details.pop("speed", "")  # a phrase, which would push the figures out of sight
            rows.append(
                {"variant": name, axis.cost.value: cost.removesuffix(f" {axis.cost}"), **details}
                | {"speed ratio": format_ratio(axis.ratios.get(name)), "place": self._place(name)}
                | {metric.label: row[metric.label]}
                | {"its 95% interval": format_interval(result.quality, metric.form)}
                | row
                | {"lr": f"{result.run.lr:g}" if result.samples and result.run.lr else ""}
                | {"speed": speed}
            )
        return rows

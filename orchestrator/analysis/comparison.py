"""Stored runs as comparisons. The terminal, the pages, the report and Python all show these."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from orchestrator.analysis.difference import Difference
from orchestrator.analysis.guessing import context_chance, is_no_better
from orchestrator.analysis.learning_rate import outcomes_of, swept_seeds
from orchestrator.analysis.metrics import ACCURACY, LONG_CONTEXT, SKEWED, Metric, offered_metrics
from orchestrator.analysis.ranking import Ranking
from orchestrator.analysis.samples import (
    answers_in_test,
    count_in_words,
    estimate_share,
    finished,
    is_share,
    lost_seeds,
    samples_of,
)
from orchestrator.analysis.statistics import Estimate, Samples
from orchestrator.analysis.timed_cells import cells_of, headline_size, speed_notes
from orchestrator.store.reader import (
    DecodeResult,
    Run,
    paired_with,
)
from orchestrator.suite.match import cache_gap
from workers.errors import InputError, suggest
from workers.spec.variants import canonical_name

MEANS = ("bits_per_byte", "accuracy", "sequence_accuracy", "steps_to_99", "bleu", "chance")
FROM_RELEASED = ("kl", "top_agreement")
TESTS = {"downstream": "Scored by lm-eval", "pass-key": "Pass keys", "retrieval": "Retrieval"}


@dataclass(frozen=True)
class VariantResult:
    """One variant at its selected learning rate. Means are over the seeds that it finished."""

    runs: Sequence[Run]
    """All of its runs, at every learning rate."""
    metric: Metric
    values: Samples
    """The metric's stored column for each finished seed, or for each window or question."""
    baseline_values: Samples
    within: float | None
    """The half-width that the suite asks of a paired interval in this metric, if any."""
    on_front: bool
    speed: DecodeResult | None
    baseline_cache_bytes: int = 0

    @cached_property
    def run(self) -> Run:
        """One of its selected runs, which gives the labels and costs that they all share."""
        return min(self.runs, key=lambda run: (not run.selected, run.status != "done"))

    @property
    def samples(self) -> int:
        return len(self.values)

    @property
    def finished(self) -> list[Run]:
        """The runs that its figures come from."""
        return finished(self.runs) if self.values else []

    @property
    def lost(self) -> str:
        """The seeds that diverged or failed, in words. Any answer that names it must say this."""
        return lost_seeds(self.runs)

    @cached_property
    def means(self) -> dict[str, float | None]:
        """Other columns' means. One is None unless every finished seed has a value.

        Otherwise, the steps to 99% would be averaged over only the seeds that got there.
        """
        done = finished(self.runs)
        columns = (*MEANS, *FROM_RELEASED, *(each.column for each in LONG_CONTEXT))
        values = {column: [getattr(run, column) for run in done] for column in columns}
        return {c: fmean(own) if own and None not in own else None for c, own in values.items()}

    def _estimate(self, metric: Metric, values: Samples) -> Estimate | None:
        listed, unit = list(values.values()), self.run.unit
        mean = Estimate.of(listed)
        if is_share(metric, unit, values):
            mean = estimate_share(listed, unit, answers_in_test(self.run, metric))
        elif mean and metric in SKEWED:
            mean = mean.skewed_upwards()
        return mean and mean.through(metric.shown)

    def estimate(self, metric: Metric) -> Estimate | None:
        """Return any metric as it is shown, or None if the variant has no figure for it."""
        return self._estimate(metric, samples_of(self.runs, metric.column))

    @cached_property
    def quality(self) -> Estimate | None:
        """The metric as it is shown. Perplexity is the exponential of the mean loss."""
        return self._estimate(self.metric, self.values)

    def against(self, other: Samples) -> Difference:
        answers = answers_in_test(self.run, self.metric)
        return Difference(self.values, other, self.metric, self.within, self.run.unit, answers)

    @cached_property
    def difference(self) -> Difference | None:
        """The paired difference from the baseline. The baseline itself has none."""
        return None if self.run.variant == self.run.baseline else self.against(self.baseline_values)

    @property
    def change(self) -> Estimate | None:
        """The paired change from the baseline, in the metric's `change_unit`."""
        if self.difference:
            return self.difference.change
        return Estimate(0.0) if self.samples else None

    @property
    def verdict(self) -> str:
        return self.difference.verdict if self.difference else "baseline"

    @property
    def answer(self) -> str:
        """The verdict in full, with any seeds that it leaves out."""
        answer = self.difference.answer if self.difference else self.verdict
        return f"{answer}; {self.lost}" if self.lost and self.samples else answer

    @property
    def context_chance(self) -> float | None:
        """For recall, the accuracy of guessing among the values in the context."""
        return context_chance(self.run.recall) if self.run.recall else None

    @property
    def guessing(self) -> str | None:
        """The kind of guessing that its accuracy is not significantly above, in words."""
        levels = {
            "chance": self.means["chance"],
            "guessing among the values in the context": self.context_chance,
        }
        accuracy = self._estimate(ACCURACY, {run.seed: run.accuracy or 0 for run in self.finished})
        for name, level in levels.items():
            if level and accuracy and is_no_better(accuracy, 100 * level):
                return f"{name} ({100 * level:.3g}%)"
        return None

    @property
    def learning_rate_notes(self) -> list[str]:
        """The reasons to doubt that the selected learning rate is the best."""
        outcomes, run = outcomes_of(self.runs), self.run
        notes = []
        if run.provisional:
            notes.append("learning rate is provisional, because runs of its sweep are missing")
        if self.samples and len(outcomes) > 1 and run.lr in (min(outcomes), max(outcomes)):
            notes.append(f"best learning rate {run.lr:g} is at the edge of the sweep")
            if run.search.lr:  # the other seeds are planned only when the search has ended
                has_ended = outcomes[run.lr].keys() - swept_seeds(outcomes)
                unless = "" if has_ended else " or is not finished"
                notes[-1] += f", so the search reached its limit{unless}"
        return notes

    @property
    def _seed_notes(self) -> list[str]:
        if not (difference := self.difference):
            return []
        notes = []
        if difference.pairs == 2:
            notes.append(f"verdict rests on only two {difference.unit}s, so treat it with caution")
        within, most = difference.within, self.run.search.max_seeds
        selected = [run for run in self.runs if run.selected]
        settled = sum(run.status not in ("pending", "running", "cancelled") for run in selected)
        if within and most and settled >= most and (difference.half_width or 0) > within:
            notes.append(
                f"interval is still wider than ±{self.metric.size_in_words(within)} at the limit "
                f"of {most} seeds, and would need about {difference.pairs_needed:,}"
            )
        return notes

    @property
    def is_rounding_noise(self) -> bool:
        """Whether its KL is under twice what a lossless variant would read in bfloat16."""
        return any(0 < (run.kl or 0) < 2 * (run.kl_floor or 0) for run in self.finished)

    @property
    def mismatch(self) -> str | None:
        """Under `match: cache`, how its cache differs from the baseline's, if it does at all."""
        run, target = self.run, self.baseline_cache_bytes
        if not (run.matched and target) or run.cache_bytes == target:
            return None
        return f"not matched, the cache is {cache_gap(run.cache_bytes, target, run.baseline)}"

    @property
    def notes(self) -> tuple[str, ...]:
        """The reasons not to take its figures at face value."""
        unfinished = Counter(run.status for run in self.runs if run.status != "done")
        lacks_metric = finished(self.runs) and not self.values
        return (
            *([self.mismatch] if self.mismatch else ()),
            *([f"finished without a figure for {self.metric.noun}"] if lacks_metric else ()),
            *(f"{n} of {len(self.runs)} {s.replace('_', ' ')}" for s, n in unfinished.items()),
            *self.learning_rate_notes,
            *self._seed_notes,
            *(f"accuracy is not significantly above {level}" for level in [self.guessing] if level),
            *(["KL is mostly rounding noise of bfloat16"] if self.is_rounding_noise else ()),
            *(speed_notes(self.speed) if self.speed else ()),
        )


@dataclass(frozen=True)
class Comparison:
    """The variants of a suite, task and scale that had the same data, recipe and device."""

    results: list[VariantResult]

    def only(self, variants: Collection[str]) -> "Comparison | None":
        """Return the comparison cut down to these variants and the baseline. No figure changes."""
        kept = [e for e in self.results if e.run.variant in (*variants, e.run.baseline)]
        return Comparison(kept) if any(e.run.variant in variants for e in kept) else None

    @property
    def setting(self) -> Run:
        """One of its runs, which gives the labels and conditions that they all share."""
        return self.results[0].run

    @property
    def metric(self) -> Metric:
        return self.results[0].metric

    @property
    def variants(self) -> list[str]:
        return [each.run.variant for each in self.results]

    @property
    def has_result(self) -> bool:
        return any(each.samples for each in self.results)

    @property
    def baseline(self) -> VariantResult | None:
        return next((each for each in self.results if each.verdict == "baseline"), None)

    @property
    def parameters(self) -> int:
        """The size of its scale, which is that of the baseline."""
        return (self.baseline or self.results[0]).run.parameters

    @property
    def chance(self) -> float | None:
        return next(filter(None, (each.means["chance"] for each in self.results)), None)

    @property
    def context_chance(self) -> float | None:
        return self.results[0].context_chance

    @property
    def devices(self) -> list[str]:
        names = {run.device_name for each in self.results for run in each.runs if run.device_name}
        return sorted(names) or [self.setting.device]

    @property
    def training(self) -> str:
        """The budget, context, recipe, dtype and device, in words."""
        run = max((each.run for each in self.results), key=lambda run: run.train_tokens)
        budget = f"{run.train_tokens:,} tokens at context {run.train_context or run.context:,}"
        return f"{budget} with the {run.recipe} recipe, {self._hardware}"

    @property
    def _hardware(self) -> str:
        return f"in {self.setting.dtype} on {' and '.join(self.devices)}"

    @property
    def conditions(self) -> str:
        run = self.setting
        counts = count_in_words([each.samples for each in self.results if each.samples], run.unit)
        if run.model:
            model = f"The released model {run.model} at context {run.context:,}"
            if run.backend == "transformers":
                versions = {each.run.transformers_version or "" for each in self.results}
                model += f", run by transformers {' and '.join(sorted(versions - {''}))}".rstrip()
            tokens = max(each.run.train_tokens for each in self.results)
            recovered = f" Its conversions are recovered on {tokens:,} tokens." if tokens else ""
            return f"{model}, {self._hardware}; {counts}.{recovered}"
        test = TESTS.get(run.task_kind, "Test split")
        longer = "" if run.train_context in (None, run.context) else f" at context {run.context:,}"
        return f"{test}{longer}, after {self.training}; {counts}."


def _comparison(
    variants: dict[str, list[Run]], cells: Sequence[DecodeResult], wanted: Metric | str | None
) -> Comparison:
    setting = next(iter(variants.values()))[0]
    offered = offered_metrics(run for runs in variants.values() for run in runs)
    metric = next((each for each in offered if wanted in (each, each.name)), offered[0])
    within = setting.search.within if metric == offered[0] else None
    values = {name: samples_of(runs, metric.column) for name, runs in variants.items()}
    costs = {n: r.cache_bytes if r.has_cache else r.parameters for n, (r, *_) in variants.items()}
    front = Ranking({name: own for name, own in values.items() if own}, costs, metric).front
    timed = paired_with(cells_of(setting, cells), setting.baseline)
    size = headline_size(timed)
    speeds = {cell.variant: cell for cell in timed if (cell.context, cell.batch) == size}
    baseline = values.get(setting.baseline, {})
    target = costs.get(setting.baseline, 0)
    return Comparison(
        [
            VariantResult(
                runs, metric, values[n], baseline, within, n in front, speeds.get(n), target
            )
            for n, runs in variants.items()
        ]
    )


def _spelling(name: str, variants: Iterable[str]) -> str | None:
    wanted = canonical_name(name).lower()
    return next((variant for variant in variants if variant.lower() == wanted), None)


def require_baseline(name: str, variants: Iterable[str]) -> None:
    """Refuse a baseline that is none of `variants`, in any letter case or under an alias."""
    if _spelling(name, known := list(dict.fromkeys(variants))) is None:
        way_out = suggest(name, known) if known else "there are no training runs to compare"
        raise InputError(f'baseline: "{name}" is not among the trained variants; {way_out}')


def compare(
    runs: Sequence[Run],
    cells: Sequence[DecodeResult],
    metric: Metric | str | None = None,
    baseline: str | None = None,
) -> list[Comparison]:
    """Group one suite's runs and timed cells into comparisons.

    A task that lacks `metric` gets its headline metric. `baseline` takes the place of the suite's
    own in every run; in a comparison that lacks that variant, nothing is paired.
    """
    if baseline is not None:
        name = _spelling(baseline, (run.variant for run in runs)) or canonical_name(baseline)
        # Seeds were added for the intervals against the suite's baseline, so the limit is theirs.
        runs = [
            run
            if run.baseline == name
            else replace(run, baseline=name, search=replace(run.search, max_seeds=None))
            for run in runs
        ]
    groups: dict[tuple[str, ...], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        groups[run.task, run.scale, run.comparison_id][run.variant].append(run)
    return [_comparison(variants, cells, metric) for variants in groups.values()]

"""The values that a variant's mean and interval are taken over.

A trained model has one for each seed. A released model has no seed, and its uncertainty is the
choice of test data, so it has one for each window of the text, each question or each prompt.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from orchestrator.analysis.metrics import SEQUENCES, Metric
from orchestrator.analysis.number_format import counted
from orchestrator.analysis.statistics import Estimate, Samples, paired_shares, share_of
from orchestrator.store.reader import Run, Unit
from workers.spec.events import Score

LOST = {"diverged": "diverged", "failed": "failed", "out_of_memory": "ran out of memory"}
# A few prompts cannot show how alike the answers to one prompt are, so at least this is assumed.
PROMPT_CORRELATION = 0.25


def finished(runs: Sequence[Run]) -> list[Run]:
    """Return those of a variant's runs that its figures come from."""
    return [run for run in runs if run.selected and run.status == "done"]


def lost_seeds(runs: Sequence[Run]) -> str:
    """Say which of a variant's seeds ended without a result, as "1 of 2 seeds diverged"."""
    statuses = Counter(run.status for run in runs if run.selected)
    total = count_in_words([statuses.total()])
    lost = (f"{n} of {total} {LOST[status]}" for status, n in statuses.items() if status in LOST)
    return " and ".join(lost)


def _equally_weighted(score: Score) -> Samples:
    """Return values whose plain mean and variance are those of the items' weighted mean.

    A text's last window is shorter than the others. Scaling each deviation by its item's size is
    the usual linearisation of a ratio, and it carries over to paired differences. An empty item,
    such as a window without key tokens, is no evidence and is left out.
    """
    if not (score.items and score.item_sizes):
        return dict(enumerate(score.items or [score.value]))
    usual = fmean(filter(None, score.item_sizes))
    return {
        place: score.value + (item - score.value) * size / usual
        for place, (item, size) in enumerate(zip(score.items, score.item_sizes, strict=True))
        if size
    }


def _items(run: Run, column: str) -> Samples:
    scores = {score.metric: score for score in run.scores}
    if column in scores:
        return _equally_weighted(scores[column])
    if column == "bits_per_byte" and run.loss and run.bits_per_byte:
        return {at: nats * run.bits_per_byte / run.loss for at, nats in _items(run, "loss").items()}
    return {} if (value := run.value(column)) is None else {0: value}


def samples_of(runs: Sequence[Run], column: str) -> Samples:
    done = finished(runs)
    if done and done[0].unit != "seed":
        return _items(done[0], column)
    return {run.seed: value for run in done if (value := run.value(column)) is not None}


def is_share(metric: Metric, unit: Unit, *samples: Samples) -> bool:
    """Return whether a metric counts right answers. lm-eval has many names for those that do."""
    values = {value for own in samples for value in own.values()}
    return metric.scale == "per cent" or (unit == "question" and values <= {0, 1})


def answers_in_test(run: Run, metric: Metric) -> float | None:
    """Return the number of right or wrong answers in a run's test, if the store has it.

    Answers that share a prompt count as fewer independent ones, by Kish's design effect.
    """
    sizes = next((each.item_sizes for each in run.scores if each.metric == metric.column), None)
    if run.unit == "prompt" and sizes:
        together = fmean(sizes, sizes)
        return sum(sizes) / (1 + PROMPT_CORRELATION * (together - 1))
    if run.scored_tokens and metric == SEQUENCES:
        return run.scored_tokens // run.context
    return run.scored_tokens


def estimate_share(
    values: Sequence[float], unit: Unit, answers: float | None, paired: bool = False
) -> Estimate | None:
    """Estimate a share, or its paired difference. Unlike t's, the interval is never a point.

    Questions get the interval of their count. Seeds, windows and prompts get t's, widened to that
    of the `answers` that they hold. Equal seeds count once there, as they may have answered alike.
    """
    spread, distinct = Estimate.of(values), set(values)
    if spread is None or spread.low is None:
        return spread

    def of_count(count: float) -> Estimate:
        gained = fmean(max(0, value) for value in values)
        if paired:
            return paired_shares(gained, gained - spread.mean, count)
        return share_of(spread.mean, count)

    if unit == "question" or not answers:
        has_partial_credit = len(distinct) > 1 and not distinct <= {-1, 0, 1}
        return spread if has_partial_credit else of_count(len(values))
    least = of_count(answers * len(distinct) if unit == "seed" else answers)
    ends = [end for end in (spread.low, spread.high, least.low, least.high) if end is not None]
    return Estimate(spread.mean, min(ends), max(ends))


def count_in_words(counts: Sequence[int], unit: Unit = "seed") -> str:
    """Describe the variants' numbers of samples, such as "3 to 6 seeds"."""
    if not counts:
        return "no finished seed" if unit == "seed" else "no result"
    low, high = min(counts), max(counts)
    return f"{low:,} to {high:,} {unit}s" if low < high else counted(high, unit)


def what_varies(unit: Unit) -> str:
    """Name what an interval is taken over."""
    over = {
        "window": "the windows of the test text",
        "question": "the task's questions",
        "prompt": "the prompts that the questions share",
    }
    return f"{over[unit]}, since a released model has no seeds" if unit in over else "seeds"

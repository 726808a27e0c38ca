"""The measures of quality, and how each is averaged, compared and written."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from typing import Literal

from orchestrator.analysis.number_format import format_number
from orchestrator.store.reader import Run
from workers.errors import InputError
from workers.spec.events import Score


def _exp(nats: float) -> float:
    return math.exp(min(nats, 700))  # two seeds that are far apart can give a bound that overflows


@dataclass(frozen=True)
class Metric:
    """A measure of quality. `form` and `change_form` are format specifications."""

    name: str
    label: str
    column: str
    """The column of `results` in which means and paired differences are taken."""
    higher_is_better: bool
    scale: Literal["exponential", "per cent", "plain"]
    form: str
    change_unit: str
    change_form: str = "+.1f"
    margin: float = 1
    """A change of at most this size, in `change_unit`, is small enough to be called "the same"."""

    @property
    def noun(self) -> str:
        return self.label.removesuffix(" %").removesuffix(" (nats)")

    @property
    def title(self) -> str:
        """The title of an axis that shows this metric."""
        return f"{self.noun} (%)" if self.scale == "per cent" else self.label

    def change_in_words(self, change: float) -> str:
        """Return a change with its sign and unit, such as "+1.5%"."""
        return self.with_unit(format_number(change, self.change_form))

    def size_in_words(self, size: float) -> str:
        """Return the size of a change with its unit, such as "1.5%" or "1 point".

        It is rounded up to two significant digits, so that a bound is never understated.
        """
        rounded = Context(prec=2, rounding=ROUND_CEILING).create_decimal(f"{size:.9g}")
        return self.with_unit(f"{float(rounded):,g}")

    def with_unit(self, number: str) -> str:
        unit = self.change_unit.removesuffix("s") if number == "1" else self.change_unit
        return f"{number}%" if unit == "%" else f"{number} {unit}"

    def shown(self, mean: float) -> float:
        """Convert a mean of the stored column to the unit in which it is shown."""
        if self.scale == "exponential":
            return _exp(mean)
        return 100 * min(1, max(0, mean)) if self.scale == "per cent" else mean

    def in_change_unit(self, difference: float) -> float:
        """Convert a difference of the stored column to `change_unit`."""
        if self.scale == "exponential":
            return 100 * (_exp(difference) - 1)
        return 100 * difference if self.scale == "per cent" else difference

    def shown_change(self, difference: float) -> float:
        """Convert as `in_change_unit` does, but cut a change in accuracy at ±100 points."""
        change = self.in_change_unit(difference)
        return min(100, max(-100, change)) if self.scale == "per cent" else change


PERPLEXITY = Metric("perplexity", "perplexity", "loss", False, "exponential", ".3f", "%")
BITS = Metric(
    "bits_per_byte", "bits/byte", "bits_per_byte", False, "plain", ".3f", "bits", "+.3f", 0.01
)
LOSS = Metric("loss", "loss (nats)", "loss", False, "plain", ".4f", "nats", "+.4f", 0.01)
ACCURACY = Metric("accuracy", "accuracy %", "accuracy", True, "per cent", ".1f", "points")
SEQUENCES = Metric(
    "sequence_accuracy", "sequences right %", "sequence_accuracy", True, "per cent", ".1f", "points"
)
BLEU = Metric("bleu", "BLEU", "bleu", True, "plain", ".1f", "BLEU")
KL = Metric("kl", "KL (nats)", "kl", False, "plain", ".4f", "nats", "+.4f", 0.001)
SAME_TOP = Metric(
    "top_agreement", "same top choice %", "top_agreement", True, "per cent", ".1f", "points"
)
KL_SECOND_HALF, KL_P99, KL_KEY_TOKENS = (
    replace(KL, name=name, label=label, column=name, margin=margin)
    for name, label, margin in (
        ("kl_second_half", "second-half KL (nats)", 0.001),
        ("kl_p99", "99th-percentile KL (nats)", 0.01),
        ("kl_key_tokens", "key-token KL (nats)", 0.01),
    )
)
RETRIEVAL, RETRIEVAL_KEYS, RETRIEVAL_CHAINS = (
    replace(ACCURACY, name=name, label=label, column=name)
    for name, label in (
        ("retrieval", "retrieval kept %"),
        ("retrieval_keys", "keys kept %"),
        ("retrieval_chains", "chains kept %"),
    )
)
SKEWED = KL_P99, KL_KEY_TOKENS  # each rests on a few tokens
LONG_CONTEXT = KL_SECOND_HALF, KL_P99, KL_KEY_TOKENS, RETRIEVAL, RETRIEVAL_KEYS, RETRIEVAL_CHAINS

_OF_KIND = {
    "language": (PERPLEXITY, BITS, ACCURACY, LOSS),
    "synthetic": (ACCURACY, SEQUENCES, LOSS),
    "translation": (BLEU, ACCURACY, LOSS),
}


def metrics_of(task_kind: str) -> tuple[Metric, ...]:
    """Return the metrics that a kind of task measures, with its headline metric first."""
    return _OF_KIND.get(task_kind, (ACCURACY, LOSS))


def _downstream_metric(score: Score) -> Metric:
    name, higher = score.metric, score.higher_is_better
    if re.fullmatch(r"(.*: )?(acc(_\w+)?|exact_match)( \(.*)?", name) and 0 <= score.value <= 1:
        return Metric(name, f"{name} %", name, higher, "per cent", ".1f", "points")
    return Metric(name, name, name, higher, "plain", ".4g", name, "+.3g", 0.01)


def offered_metrics(runs: Iterable[Run]) -> tuple[Metric, ...]:
    """Return the metrics of one task's runs.

    Those of a downstream task, and those of long contexts, come with the results.
    """
    runs = list(runs)
    kind = runs[0].task_kind if runs else ""
    if kind == "downstream" and (scores := next((run.scores for run in runs if run.scores), ())):
        return tuple(map(_downstream_metric, scores))
    measured = {score.metric for run in runs for score in run.scores}
    long_context = (metric for metric in LONG_CONTEXT if metric.column in measured)
    if kind == "language" and any(run.model for run in runs):
        return *metrics_of(kind), KL, SAME_TOP, *long_context
    return *long_context, *metrics_of(kind)


def metric_name(typed: str, runs: Iterable[Run]) -> str:
    """Return the name of a metric that some of these runs have, as typed in any letter case."""
    tasks = defaultdict(list)
    for run in runs:
        tasks[run.suite, run.task, run.scale].append(run)
    offered = [metric for own in tasks.values() for metric in offered_metrics(own)]
    for metric in offered:
        if typed.strip().lower() in (metric.name.lower(), metric.noun.lower()):
            return metric.name
    names = ", ".join(dict.fromkeys(metric.name for metric in offered))
    way_out = f"choose from {names}" if names else "leave it out"
    raise InputError(f'--metric: no task here measures "{typed}"; {way_out}')

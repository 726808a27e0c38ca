import math
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.analysis.comparison import compare
from orchestrator.analysis.display import comparison_rows
from orchestrator.analysis.metrics import BITS, LOSS, PERPLEXITY
from orchestrator.analysis.number_format import format_number
from orchestrator.analysis.speed_ratio import format_ratio, speed_verdict
from orchestrator.analysis.statistics import Estimate
from tests.orchestrator.analysis.test_comparison import runs

METRICS = PERPLEXITY, LOSS, BITS
UNCLEAR = "not distinguishable"


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (-0.04, "+.1f", "0.0"),
        (0.04, "+.1f", "0.0"),
        (-0.06, "+.1f", "-0.1"),
        (-0.2, ",.0f", "0"),
        (-1e-9, ".0%", "0%"),
        (-100.0, "+.1f", "-100.0"),
        (None, ".1f", ""),
    ],
)
def test_a_number_that_rounds_to_zero_has_no_sign(value, form, text):
    assert format_number(value, form) == text


def test_a_small_change_that_is_significant_gets_the_digits_that_show_it():
    stored = runs("mha", [2, 2, 2]) + runs("other", [1.9999, 1.99989, 1.99991])
    row = comparison_rows(*compare(stored, []))[1]
    # -0.0001 nats, give or take 4.303 × 0.00001 / √3.
    assert (row["change %"], row["95% interval"]) == ("-0.010", "-0.012 to -0.008")
    assert PERPLEXITY.change_in_words(-0.01) == "0.0%"


def sizes(least, most):
    """Positive numbers, as likely in one power of ten as in another."""
    return st.floats(least, most).map(lambda exponent: 10**exponent)


@settings(max_examples=150)
@given(sizes(-12, 1.5), sizes(-12, 1.5), st.sampled_from([-1, 1]), st.sampled_from(METRICS))
def test_a_printed_interval_is_short_and_gives_the_printed_verdict(gap, spread, sign, metric):
    def scored(name, values):
        made = zip(runs(name, [1] * 3), values, strict=True)
        return [replace(run, **{metric.column: value}) for run, value in made]

    values = [99 + sign * gap + spread * n for n in (-1, 0, 1)]
    (comparison,) = compare(scored("mha", [99] * 3) + scored("other", values), [], metric)
    row = comparison_rows(comparison)[1]
    texts = row[f"change {metric.change_unit}"], *row["95% interval"].split(" to ")
    mean, low, high = map(float, texts)
    assert low <= mean <= high
    assert row["verdict"] == ("worse" if low > 0 else "better" if high < 0 else UNCLEAR)
    assert max(map(len, texts)) <= 14


@settings(max_examples=150)
@given(sizes(-9, 1.7), sizes(-9, 1.7), st.sampled_from([-1, 1]))
def test_a_printed_ratio_is_short_and_gives_the_printed_verdict(log, half, sign):
    ratio = Estimate(sign * log, sign * log - half, sign * log + half).through(math.exp)
    texts = re.fullmatch(r"(.+)× \((.+) to (.+)\)", format_ratio(ratio)).groups()
    mean, low, high = map(float, texts)
    assert low <= mean <= high
    assert speed_verdict(ratio) == ("faster" if low > 1 else "slower" if high < 1 else UNCLEAR)
    assert max(map(len, texts)) <= 18


def test_two_seeds_that_are_far_apart_give_a_power_of_ten():
    row = comparison_rows(*compare(runs("mha", [2, 2]) + runs("other", [2, 9]), []))[1]
    assert row["95% interval"] == f"-100.0 to {100 * math.exp(3.5 + 12.7062 * 3.5):+.2e}"

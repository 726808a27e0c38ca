"""The intervals of shares of right answers, against scipy, published values and simulation."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy import stats

from orchestrator.analysis.comparison import Comparison, compare
from orchestrator.analysis.display import comparison_rows
from orchestrator.analysis.metrics import ACCURACY, KL, SAME_TOP, SEQUENCES
from tests.orchestrator.analysis.test_comparison import runs
from workers.spec.events import Score


def scored(items, metric="accuracy", kind="pass-key", tokens=None, shown=None):
    """Compare variants of a released model, from each one's value on each item."""
    stored = []
    for name, own in zip(("mha", "other"), items, strict=False):
        score = Score(0, metric, float(np.mean(own)), True, None, list(map(float, own)))
        keys = {"model": "m", "task_kind": kind, "scored_tokens": tokens}
        stored += [replace(run, scores=(score,)) for run in runs(name, [1.0], **keys)]
    return compare(stored, [], shown)[0].results


def trained(shares, tokens, metric=ACCURACY):
    keys = {"task_kind": "synthetic", "scored_tokens": tokens, "context": 16}
    stored = [
        replace(run, **{metric.column: float(share)})
        for name, own in zip(("mha", "other"), shares, strict=False)
        for run, share in zip(runs(name, [1.0] * len(own), **keys), own, strict=True)
    ]
    return compare(stored, [], metric)[0].results


def ends(estimate, unit=100):
    return [estimate.low / unit, estimate.high / unit]


def exact(right, count):
    return pytest.approx(list(stats.binomtest(right, count).proportion_ci()))


@pytest.mark.parametrize(("right", "count"), [(10, 10), (0, 10), (9, 10), (81, 263)])
@pytest.mark.parametrize(
    ("metric", "kind", "unit"),
    [("accuracy", "pass-key", 100), ("acc_norm", "downstream", 100), ("em", "downstream", 1)],
)
def test_right_answers_to_questions_get_the_exact_interval(right, count, metric, kind, unit):
    (found,) = scored([[1] * right + [0] * (count - right)], metric, kind)
    assert ends(found.quality, unit) == exact(right, count)


def test_paired_answers_get_the_published_interval():
    # Fagerland, Lydersen and Laake (2014), Statistics in Medicine 33: the pairs 1, 1, 7 and 12.
    before, after = [1] + [1] + [0] * 7 + [0] * 12, [1] + [0] + [1] * 7 + [0] * 12
    change = scored([after, before])[1].change
    assert [change.mean / 100, *ends(change)] == pytest.approx([-0.286, -0.508, -0.013], abs=6e-4)


@pytest.mark.parametrize("other", [0, 1])
def test_ten_questions_without_variation_leave_a_wide_interval_of_the_change(other):
    change = scored([[1] * 10, [other] * 10])[1].change
    assert change.low <= change.mean <= change.high
    assert change.high - change.low > 40


def test_partial_credit_and_other_measures_keep_student_s_interval():
    credit = [0.4, 0.5, 0.45, 0.6]
    expected = stats.ttest_1samp(credit, 0).confidence_interval()
    assert ends(scored([credit], "acc", "downstream")[0].quality) == pytest.approx(expected)
    assert scored([[0, 0, 0]], "kl", "language", 300, KL)[0].quality.high == 0


def test_full_agreement_in_every_window_gets_the_interval_of_its_tokens():
    base, other = scored([[1] * 4] * 2, "top_agreement", "language", 400, SAME_TOP)
    assert ends(base.quality) == exact(400, 400)
    assert other.change.low < -0.5


@pytest.mark.parametrize(("metric", "count"), [(ACCURACY, 3200), (SEQUENCES, 200)])
def test_equal_seeds_get_the_interval_of_one_test_set(metric, count):
    base, other = trained([[1, 1, 1]] * 2, 3200, metric)
    assert ends(base.quality) == exact(count, count)
    assert other.change.low < 0 < other.change.high


def test_a_narrow_interval_is_not_rounded_to_a_point():
    rows = comparison_rows(Comparison(trained([[1, 1, 1]] * 2, 30_000)))
    assert rows[1]["95% interval"] == "-0.01 to +0.01"  # 3 in 30,000


def test_equal_seeds_on_a_test_of_unknown_size_count_as_one_answer_each():
    assert ends(trained([[1, 1, 1]], None)[0].quality) == exact(3, 3)


@pytest.mark.parametrize("count", [10, 30])
def test_the_paired_interval_covers_at_every_rate_of_gains_and_losses(count):
    outcomes = [(up, down) for up in range(count + 1) for down in range(count + 1 - up)]
    counts = np.array([(up, down, count - up - down) for up, down in outcomes])
    pairs = (np.repeat([[0, 1, 1], [1, 0, 1]], each, axis=1) for each in counts)
    low, high = np.array([ends(scored(each)[1].change) for each in pairs]).T
    coverage = [
        stats.multinomial.pmf(counts, count, [up, down, 1 - up - down])
        @ ((low <= up - down) & (up - down <= high))
        for up, down in product([0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.45], repeat=2)
    ]
    assert min(coverage) > 0.92
    assert np.mean(coverage) > 0.95


@pytest.mark.parametrize("share", [0.9995, 0.997, 0.98, 0.6])
@pytest.mark.parametrize("unit", ["seed", "seed with the same answers", "window"])
def test_seeds_and_windows_cover_a_share_and_its_change(unit, share):
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        right = random.binomial(200, share, 1 if "same" in unit else 3) * np.ones(3) / 200
        if unit == "window":
            _, found = scored([[1] * 3, right], "top_agreement", "language", 600, SAME_TOP)
        else:
            _, found = trained([[1] * 3, right], 200)
        (low, high), (least, most) = ends(found.quality), ends(found.change)
        covered.append([low <= share <= high, least <= share - 1 <= most])
    assert np.mean(covered, axis=0).min() >= 0.93

"""The intervals of the measures of long contexts cover the true values of simulated data."""

import math
from types import SimpleNamespace

import numpy as np
from scipy.stats import norm

from orchestrator.analysis.comparison import VariantResult
from orchestrator.analysis.metrics import KL_KEY_TOKENS, KL_P99, RETRIEVAL
from orchestrator.analysis.samples import samples_of
from workers.scoring import kl_profile
from workers.scoring.items import mean_of, numbered


def result_of(scores, metric, unit):
    run = SimpleNamespace(selected=True, status="done", unit=unit, scored_tokens=50)
    run.scores = numbered(scores)
    return VariantResult([run], metric, samples_of([run], metric.column), {}, None, False, None)


def covers(result, true):
    return result.quality.low <= true <= result.quality.high


def test_the_percentile_and_the_key_tokens_allow_for_windows_that_differ():
    """A token's KL is log-normal, with a part that its whole window shares."""
    random, spread, tail, keys = np.random.default_rng(0), math.hypot(0.5, 1.5), [], []
    for _ in range(300):
        kl = np.exp(0.5 * random.normal(size=(8, 1)) + 1.5 * random.normal(size=(8, 1024)))
        windows = [kl_profile.Window(x, np.arange(1024), random.random(1024) < 0.02) for x in kl]
        scores = kl_profile.scores(windows, 1024)
        tail.append(covers(result_of(scores, KL_P99, "window"), math.exp(spread * norm.ppf(0.99))))
        keys.append(covers(result_of(scores, KL_KEY_TOKENS, "window"), math.exp(spread**2 / 2)))
    assert 0.9 < np.mean(tail) < 0.99
    assert 0.86 < np.mean(keys) < 0.99


def test_windows_without_key_tokens_give_no_interval():
    keys = mean_of("kl_key_tokens", [np.array([]), np.array([1.0, 3.0]), np.array([])], False)
    quality = result_of([keys], KL_KEY_TOKENS, "window").quality
    assert (quality.mean, quality.low) == (2, None)


def test_retrieval_allows_for_answers_that_fail_together():
    """Two answers to one prompt have a correlation of a half."""
    random = np.random.default_rng(0)
    for share in (0.5, 0.75, 0.9):
        covered = []
        for _ in range(300):
            right = random.random((5, 10)) < random.beta(share, 1 - share, (5, 1))
            result = result_of([mean_of("retrieval", list(right), True)], RETRIEVAL, "prompt")
            covered.append(covers(result, 100 * share))
        assert np.mean(covered) > 0.92
    perfect = mean_of("retrieval", [np.ones(10)] * 5, True)
    assert round(result_of([perfect], RETRIEVAL, "prompt").quality.low) == 79

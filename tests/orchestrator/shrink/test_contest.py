"""The search, on a model of SmolLM2's cache whose KL follows a formula."""

import json
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from orchestrator.resolution.released_config import read_config
from orchestrator.shrink.answer import Line
from orchestrator.shrink.contest import DECIDE, REPORT, SCREEN, Contest
from orchestrator.shrink.suite import ShrinkSuite, divide_windows
from orchestrator.suite.question import Question
from tests.released_models import LLAMA
from workers.errors import InputError
from workers.spec.events import Score

HARDNESS = {SCREEN: [1.1], DECIDE: [0.8, 1.1], REPORT: [0.9, 1, 1, 1.1]}


def offers_of(engine, family="llama"):
    keys = json.loads(json.dumps(LLAMA | {"model_type": family, "head_dim": 64}))
    model = read_config(keys, 128, "auto").model
    return list(ShrinkSuite(None, Question(engine=engine), model, {}, {}).offers)


@pytest.fixture(scope="module")
def offers():
    return offers_of("llama.cpp")


@pytest.fixture(scope="module")
def own():
    return offers_of("transformers")


def rounding(candidate, keys=0.028, values=0.003):
    """Each bit quarters the error, from the KL of keys and of values at 4.5 bits."""
    return keys / 4 ** (candidate.bits[0] - 4.5) + values / 4 ** (candidate.bits[1] - 4.5)


def play(offers, kl, share=math.inf, max_kl=None):
    """Return the contest at its end, and its runs. `kl` gives a window's KL, or None to fail."""
    whole, stages = offers[0].released.cache_layout().stored_bytes(128), {s: {} for s in HARDNESS}
    made = []
    while True:
        choosing = [stages[SCREEN], stages[DECIDE]]
        contest = Contest(offers, choosing, stages[REPORT], share * whole, max_kl)
        if not (runs := contest.next_runs()):
            return contest, made
        for stage, each in runs:
            assert (stage, each.name) not in made
            made.append((stage, each.name))
            items = [(kl(each, stage, n) or 0) * x for n, x in enumerate(HARDNESS[stage])]
            mean = sum(items) / len(items)
            stages[stage][each.name] = SimpleNamespace(
                status="done" if mean else "failed",
                error=None if mean else "the model cannot be fitted: no gradient",
                kl=mean,
                kl_floor=None,
                scored_tokens=128 * len(items),
                scores=[Score(0, "kl", mean, False, items=items)],
            )


@pytest.mark.parametrize("share", [0.29, 0.32, 0.35, 0.41, 0.5, 0.55])
@pytest.mark.parametrize("sensitive", [(0.028, 0.003), (0.003, 0.028)], ids=["keys", "values"])
def test_a_few_runs_find_what_scoring_every_pair_would(offers, share, sensitive):
    contest, made = play(offers, lambda each, *_: rounding(each, *sensitive), share)
    least = min(rounding(e, *sensitive) for e in offers if e.cache_bytes <= contest.budget)
    assert rounding(contest.winner, *sensitive) == least
    assert [name for stage, name in made if stage == REPORT] == [contest.winner.name]
    assert len(made) <= 11
    assert not any("balanced" in name for _, name in made)


@pytest.mark.parametrize("most", [0.0005, 0.003, 0.011, 0.02, 0.029, 0.1])
def test_the_smallest_cache_within_a_cost_is_that_of_scoring_every_pair(offers, most):
    contest, made = play(offers, lambda each, *_: rounding(each), max_kl=most)
    assert contest.winner.cache_bytes == min(e.cache_bytes for e in offers if rounding(e) <= most)
    assert len(made) <= 20


def own_loss(each, *_):
    """A fit gains a factor, dropped tokens add their own loss, and merged heads lose most."""
    dropped = 1 - each.layout.slots[0].rows(128) / 128
    gain = 1 if each.layout.shared_bytes() else 3
    return gain * rounding(each, 0.004, 0.002) + dropped**4 / 3 if each.model.cache else 2.5


@pytest.mark.parametrize("share", [0.08, 0.125, 0.2, 0.25, 0.3, 0.5])
def test_a_few_runs_find_the_best_of_our_own_caches(own, share):
    contest, made = play(own, own_loss, share)
    assert contest.winner is min((e for e in own if e.cache_bytes <= contest.budget), key=own_loss)
    assert len(made) <= 11 < len(own) / 5


@pytest.mark.parametrize("most", [0.0005, 0.01, 0.04, 0.15])
def test_the_smallest_of_our_own_caches_within_a_cost_is_found(own, most):
    contest, made = play(own, own_loss, max_kl=most)
    smallest = min(e.cache_bytes for e in own if 1.1 * own_loss(e) <= most)
    assert (contest.winner.cache_bytes <= smallest, own_loss(contest.winner) <= most) == (
        True,
        True,
    )
    assert len(made) <= 24


def test_a_model_that_cannot_be_fitted_gets_a_format_that_needs_no_fit(own):
    contest, _ = play(own, lambda e, *_: None if e.layout.shared_bytes() else own_loss(e), 0.4)
    assert contest.winner.name == "int4-recent"
    assert contest.refused == contest.lost != {}


def test_a_winner_that_exceeds_the_cost_on_fresh_windows_gives_way(offers):
    def kl(each, stage, _):
        return rounding(each) * (2 if stage == REPORT else 1)

    contest, _ = play(offers, kl, max_kl=0.04)
    assert contest.report[contest.winner.name].kl <= 0.04 < contest.report["q4_0"].kl


def test_a_gain_too_small_to_matter_does_not_buy_a_slow_pair(offers):
    assert play(offers, lambda each, *_: rounding(each), 0.9)[0].winner.name == "q8_0"


@pytest.mark.parametrize("question", [{"share": 0.54}, {"max_kl": 0.4}], ids=str)
@pytest.mark.parametrize(
    ("factors", "is_recommended"),
    [
        ((0.01, 0.012), True),
        ((0.9, 0.9), False),  # significant, but small
        ((0.02, 1.3), False),  # large, but not significant
        ((None, None), False),  # it cannot be balanced
    ],
)
def test_balancing_is_recommended_only_where_it_gains_significantly(
    offers, question, factors, is_recommended
):
    def kl(each, _, window):
        factor = factors[window % 2] if each.model.balanced else 1
        return factor and factor * rounding(each, 70, 7)

    contest, made = play(offers, kl, **question)
    assert any("balanced" in name for _, name in made)
    assert contest.winner.model.balanced == is_recommended


@pytest.mark.parametrize(("factor", "is_recommended"), [(0.01, True), (0.5, False)])
def test_one_window_shows_only_an_obvious_gain_of_balancing(offers, factor, is_recommended):
    contest, _ = play(offers, partial(collapsing, factor), 0.54)
    short = replace(contest, choosing=contest.choosing[:1])
    assert short.winner.model.balanced == is_recommended


def collapsing(factor, each, *_):
    return rounding(each, 70, 7) * (factor if each.model.balanced else 1)


def line_of(contest):
    whole = contest.candidates[0].released.cache_layout().stored_bytes(128)
    evidence = SimpleNamespace(whole=whole, released=SimpleNamespace(model=None))
    return Line("llama.cpp", evidence, Question(), contest)


@pytest.mark.parametrize(
    ("family", "share", "warned"),
    [("granitemoe", 0.5, True), ("granitemoe", 0.8, False), ("llama", 0.5, False)],
)
def test_an_answer_that_can_abort_its_engine_has_a_warning(monkeypatch, family, share, warned):
    def kl(each, *_):
        return rounding(each, 7, 7) if "f16" not in each.name else rounding(each, 1, 1)

    monkeypatch.setattr(Line, "_cost", None)
    contest, _ = play(offers_of("llama.cpp", family), kl, share)
    assert ("f16" in contest.winner.name) == (share > 0.5)
    assert any("graph_max_nodes" in each for each in line_of(contest).warnings) == warned


def test_the_alternatives_to_a_balanced_winner_are_balanced_too(offers):
    contest, _ = play(offers, partial(collapsing, 0.2), 0.5)
    larger, fast = line_of(contest)._alternatives(SimpleNamespace(speed=None))
    assert "far better, and is not slow: q8_0-balanced (" in larger
    assert "Of those that are not slow, q4_0-balanced (" in fast


def test_where_nothing_meets_a_cost_the_nearest_is_the_least_that_was_measured(offers):
    contest, _ = play(offers, partial(collapsing, 0.2), max_kl=1e-12)
    nearest = min(contest.screened, key=contest.kl)
    assert f"The nearest is {nearest.name} (" in line_of(contest).sentence


@pytest.mark.parametrize(
    ("lengths", "ranges"),
    [
        ([100] * 30, [[0, 1], [1, 3], [3, 7]]),
        ([50] * 30, [[0, 2], [2, 6], [6, 14]]),
        ([100, 100, 100, 40], [[0, 1], [1, 2], [2, 4]]),
        ([100, 20], [[0, 1], [1, 2]]),
        ([10, 10, 10], [[0, 1], [1, 3]]),
    ],
)
def test_the_stages_share_no_window(lengths, ranges):
    assert list(divide_windows(lengths, 100).values()) == ranges


def test_one_window_cannot_both_choose_and_confirm():
    with pytest.raises(InputError, match="add text"):
        divide_windows([100], 100)

"""The choice of a learning rate, as the function and the view make it on both kinds of store."""

from random import Random

import pytest

from orchestrator.analysis.comparison import compare
from orchestrator.analysis.learning_rate import (
    DIVERGED,
    choose_learning_rate,
    compared_losses,
    outcomes_of,
    swept_seeds,
)
from orchestrator.store.reader import Reader
from tests.orchestrator.analysis.stores import store_of

D = DIVERGED
LOW, MIDDLE, HIGH = 0.001, 0.01, 0.1
# For each learning rate, the outcomes of seeds 0, 1, ...; the choice; and if it is provisional.
CASES = {
    "complete": ({LOW: [3, 3.5], MIDDLE: [2, 2.5]}, MIDDLE, False),
    "winner misses a run": ({LOW: [3, 3.5], MIDDLE: [2, None]}, MIDDLE, True),
    "loser misses a hard seed": ({LOW: [3, None], MIDDLE: [2, 9]}, MIDDLE, True),
    "winner misses an easy seed": ({LOW: [1, 9], MIDDLE: [None, 8]}, MIDDLE, True),
    "divergence counts": ({LOW: [3, 3], MIDDLE: [2, D]}, LOW, False),
    "divergence on an unshared seed": ({LOW: [3, None], MIDDLE: [2, D]}, MIDDLE, True),
    "later seeds at the winner alone": ({LOW: [3], MIDDLE: [2, D, 9, None]}, MIDDLE, False),
    "a third's failure hides no divergence": (
        {LOW: [3, 3], MIDDLE: [2, D], HIGH: [4, None]},
        LOW,
        True,
    ),
    "a third's divergence drops no seed": (
        {LOW: [2, 5], MIDDLE: [3, 3], HIGH: [1, D]},
        MIDDLE,
        False,
    ),
    "equal divergences": ({LOW: [D, 1, 5], MIDDLE: [9, D, 4]}, MIDDLE, False),
    "no outcome yet": ({LOW: [None, None], MIDDLE: [3, 3], HIGH: [2, 2]}, HIGH, True),
    "no seed in common": ({LOW: [3, None], MIDDLE: [None, 2]}, MIDDLE, True),
    "tie": ({MIDDLE: [2], LOW: [2]}, LOW, False),
    "all diverged": ({MIDDLE: [D], LOW: [D]}, LOW, False),
    "no sweep": ({MIDDLE: [2, None]}, MIDDLE, False),
}


def is_provisional(outcomes):
    """Whether a run that could change the choice has neither finished nor diverged."""
    swept = swept_seeds(outcomes)
    return any(own[seed] is None for own in outcomes.values() for seed in swept & own.keys())


def outcomes(lists):
    return {lr: dict(enumerate(losses)) for lr, losses in lists.items()}


def stored_choices(db):
    (comparison,) = compare(Reader(db).runs("s"), [])
    return {
        each.run.variant: {(run.lr, bool(run.provisional)) for run in each.runs if run.selected}
        for each in comparison.results
    }


@pytest.mark.parametrize("case", CASES)
def test_only_divergence_and_loss_on_shared_seeds_decide(case):
    lists, *expected = CASES[case]
    assert [choose_learning_rate(outcomes(lists)), is_provisional(outcomes(lists))] == expected


def test_the_view_makes_the_expected_choices(new_store):
    db = store_of(new_store(), {name: outcomes(lists) for name, (lists, *_) in CASES.items()})
    assert stored_choices(db) == {name: {tuple(rest)} for name, (_, *rest) in CASES.items()}


def test_the_view_and_the_function_agree_on_random_sweeps(new_store):
    random = Random(0)

    def outcome():  # eighths add up exactly, so that ties are ties in every database
        return random.choices([random.randint(8, 24) / 8, D, None], [5, 2, 2])[0]

    sweeps = {
        f"v{n}": {
            lr: {seed: outcome() for seed in random.sample(range(4), random.randint(1, 4))}
            for lr in random.sample([1, 2, 4, 8], random.randint(1, 4))
        }
        for n in range(600)
    }
    db = store_of(new_store(), sweeps)
    expected = {n: {(choose_learning_rate(own), is_provisional(own))} for n, own in sweeps.items()}
    assert stored_choices(db) == expected
    assert outcomes_of(Reader(db).runs("s", variant="v1")) == sweeps["v1"]


def test_losing_runs_never_unseats_a_winner_that_shares_a_seed_with_the_others():
    random = Random(0)
    for _ in range(300):
        quality = dict(zip([1, 2, 4], random.sample(range(3), 3), strict=True))
        luck = [random.uniform(0, 50) for _ in range(4)]
        lists = {
            lr: [own + luck[s] if s == 0 or random.random() < 0.5 else None for s in range(4)]
            for lr, own in quality.items()
        }
        assert choose_learning_rate(outcomes(lists)) == min(quality, key=quality.get)


def test_the_compared_losses_are_those_of_the_deciding_seeds():
    found = compared_losses(outcomes({LOW: [3, None], MIDDLE: [2, 9], HIGH: [D, 1], 1: [D, D]}))
    assert found == {LOW: {0: 3}, MIDDLE: {0: 2}, HIGH: {1: 1}}


@pytest.mark.parametrize(
    ("settings", "lists", "notes"),
    [
        ({}, {LOW: [3], MIDDLE: [2], HIGH: [4]}, []),
        (
            {},
            {LOW: [3], MIDDLE: [2], HIGH: [None]},
            ["provisional, because runs of its sweep are missing"],
        ),
        ({}, {LOW: [3], MIDDLE: [2]}, ["0.01 is at the edge of the sweep"]),
        ({"train": {"lr": "auto"}}, {LOW: [3], MIDDLE: [2]}, ["its limit or is not finished"]),
        (
            {"scales": {"x": {"train": {"lr": "auto"}}}},
            {LOW: [3], MIDDLE: [2, 2]},
            ["reached its limit"],
        ),
        (
            {"train": {"lr": "auto"}, "tasks": {"t": {"train": {"lr": [1]}}}},
            {LOW: [3], MIDDLE: [2]},
            ["of the sweep"],
        ),
    ],
)
def test_a_doubtful_choice_gets_a_note(tmp_path, settings, lists, notes):
    db = store_of(tmp_path / "r.db", {"mha": outcomes(lists)}, settings)
    (found,) = compare(Reader(db).runs("s"), [])[0].results
    assert len(found.learning_rate_notes) == len(notes)
    assert all(map(str.endswith, found.learning_rate_notes, notes))

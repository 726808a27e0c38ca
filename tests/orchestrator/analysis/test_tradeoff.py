from dataclasses import replace

import pytest

from orchestrator.analysis.comparison import compare
from orchestrator.analysis.cost_axes import Cost, CostAxis
from orchestrator.analysis.display import comparison_notes
from orchestrator.analysis.metrics import KL
from orchestrator.analysis.tradeoff import TradeOff
from tests.orchestrator.analysis.test_comparison import runs
from workers.errors import InputError

LOSSES = {
    "mha": [2.00, 2.30, 1.80],
    "gqa": [2.01, 2.32, 1.83],
    "twin": [2.05, 2.30, 1.84],
    "mqa": [2.11, 2.42, 1.94],
}
CACHES = {"mha": 4096, "gqa": 2048, "twin": 2048, "mqa": 1024}


def axis(cost=Cost.CACHE, values=CACHES):
    return CostAxis(cost, values, title="", conditions="", context=1)


def tradeoff(budget, losses=LOSSES, along=None, **changes):
    along = along or axis()
    stored = [run for name, own in losses.items() for run in runs(name, own, **changes)]
    return TradeOff(*compare(stored, []), along, along.budget(budget, "mha"))


def test_the_sentence_names_the_best_that_fits_its_cost_and_its_equals():
    # gqa differs by 0.02 nats with a deviation of 0.01, and Student's t for three seeds is 4.303.
    # So the interval is 0.02 ± 0.0248 nats, or -0.5% to +4.6% in perplexity.
    # twin differs from gqa with a deviation of 0.03, and three seeds detect 3.26 deviations.
    assert tradeoff("2 KiB").sentence == (
        "Within 2 KiB of cache, the best is gqa (2 KiB, 50% of mha's), with perplexity +2.0% "
        "against mha (95% interval -0.5% to +4.6%); twin is not significantly different from it, "
        "with too few seeds to say more (the smallest difference that they could have shown is "
        "about 11%); each of the rest that fits is significantly worse."
    )


@pytest.mark.parametrize(
    ("budget", "best", "ties", "words"),
    [
        ("", "mha", ["gqa", "twin"], "With no budget, the best is the baseline, mha (4 KiB)"),
        ("50%", "gqa", ["twin"], "Within 2 KiB"),
        ("2 kB", "mqa", [], "no other with a result fits"),
        ("1023 B", None, [], "the nearest is mqa (1 KiB)"),
    ],
)
def test_a_budget_admits_what_costs_no_more(budget, best, ties, words):
    found = tradeoff(budget)
    assert (found.best, found.ties) == (best, ties)
    assert words in found.sentence
    assert found.front == {"mha", "gqa", "mqa"}


def test_a_budget_of_speed_is_a_floor():
    speeds = axis(Cost.SPEED, {"mha": 100, "gqa": 140, "twin": 150, "mqa": 300})
    found = tradeoff("150%", along=speeds)
    assert found.sentence.startswith("At 150 tok/s or more, the best is twin (150 tok/s, 150% of")
    assert found.sentence.endswith("every other that fits is significantly worse.")
    assert found.front == set(LOSSES)


def test_missing_an_unlucky_seed_wins_nothing_and_is_warned_of():
    found = tradeoff(
        "50%", LOSSES | {"mqa": [2.11, None, 1.94], "twin": [None] * 3}, task="t", scale="s"
    )
    assert found.best == "gqa"
    assert found.warnings == [
        "Left out, having no result: twin.",
        "The figures leave out seeds: for mqa on t at s, 1 of 3 seeds diverged.",
        "This answer compares variants on only two seeds, so treat it with caution.",
        "The variants have not finished the same seeds, "
        "so each pair is compared on the seeds that both finished.",
    ]


def test_a_winner_at_chance_is_warned_of():
    found = tradeoff("", task_kind="recall", accuracy=0.25, chance=0.25)
    assert found.best == "mqa"  # the cheapest of equals
    assert found.warnings[0].startswith("Even mqa is not significantly above chance (25%)")


@pytest.mark.parametrize(
    ("cost", "text", "amount"),
    [
        (Cost.CACHE, "1.5GiB", 1_610_612_736),
        (Cost.CACHE, " 80 gb ", 80e9),
        (Cost.CACHE, "12.5 %", 512),
        (Cost.SPEED, "1,500 tok/s", 1500),
        (Cost.PARAMETERS, "1.2B", 1.2e9),
        (Cost.MACS, "750G", 750e9),
    ],
)
def test_a_budget_is_read_in_its_unit(cost, text, amount):
    assert axis(cost).budget(text, "mha") == amount


@pytest.mark.parametrize("text", ["80", "2G", "1,5 GiB", "-1 GiB", "nan%"])
def test_a_budget_that_could_mean_two_things_is_refused(text):
    with pytest.raises(InputError, match="cannot read"):
        axis().budget(text, "mha")


def test_a_third_variant_that_diverged_does_not_change_the_winner():
    two = {"mha": [2.0, 2.0, 2.3], "gqa": [2.2, 2.2, 2.2]}
    for losses in (two, two | {"twin": [None, None, 5.0]}):
        found = tradeoff("", losses)
        assert (found.best, found.front) == ("mha", {"mha", "gqa"})


def test_a_cycle_is_warned_of():
    found = tradeoff("", {"mha": [1, 1, 3], "gqa": [3, 3, 1], "twin": [None, None, 2]})
    assert found.best == "mha"
    assert "twin is ahead of mha on the seeds that they share" in found.warnings[-1]


def test_the_unequal_seeds_of_a_search_give_no_warning_and_are_paired():
    found = tradeoff("", {"mha": [2, 3, 2, 9, 9], "gqa": [2.001, 3.002, 1.999]})
    assert (found.best, found.warnings) == ("mha", [])
    assert found.sentence.endswith("; gqa is the same to within ±1%.")
    assert "Each mean is over the variant's own seeds" in comparison_notes(found.comparison)[-1]


def test_a_winner_far_above_chance_is_not_called_guessing_for_its_wide_interval():
    stored = runs("mha", [1.0] * 3, task_kind="recall", chance=1 / 32)
    stored = [replace(run, accuracy=a) for run, a in zip(stored, [1, 1, 0.27], strict=True)]
    found = TradeOff(*compare(stored, []), axis())
    assert (found.placed["mha"].quality.low, found.warnings) == (0, [])


def test_a_provisional_learning_rate_is_warned_of():
    assert tradeoff("1 KiB", provisional=True).warnings == [
        "This answer is provisional: missing runs could change the learning rate of mqa."
    ]


@pytest.mark.parametrize(
    ("other", "expected"),
    [("gqa", "about 3.4% (gqa, other)."), ("twin", "about 3.4% (gqa) to 9.1% (other).")],
)
def test_the_smallest_difference_is_a_range_only_if_its_ends_differ(other, expected):
    # Three seeds detect 3.264 deviations. Against mha, gqa's is 0.01 nats and twin's is 0.02646.
    losses = {"mha": LOSSES["mha"], "gqa": LOSSES["gqa"], "other": LOSSES[other]}
    notes = comparison_notes(tradeoff("", losses).comparison)
    (note,) = (each for each in notes if each.startswith("The smallest difference"))
    assert note.endswith(expected)


def test_a_kl_under_twice_the_floor_of_bfloat16_is_called_noise():
    floor = {"model": "m", "kl_floor": 0.001, "top_agreement_ceiling": 0.985}
    measured = {"mha": 0.0, "gqa": 0.0015, "mqa": 0.02}
    stored = [run for name, kl in measured.items() for run in runs(name, [2.0], kl=kl, **floor)]
    (comparison,) = compare(stored, [], KL)
    notes = comparison_notes(comparison)
    assert "KL is mostly rounding noise of bfloat16: gqa." in notes
    assert any("a KL of about 0.001, and the same top choice for 98.5%" in each for each in notes)
    warnings = TradeOff(comparison, axis(), 2048).warnings
    assert "KL is mostly rounding noise of bfloat16 for gqa." in warnings

import math
from dataclasses import MISSING, fields, replace

import pytest
from scipy import stats

from orchestrator.analysis.comparison import compare
from orchestrator.store.reader import DecodeResult, Run


def runs(variant, losses, cache=100, **changes):
    """A loss of None is a diverged run."""
    common = dict.fromkeys((field.name for field in fields(Run) if field.default is MISSING), 1)
    common |= {
        "variant": variant,
        "baseline": "mha",
        "cache_bytes": cache,
        "selected": True,
        "provisional": False,
        "chance": None,
        "model": None,
        "kl_floor": None,
        "scored_tokens": 10**6,
        "task_kind": "language",
    } | changes
    return [
        Run(**common | {"seed": seed, "loss": loss, "status": "done" if loss else "diverged"})
        for seed, loss in enumerate(losses)
    ]


def results(*groups, cells=()):
    (comparison,) = compare([run for group in groups for run in group], cells)
    return {each.run.variant: each for each in comparison.results}


def test_the_change_has_scipy_s_paired_interval():
    mha, other = [2.0, 2.3, 1.8], [2.05, 2.36, 1.84]
    found = results(runs("mha", mha), runs("other", other))["other"]
    interval = stats.ttest_rel(other, mha).confidence_interval()
    expected = [100 * math.expm1(nats) for nats in (0.05, *interval)]
    assert [found.change.mean, found.change.low, found.change.high] == pytest.approx(expected)
    assert found.quality.mean == pytest.approx(stats.gmean([math.exp(x) for x in other]))
    assert stats.ttest_ind(other, mha).pvalue > 0.5  # only the pairing shows the difference
    assert found.verdict == "worse"


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        ([1.9, 1.91, 1.89], "better"),
        ([2.1, 1.95, 2.05], "not distinguishable"),
        ([2.0, 2.0, 2.0], "not distinguishable"),
        ([2.5], "one seed"),
        ([None, None], "no result"),
    ],
)
def test_a_difference_needs_an_interval_that_excludes_zero(losses, verdict):
    assert results(runs("mha", [2.0] * 3), runs("other", losses))["other"].verdict == verdict


def test_diverged_runs_are_counted_and_kept_out_of_means_pairs_and_fronts():
    found = results(
        runs("mha", [9.0, 2.0, 3.0]),
        runs("some", [None, 2.1, 3.1]),
        runs("all", [None] * 3, cache=1),
    )
    assert (found["some"].samples, found["some"].notes[0]) == (2, "1 of 3 diverged")
    assert found["some"].quality.mean == pytest.approx(math.exp(2.6))
    assert found["some"].change.mean == pytest.approx(100 * math.expm1(0.1))
    assert (found["all"].quality, found["all"].on_front) == (None, False)


def test_missing_an_unlucky_seed_does_not_put_a_variant_on_the_front():
    found = results(runs("mha", [9.0, 2.0, 3.0]), runs("some", [None, 2.1, 3.1]))
    assert (found["mha"].on_front, found["some"].on_front) == (True, False)


@pytest.mark.parametrize(("winner", "flagged"), [(0.1, True), (0.2, False), (0.3, True)])
def test_only_the_selected_learning_rate_counts_and_one_at_the_edge_is_flagged(winner, flagged):
    sweep = [runs("mha", [1 + lr], lr=lr, selected=lr == winner) for lr in (0.1, 0.2, 0.3)]
    found = results(*sweep)["mha"]
    assert found.quality.mean == pytest.approx(math.exp(1 + winner))
    assert any("edge" in note for note in found.notes) == flagged


def test_an_interval_of_accuracy_stays_within_what_is_possible():
    def recall(variant, accuracies):
        made = runs(variant, [1.0] * 3, task_kind="recall")
        return [replace(run, accuracy=value) for run, value in zip(made, accuracies, strict=True)]

    found = results(recall("mha", [1, 1, 1]), recall("unsteady", [1, 1, 0.25]))["unsteady"]
    assert (found.quality.low, found.quality.mean, found.quality.high) == (0, 75, 100)
    assert (found.change.low, found.change.mean) == (-100, -25)
    assert found.verdict == "not distinguishable"


def test_higher_accuracy_is_better_and_an_encoder_s_front_is_over_parameters():
    def encoder(variant, parameters, accuracies, steps=(10, 20, 30)):
        made = runs(variant, [1.0] * 3, cache=0, task_kind="synthetic", parameters=parameters)
        return [
            replace(run, accuracy=value, steps_to_99=n)
            for run, value, n in zip(made, accuracies, steps, strict=True)
        ]

    found = results(
        encoder("mha", 30, [0.90, 0.80, 0.85]),
        encoder("good", 20, [0.95, 0.86, 0.89]),
        encoder("small", 10, [0.70, 0.61, 0.64], steps=(10, None, None)),
    )
    assert [(each.verdict, each.on_front) for each in found.values()] == [
        ("baseline", False),
        ("better", True),
        ("worse", True),
    ]
    assert (found["good"].quality.mean, found["good"].change.mean) == pytest.approx((90, 5))
    assert [each.means["steps_to_99"] for each in found.values()] == [20, 20, None]


def test_runs_of_unlike_comparisons_are_never_pooled():
    found = compare(
        runs("mha", [2.0], comparison_id="a-cpu") + runs("mqa", [2.1], comparison_id="a-cuda"), []
    )
    assert [[each.verdict for each in one.results] for one in found] == [
        ["baseline"],
        ["no pair"],
    ]


def test_speeds_come_from_the_largest_cell_that_all_variants_finished():
    def cell(variant, context, status="done"):
        blank = dict.fromkeys((field.name for field in fields(DecodeResult)), 1)
        own = {
            "variant": variant,
            "context": context,
            "status": status,
            "kernel": "numba",
            "noisy": False,
        }
        return DecodeResult(**blank | own)

    cells = [cell(name, context) for name in ("mha", "mqa") for context in (10, 20)]
    cells += [cell("mha", 30, "out_of_memory"), cell("mqa", 30)]
    found = results(runs("mha", [2.0]), runs("mqa", [2.0]), cells=cells)
    assert [each.speed.context for each in found.values()] == [20, 20]

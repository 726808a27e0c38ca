"""The paper's figures, against what the manual and the paper's suites say of the paper."""

import re
from itertools import permutations
from pathlib import Path

import pytest

from orchestrator.analysis.metrics import ACCURACY, LOSS, PERPLEXITY
from orchestrator.analysis.published import published_for
from orchestrator.suite.loading import load_suite

ROOT = Path(__file__).parents[3]
FINDINGS = (ROOT / "docs/findings.md").read_text("utf-8")


def changes(baseline="mha", **task):
    return published_for(task, ACCURACY if task else PERPLEXITY, baseline)[0].changes


@pytest.mark.parametrize(
    ("variant", "claim"),
    [
        ("q-k=v", "K=V costs"),
        ("q=k-v", "Q=K costs"),
        ("q=k=v", "Q=K=V costs"),
        ("q-gqa-4", "K=V on top of GQA costs"),
        ("q-mqa", "and on top of MQA"),
    ],
)
def test_the_charts_show_the_figure_that_the_findings_test(variant, claim):
    (claimed,) = re.findall(rf"[|,] {claim} (\d+\.\d)%", FINDINGS)
    assert changes()[variant] == pytest.approx(float(claimed))


def test_each_table_has_the_variants_and_heads_of_its_suite():
    for table in published_for({}, PERPLEXITY, "mha"):
        name = table.name.replace(", ", "-").lower()
        suite = load_suite(ROOT / f"suites/{name}.yaml").suite
        assert table.changes.keys() < set(suite.variants)
        assert f"with {suite.scales[name].heads} heads" in table.caveat


def test_the_encoders_figures_bear_out_the_claims_that_the_findings_quote():
    fashion = changes(kind="images", dataset="Fashion-MNIST")
    assert round(fashion["q=k=v"]) == -1
    assert all(-0.5 < fashion[name] < 0 for name in ("q=k-v", "q-k=v"))
    gains = {
        problem: changes("q=k=v", kind="synthetic", problem=problem)["q=k=v+"]
        for problem in ("reverse", "sort", "sub", "swap", "copy")
    }
    assert min(gains["reverse"], gains["swap"]) > gains["sort"] > gains["sub"] == gains["copy"] == 0


def test_ratios_of_perplexity_multiply_and_points_of_accuracy_add_through_another_baseline():
    lists = {"kind": "synthetic", "problem": "swap"}
    for a, b, c in permutations(["mha", "q-k=v", "q=k=v"]):
        through_b = (1 + changes(a)[b] / 100) * (1 + changes(b)[c] / 100)
        assert 1 + changes(a)[c] / 100 == pytest.approx(through_b)
        through_b = changes(a, **lists)[b] + changes(b, **lists)[c]
        assert changes(a, **lists)[c] == pytest.approx(through_b)


@pytest.mark.parametrize(
    ("task", "metric", "baseline"),
    [({}, LOSS, "mha"), ({}, PERPLEXITY, "mla"), ({"kind": "recall"}, ACCURACY, "mha")],
)
def test_nothing_is_offered_that_the_paper_did_not_measure(task, metric, baseline):
    assert published_for(task, metric, baseline) == []

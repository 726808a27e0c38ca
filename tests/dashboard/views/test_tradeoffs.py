import csv
import json
import math
from statistics import fmean
from xml.etree import ElementTree

import pytest
from scipy import stats

from benchmarks.synthetic_store import SyntheticSuite, make_store
from tests.dashboard.drawing import TRADEOFF, Drawn, layers, words
from tests.dashboard.stores import (
    VARIANT,
    VARIANTS,
    change,
    losses,
    rows,
    searched_store,
)


def test_the_table_and_the_chart_have_scipy_s_paired_intervals(real, pages):
    table = {row["variant"]: row for row in pages["tradeoffs"].rows}
    drawn = {row["variant"]: row for row in pages["tradeoffs"].marks(TRADEOFF)}
    for name in VARIANTS[1:]:
        own, mha = losses(real, name), losses(real, "mha")
        nats = fmean(own) - fmean(mha), *stats.ttest_rel(own, mha).confidence_interval()
        mean, low, high = (100 * math.expm1(each) for each in nats)
        assert table[name]["perplexity"] == f"{math.exp(fmean(own)):.3f}"
        assert table[name]["95% interval"] == f"{low:+.1f} to {high:+.1f}"
        assert [drawn[name][key] for key in ("y", "low", "high")] == pytest.approx(
            [mean, low, high]
        )


def test_a_longer_context_grows_only_the_caches_that_grow_and_is_warned_of(real, pages):
    page = Drawn("tradeoffs", real, context="1024", dtype="float32")
    key_and_value = 2 * 2 * 8 * 4  # layers, tensors, head width, bytes
    (state,) = set(rows(real, "SELECT cache_bytes FROM results WHERE variant = 'linear'"))
    assert {row["variant"]: row["cost"] for row in page.marks(TRADEOFF)} == {
        "mha": 1024 * 4 * key_and_value,
        "mqa": 1024 * key_and_value,
        VARIANT: 8 * 4 * key_and_value,
        "linear": state[0],
    }
    assert "measured at context 32, and this cache is for 1,024" in page.texts("warning")[0]
    assert "measured at context" not in pages["tradeoffs"].html


@pytest.mark.parametrize(
    ("cost", "sql"),
    [
        ("parameters", "parameters FROM results WHERE scale = 'tiny'"),
        ("MACs", "macs FROM results WHERE scale = 'tiny'"),
        ("decode speed", "tokens_per_second FROM decode_results WHERE context = 64 AND batch = 2"),
    ],
)
def test_each_cost_axis_has_the_stored_costs(real, cost, sql):
    drawn = Drawn("tradeoffs", real, cost=cost).marks(f"Perplexity against {cost}")
    assert {row["variant"]: row["cost"] for row in drawn} == dict(
        rows(real, f"SELECT variant, {sql}")
    )


def test_published_figures_are_marked_as_such_and_come_with_their_caveat(real):
    page = Drawn("tradeoffs", real, published="paper, 300M")
    theirs = [row for row in page.marks(TRADEOFF) if "published:" in row["tip"]]
    assert [(row["variant"], row["y"]) for row in theirs] == [("mqa", 1.5)]
    assert "not measured here" in page.charts[TRADEOFF]["title"]
    assert "from one seed, by code that also scores padding" in page.texts("caption")[0]


def test_one_seed_gives_no_interval_and_no_verdict(copy):
    change(copy, "DELETE FROM planned_runs WHERE run_id IN (SELECT id FROM runs WHERE seed = 1)")
    (answer,) = (page := Drawn("tradeoffs", copy, budget="50%")).texts("answer")
    assert "(one seed, so no interval)" in answer
    assert [row["verdict"] for row in page.rows] == ["baseline", *["one seed"] * 3]
    assert len(Drawn("compare", copy).marks("Every seed")) == 4


def test_a_variant_with_no_cache_at_all_still_has_its_place(copy):
    of_linear = "id IN (SELECT run_id FROM results WHERE variant = 'linear')"
    change(copy, f"""UPDATE runs SET cache_layout = '{{"layers": [[]]}}' WHERE {of_linear}""")
    page = Drawn("tradeoffs", copy, budget="1 B")
    assert "the best is linear (0 B, 0% of mha's)" in page.texts("answer")[0]
    assert len(page.marks(TRADEOFF)) == 4


def test_the_baseline_sets_the_changes_the_budget_the_caption_and_the_published_figures(real):
    page = Drawn("tradeoffs", real, baseline="mqa", budget="100%")
    assert page.texts("answer")[0].startswith("Within 2 KiB of cache")  # mha's is 8 KiB
    assert "differences from mqa at the same seed" in page.texts("caption")[0]
    mha, mqa = losses(real, "mha"), losses(real, "mqa")
    nats = fmean(mha) - fmean(mqa), *stats.ttest_rel(mha, mqa).confidence_interval()
    page.set("Published", "paper, 300M")
    ours, theirs = (row for row in page.marks(TRADEOFF) if row["variant"] == "mha")
    assert [ours["y"], ours["low"], ours["high"]] == pytest.approx(
        [100 * math.expm1(n) for n in nats]
    )
    assert theirs["y"] == pytest.approx(100 / 1.015 - 100)
    assert "against mqa" in page.download(TRADEOFF, "csv")[1].decode()


def test_another_suite_starts_with_its_own_baseline(tmp_path):
    suites = SyntheticSuite("a", ("mqa", "mha")), SyntheticSuite("b", ("mha", "mqa"))
    page = Drawn("tradeoffs", make_store(str(tmp_path / "r.db"), *suites))
    assert page.control("Baseline").value == "mha"
    assert page.set("Suite", "a").control("Baseline").value == "mqa"


def test_a_link_does_not_apply_a_cache_budget_to_an_encoder_s_parameters(real):
    page = Drawn("tradeoffs", real, task="sort", cost="cache", budget="50%")
    assert page.texts("answer")[0].startswith("With no budget")
    assert "asks for cost 'cache', which is not here" in page.texts("warning")[0]


def test_the_answer_is_in_the_notes_and_the_data_counts_only_paired_seeds(tmp_path):
    page = Drawn("tradeoffs", searched_store(tmp_path), baseline="mqa")
    assert {row["variant"]: row["seeds"] for row in page.marks(TRADEOFF)} == {
        "mha": 2,
        "mqa": 2,
        "swa": 2,
    }
    assert any("smallest difference from mqa" in note for note in page.texts("notice"))


def test_a_download_has_the_page_s_text_and_a_name_for_each_view(real):
    page = Drawn("tradeoffs", real, budget="50%", context="64")
    name, image = page.download(TRADEOFF, "svg")
    text = " ".join(" ".join(ElementTree.fromstring(image).itertext()).split())
    kinds = "heading", "answer", "detail", "warning", "caption", "notice"
    shown = (page.texts(kind) for kind in kinds)
    assert [each for texts in shown for each in texts if each not in text] == []
    assert "task text, scale tiny" in text
    assert "-text-tiny-perplexity-against-cache-" in name
    assert page.download(TRADEOFF, "svg")[0] == name
    others = [
        page.set(*to).download(TRADEOFF, "svg")[0]
        for to in (("Budget", "60%"), ("Baseline", "mqa"))
    ]
    assert len({name, *others}) == 3


@pytest.mark.parametrize(
    ("page", "title"),
    [("tradeoffs", TRADEOFF), ("compare", "Every seed"), ("compare", "Trend over scales")],
)
def test_an_interval_that_is_cut_ends_in_an_arrowhead(tmp_path, page, title):
    db = make_store(
        str(tmp_path / "r.db"), SyntheticSuite("s", ("mha", "mqa", "swa"), scales=2, seeds=2)
    )
    # Two seeds give 12.7 standard errors: about -44% to +108% for mqa, and no width for swa.
    change(
        db,
        """UPDATE runs SET loss = 2 + (SELECT CASE variant WHEN 'mha' THEN 0 WHEN 'swa' THEN 0.1
            ELSE 0.02 + 0.1 * runs.seed END FROM planned_runs WHERE run_id = runs.id)""",
    )
    arrows = [
        (row["variant"], row["angle"] % 360)
        for layer in layers(Drawn(page, db).charts[title])
        if "angle" in layer["encoding"]
        for row in json.loads(layer["data"]["values"])
    ]
    angles = (0, 180) if title == "Trend over scales" else (90, 270)
    assert set(arrows) == {("mqa", angle) for angle in angles}


@pytest.mark.parametrize(("extra_loss", "label"), [(0.1, "swa"), (2, "swa at +638.9%")])
def test_a_variant_far_behind_is_drawn_at_the_edge_with_its_value(tmp_path, extra_loss, label):
    suite = SyntheticSuite("s", ("mha", "mqa", "q-k=v", "swa"), seeds=2)
    db = make_store(str(tmp_path / "r.db"), suite)
    change(
        db,
        f"""UPDATE runs SET loss = 2 + (SELECT CASE variant WHEN 'mha' THEN 0
            WHEN 'swa' THEN {extra_loss} ELSE 0.02 END FROM planned_runs WHERE run_id = runs.id)""",
    )
    page = Drawn("tradeoffs", db)
    drawn = {row["variant"]: row for row in page.marks(TRADEOFF)}
    assert label in words(page.charts[TRADEOFF])
    assert drawn["mqa"]["y"] == pytest.approx(100 * math.expm1(0.02))
    assert drawn["swa"]["py"] < drawn["mqa"]["py"] < drawn["mha"]["py"] - 30
    percent = f"{100 * math.expm1(extra_loss):.1f}"
    assert percent in drawn["swa"]["tip"]
    _, table = page.download(TRADEOFF, "csv")
    means = {row["variant"]: row["mean"] for row in csv.DictReader(table.decode().splitlines())}
    assert f"{float(means['swa']):.1f}" == percent

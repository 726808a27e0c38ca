"""`qkvbench results` and `qkvbench.compare`, which give the same comparisons."""

import math
import re

import pandas as pd
import pytest
from scipy import stats

import qkvbench
from tests.orchestrator.analysis.stores import store_of
from tests.suites import cli, write_suite

LOSSES = {
    "mha": [2.0, 2.3, 1.8, 2.1],
    "gqa-2": [2.001, 2.299, 1.802, 2.1],
    "q-k=v": [2.05, 2.36, 1.84, 2.13],
    "Mine": [2.0, 2.4],
}


def stored(db, losses=LOSSES, **more):
    return store_of(
        db, {name: {0.01: dict(enumerate(own))} for name, own in losses.items()}, **more
    )


def printed(*flags):
    done = cli("results", *flags)
    assert done.status == 0, done.err
    return " ".join(done.out.split())


@pytest.mark.parametrize(("typed", "name"), [("GQA-2", "gqa-2"), ("K=V", "q-k=v")])
def test_any_variant_can_be_the_baseline(new_store, typed, name):
    db = stored(new_store())
    rows = cli("results", "--baseline", typed, "--db", db, "--format", "json").rows()
    frame = qkvbench.compare("s", baseline=typed, db=db)
    pd.testing.assert_frame_equal(frame, pd.DataFrame(rows))
    found = frame.set_index("variant")
    assert (set(found.baseline), found.verdict[name]) == ({name}, "baseline")
    interval = stats.ttest_rel(LOSSES["mha"], LOSSES[name]).confidence_interval()
    expected = [100 * math.expm1(end) for end in interval]
    assert [found.change_low["mha"], found.change_high["mha"]] == pytest.approx(expected)
    assert f"paired against {name}" in printed("--baseline", typed, "--db", db)


def test_an_unknown_baseline_is_refused_and_a_suite_that_lacks_it_says_so(tmp_path):
    db = stored(stored(tmp_path / "r.db"), {"mha": [2.0]}, suite="other")
    with pytest.raises(qkvbench.InputError, match=r'"gqa2" is not among .* did you mean "gqa-2"'):
        qkvbench.compare("s", baseline="gqa2", db=db)
    with pytest.raises(qkvbench.InputError, match='no suite "t"'):
        qkvbench.compare("t", db=db)
    for flags in (["--suite", "other"], ["--decode"]):
        done = cli("results", "--baseline", "mine", "--db", db, *flags)
        assert (done.status, done.out) == (2, "")
    frame = qkvbench.compare(baseline="mine", db=db)
    assert list(frame[frame.suite == "other"].verdict) == ["no pair"]
    assert "is not in this comparison" in printed("--baseline", "mine", "--db", db)


def test_the_notes_tell_the_same_from_too_few_seeds(tmp_path):
    db = stored(tmp_path / "r.db")
    text, frame = printed("--db", db), qkvbench.compare(db=db)
    assert "the same to within ±1%: gqa-2." in text
    assert "too few seeds to say: Mine." in text
    assert "only two seeds, so treat it with caution: Mine." in text
    # gqa-2's differences have a deviation of 0.00129 nats, and four seeds detect 2.13 deviations.
    assert "is about 0.28% (gqa-2) to" in text
    assert list(frame.answer) == [
        "baseline",
        "the same to within ±1%",
        "worse",
        "too few seeds to say",
    ]
    assert list(frame.pairs[1:]) == [4, 4, 2]


def test_an_interval_that_is_too_wide_at_the_limit_of_seeds_is_named(tmp_path):
    db = stored(tmp_path / "r.db", settings={"seeds": {"within": 1, "max": 4}})
    # q-k=v's differences have a deviation of 0.0129 nats, or 1.35%: 2.26 * 1.35 / √10 is below 1.
    wanted = "still wider than ±1% at the limit of 4 seeds, and would need about 10: q-k=v."
    assert wanted in printed("--db", db)
    assert printed("--db", db).count("still wider") == 1
    assert "still wider" not in printed("--db", db, "--baseline", "gqa-2")


def test_runs_of_two_recipes_are_named_and_never_pooled(tmp_path):
    db = tmp_path / "r.db"
    for recipe in ("classic", "modern"):
        train = f"{{steps: 2, batch: 2, lr: 5e-3, recipe: {recipe}}}"
        suite = write_suite(tmp_path, variants="mha", seeds="0", train=train)
        assert cli("run", suite, "--in-process", "--db", db).status == 0
        assert f"with the {recipe} recipe" in printed("--db", db)
        assert qkvbench.compare(db=db)[["recipe", "seeds"]].to_numpy().tolist() == [[recipe, 1]]
    assert qkvbench.query("SELECT * FROM results_history", db=db).comparison_id.nunique() == 2


def test_a_table_shows_no_minus_zero(tmp_path):
    done = cli("query", "SELECT 0.0 * -1 AS zero", "--db", stored(tmp_path / "r.db"))
    assert done.out.split()[-1] == "0"


@pytest.mark.workflows
def test_one_scale_can_be_shown_alone(tmp_path, new_store):
    shape = "layers: 1, width: 16, heads: 2, context: 16"
    scales = f"{{a: {{{shape}}}, b: {{{shape}, ffn: 8}}, timed: {{{shape}, tasks: none}}}}"
    decode = "{contexts: 8, memory: 1MiB, max_batch: 2, turns: 1, kernels: plain, prefill: false}"
    suite, db = write_suite(tmp_path, scales=scales, seeds="0", decode=decode), new_store()
    assert cli("run", suite, "--in-process", "--db", db).status == 0
    stored(db, suite="other")

    def rows(*flags):
        return cli("results", "--db", db, "--format", "json", *flags).rows()

    assert rows("--scale", "b") == [row for row in rows() if row["scale"] == "b"] != []
    assert rows("--scale", "timed") == [r for r in rows("--decode") if r["scale"] == "timed"] != []
    assert set(re.findall(r"at scale (\w+)", printed("--scale", "b", "--db", db))) == {"b"}
    assert 'did you mean "timed"' in cli("results", "--scale", "time", "--db", db).err
    assert cli("results", "--scale", "b", "--suite", "other", "--db", db).status == 2

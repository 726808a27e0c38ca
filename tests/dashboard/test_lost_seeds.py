"""Every answer says so if its best variant has seeds that diverged or failed."""

import json

import pytest

import qkvbench
from benchmarks.synthetic_store import SyntheticSuite, make_store
from tests.dashboard.drawing import TRADEOFF, Drawn
from tests.dashboard.stores import change, unfinish
from tests.suites import cli

SEED = "id IN (SELECT run_id FROM results WHERE variant = 'mqa' AND seed = 0)"


def store(folder, status):
    """A store in which mqa is far ahead on the two seeds that it finished."""
    suite = SyntheticSuite("s", ("mha", "mqa"), scales=3, seeds=3, rates=1)
    db = make_store(str(folder / "r.db"), suite)
    shape = dict.fromkeys(["layers", "width", "heads", "head_dim", "ffn", "context", "vocab"], 8)
    spec = {"model": {"shape": shape | {"style": "llama"}}}
    change(db, f"UPDATE jobs SET spec = '{json.dumps(spec)}'")
    ahead = "id IN (SELECT run_id FROM results WHERE variant = 'mqa')"
    return unfinish(change(db, f"UPDATE runs SET loss = loss - 0.5 WHERE {ahead}"), status, SEED)


@pytest.mark.parametrize(
    ("status", "words"),
    [("diverged", "1 of 3 seeds diverged"), ("out_of_memory", "1 of 3 seeds ran out of memory")],
)
def test_the_terminal_and_python_say_it_beside_the_verdict(tmp_path, status, words):
    db = store(tmp_path, status)
    lines = [line for line in cli("results", "--db", db).out.splitlines() if " better " in line]
    assert lines
    assert all(words in line for line in lines)
    assert qkvbench.compare(db=db).answer[1] == f"better; {words}"
    assert words in cli("trend", "--at", "1M", "--db", db).out
    for baseline in ("mha", "mqa"):
        assert words in qkvbench.trend(at="1M", baseline=baseline, db=db).notes[0]


def test_the_pages_and_the_report_say_it_in_the_answer(tmp_path):
    db, words = store(tmp_path, "failed"), "1 of 3 seeds failed"
    page = Drawn("tradeoffs", db)
    (answer,) = page.texts("answer")
    assert "the best is mqa" in answer
    assert words in answer
    assert words in page.rows[1]["left out"]
    assert words in page.download(TRADEOFF, "svg")[1].decode()
    cells = [
        cell for cell in Drawn("compare", db).marks("Variants by tasks") if "*" in cell["text"]
    ]
    assert [(cell["row"], words in cell["tip"]) for cell in cells] == [("mqa", True)] * 3
    assert cli("report", "--db", db, "-o", tmp_path / "r.html", "--scale", "s0").status == 0
    assert f"only on the seeds that it finished: {words}" in (tmp_path / "r.html").read_text()
    (caption,) = tmp_path.glob("r-figures/*perplexity-against-cache.txt")
    assert words in caption.read_text()


def test_the_runs_page_headlines_a_failure_by_its_cause(tmp_path):
    db = store(tmp_path, "failed")
    change(db, f"UPDATE jobs SET error = 'OSError: no space\nSee the manual.' WHERE {SEED}")
    assert "failed: OSError: no space" in Drawn("runs", db, seed="1").texts("warning")[0]

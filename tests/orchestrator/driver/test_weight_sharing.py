"""Weights are trained once, however many test sets score them."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import qkvbench
from tests.suites import cli, run_here, select, write_suite
from tests.support import WORDS, prose
from workers.training.trainer import Trainer

pytestmark = pytest.mark.workflows

KEYS = {"seeds": "0", "tasks": "{text: {corpus: corpus.txt, test: test.txt}}"}
NAMED = "{text: {corpus: corpus.txt, tests: {a: test.txt, long: {test: test.txt, context: 48}}}}"


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """Returns the number of training steps since it was last called."""
    taken, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, n: taken.append(n) or step(self, n))
    (tmp_path / "test.txt").write_text(prose(200)[::-1])

    def count():
        number, taken[:] = len(taken), []
        return number

    return count


def change_text(folder):
    (folder / "test.txt").write_text(" ".join(sorted(WORDS) * 9))


def test_new_test_text_trains_nothing_and_gives_what_a_new_store_would(tmp_path, steps, new_store):
    db, suite = new_store(), write_suite(tmp_path, **KEYS | {"variants": "[mha, dsa]"})
    before = qkvbench.run(suite, db=db, storage=tmp_path / "s", in_process=True)
    change_text(tmp_path)
    assert "0 of 0 training jobs, 2 of 2 scoring jobs" in cli("plan", suite, "--db", db).err
    assert steps() == 8
    after = qkvbench.run(suite, db=db, storage=tmp_path / "s", in_process=True)
    assert steps() == 0
    assert (after.loss != before.loss).all()
    assert list(after.weights) == list(before.weights)
    fresh = qkvbench.run(suite, db=tmp_path / "fresh.db", in_process=True)
    columns = ["run_id", "weights_id", "loss", "validation_loss", "bits_per_byte"]
    assert after[columns].equals(fresh[columns])
    for table in ("curve_points", "similarities", "breakdowns"):
        rows = f"SELECT * FROM {table} WHERE run_id = '{after.run_id[0]}' ORDER BY 1, 2, 3"
        assert qkvbench.query(rows, db=db).equals(qkvbench.query(rows, db=tmp_path / "fresh.db"))


def test_longer_contexts_train_nothing_but_another_corpus_does(tmp_path, steps):
    run_here(tmp_path, **KEYS)
    steps()
    done = run_here(tmp_path, "--set", "tasks.text.long_contexts=64", **KEYS)
    assert (steps(), "scoring: 2 jobs" in done.err) == (0, True)
    assert select(tmp_path, "SELECT MAX(high) FROM breakdowns") == [64]
    (tmp_path / "corpus.txt").write_text(prose(3000))
    run_here(tmp_path, **KEYS)
    assert steps() == 8


def test_named_tests_share_one_training_and_score_as_the_main_test_would(tmp_path, steps):
    scales = "{s: {layers: 1, width: 16, heads: 2, context: 32, style: original}}"
    keys = {"variants": "mha", "seeds": "0", "scales": scales}
    assert run_here(tmp_path, **keys, tasks=NAMED).status == 0
    assert steps() == 4
    rows = select(tmp_path, "SELECT task, context, train_context, cache_bytes FROM results")
    assert rows == [("text", 32, 32, 2048), ("text/a", 32, 32, 2048), ("text/long", 48, 32, 3072)]
    # With a validation file, naming a test file leaves the training split as it was.
    (tmp_path / "valid.txt").write_text(prose(50))
    (tmp_path / "other.txt").write_text(prose(60))
    task = "{text: {corpus: corpus.txt, validation: valid.txt, %s}}"
    run_here(tmp_path, **keys, tasks=task % "test: test.txt")
    (main,) = select(tmp_path, "SELECT loss FROM results")
    run_here(tmp_path, **keys, tasks=task % "test: other.txt, tests: {a: test.txt}")
    assert (steps(), select(tmp_path, "SELECT loss FROM results WHERE task = 'text/a'")) == (
        4,
        [main],
    )


@pytest.mark.parametrize("fate", ["not kept", "deleted", "damaged"])
def test_without_its_weights_a_run_trains_again_and_says_so(tmp_path, steps, fate):
    flags = ("--storage", "none") if fate == "not kept" else ()
    keys = KEYS | {"variants": "mha"}
    run_here(tmp_path, *flags, **keys)
    for file in tmp_path.glob("r.db.storage/*/weights-*"):
        file.unlink() if fate == "deleted" else file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    steps()
    tests = "tasks.text.tests={a: test.txt, b: {test: test.txt, context: 8}}"
    done = run_here(tmp_path, "--no-rebuild-weights", "--set", tests, **keys)
    assert (done.status, done.err.count("it has to train again"), steps()) == (0, 1, 4), done.err
    assert select(tmp_path, "SELECT COUNT(DISTINCT loss) FROM results") == [2]


def test_weights_are_found_in_a_storage_that_has_moved(tmp_path, steps):
    run_here(tmp_path, **KEYS)
    shutil.move(tmp_path / "r.db.storage", tmp_path / "elsewhere")
    change_text(tmp_path)
    steps()
    assert (run_here(tmp_path, "--storage", tmp_path / "elsewhere", **KEYS).status, steps()) == (
        0,
        0,
    )


def test_a_divergence_is_not_repeated_for_each_test(tmp_path, steps):
    run_here(tmp_path, variants="mha", seeds="0", tasks=NAMED, train="{steps: 4, lr: 1e25}")
    assert select(tmp_path, "SELECT status FROM results") == ["diverged"] * 3
    assert 0 < steps() <= 4


def test_weights_that_were_stored_without_an_id_are_found_through_their_data(tmp_path, steps):
    run_here(tmp_path, **KEYS)
    with closing(sqlite3.connect(tmp_path / "r.db")) as store, store:
        store.execute("UPDATE runs SET weights_id = NULL")
        store.execute("UPDATE jobs SET spec = json_remove(spec, '$.data.training_fingerprint')")
    change_text(tmp_path)
    steps()
    assert (run_here(tmp_path, **KEYS).status, steps()) == (0, 0)
    (tmp_path / "corpus.txt").write_text(prose()[::-1])
    assert (run_here(tmp_path, **KEYS).status, steps()) == (0, 8)


def test_a_translator_is_not_trained_again_for_other_test_sentences(tmp_path, steps):
    lines = prose(900).splitlines()
    for name, own in {"train": lines[:80], "test": lines[80:85]}.items():
        (tmp_path / f"{name}.a").write_text("\n".join(own))
        (tmp_path / f"{name}.b").write_text("\n".join(own).upper())
    files = "corpus: [train.a, train.b], test: [test.a, test.b]"
    task = f"{{t: {{kind: translation, {files}, bpe_size: 330}}}}"
    keys = {"variants": "mha", "seeds": "0", "tasks": task}
    assert (run_here(tmp_path, **keys).status, steps()) == (0, 4)
    (tmp_path / "test.b").write_text("\n".join(lines[90:95]).upper())
    assert (run_here(tmp_path, **keys).status, steps()) == (0, 0)
    assert select(tmp_path, "SELECT COUNT(DISTINCT loss) FROM results_history") == [2]

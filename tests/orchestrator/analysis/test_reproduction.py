"""The command that repeats a run, run as a user would run it."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.analysis.reproduction import reproducing_command
from orchestrator.store import details
from orchestrator.store.catalog import read_catalog
from orchestrator.store.reader import Reader
from tests.dashboard.stores import VARIANT, change
from tests.gate import EXAMPLE
from tests.suites import cli, rows_of, run_here
from workers.training.trainer import Trainer

pytestmark = pytest.mark.workflows

TINY = "{layers: 1, width: 32, heads: 4, context: 32"
PLUGIN = {"plugins": "[mine.py]", "variants": "[smeared-keys]", "seeds": "[0]"}


@pytest.fixture(autouse=True)
def _in_the_suite_s_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(**keys):
    done = run_here(Path.cwd(), **keys)
    assert done.status == 0, done.err


def write_command(**labels):
    """Write the suite that repeats the last such run. Return the run and the command's words."""
    reader = Reader("r.db")
    (suite,) = read_catalog(reader).suites.values()
    run = reader.runs(suite.name, **labels)[-1]
    command = reproducing_command(run, suite.settings, details.job_record(reader, run))
    writing, _, running = command.rpartition("\n")
    subprocess.run(["sh", "-c", writing], check=True)
    return run, running.split()[1:]


def assert_repeats(**labels):
    run, words = write_command(**labels)
    done = cli(*words)
    assert done.status == 0, done.err
    assert rows_of(words[-1], "SELECT run_id, loss FROM results") == [(run.run_id, run.loss)]
    assert "gave exactly the stored result" in done.err
    return words[-1]


@pytest.mark.parametrize(
    "keys",
    [
        {"variants": json.dumps([{"name": VARIANT, "window": 8}]), "train": "{steps: 2}"},
        {"variants": "[mha, mqa]", "match": "parameters"},
        {"variants": "[mqa]", "train": "{steps: 2, batch: 4, recipe: modern}"},
        {"variants": "[mqa]", "train": "{steps: 2, batch: 4, recipe: modern, lr: auto}"},
        {"variants": "[mqa]", "scales": f"{{tiny: {TINY}, convolution: 4}}}}"},
        {"scales": f"{{tiny: {TINY}}}}}", "seeds": "{within: 50, max: 4}"},
    ],
    ids=["a name with markup", "match", "modern", "lr: auto", "convolution", "seeds: within"],
)
def test_the_command_trains_that_run_alone_to_the_same_bits(keys):
    store(**{"seeds": "[3]"} | keys)
    assert_repeats()


def test_the_repeated_run_has_the_same_threads_and_micro_batch():
    train = "{steps: 2, batch: 4, micro_batch: 1}"
    store(variants="[mha]", seeds="[0]", resources="{device: cpu, cpus: 1}", train=train)
    (provenance,) = rows_of(assert_repeats(), "SELECT provenance FROM jobs")
    placement = json.loads(provenance)["placement"]
    assert (placement["threads"], placement["micro_batch"]) == (1, 1)


def test_a_translation_run_keeps_the_pairs_that_a_shorter_scale_allowed():
    lines = "".join(f"{'ab ' * (1 + n % 8 * (n < 100))}{n}\n" for n in range(200))
    for name in ("from.txt", "to.txt"):
        Path(name).write_text(lines)
    task = "kind: translation, corpus: [from.txt, to.txt], tokenizer: bytes, too_long: skip"
    scales = f"{{long: {TINY}}}, short: {{layers: 1, width: 16, heads: 2, context: 16}}}}"
    store(variants="[mha]", seeds="[0]", tasks=f"{{pairs: {{{task}}}}}", scales=scales)
    assert_repeats(scale="long")


def edit(name, addition):
    Path(name).write_text(addition + Path(name).read_text())


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda _: edit("corpus.txt", "a new line\n"), 'the data of task "text" has changed, so'),
        (lambda _: edit("mine.py", "EDITED = True\n"), ", its plug-in has changed, so"),
        (lambda patch: patch.setattr("workers.spec.jobs.TRAIN_NUMERICS", -1), "numerics have"),
    ],
    ids=["data", "plug-in", "numerics"],
)
def test_a_change_since_the_run_is_named_before_anything_trains(alter, reason, monkeypatch):
    Path("mine.py").write_text(EXAMPLE.read_text())
    store(**PLUGIN)
    run, words = write_command()
    alter(monkeypatch)
    refused = cli(*words)
    assert (refused.status, Path(words[-1]).exists()) == (2, False)
    assert reason in refused.err
    assert cli(*words, "--set", "repeats=none").status == 0
    assert rows_of(words[-1], "SELECT run_id FROM results") != [run.run_id]


def test_a_result_that_differs_under_the_same_id_is_warned_of():
    store(variants="[mha]", seeds="[0]")
    (loss,) = rows_of("r.db", "SELECT loss FROM results")
    change("r.db", "UPDATE runs SET loss = loss + 1e-9")
    said = " ".join(cli(*write_command()[1]).err.split())
    assert f"another result: test loss {loss!r} now, and test loss {loss + 1e-9!r} on " in said


@pytest.mark.parametrize("into", ["its own store", "the original store", "the original storage"])
def test_the_command_trains_every_step_each_time_and_judges_what_it_made(into, monkeypatch):
    with monkeypatch.context() as killed:  # which leaves a checkpoint after the last step
        killed.setattr("workers.storage.Storage.drop_checkpoints", lambda *_: None)
        store(variants="[mha]", seeds="[0]")
    run, words = write_command()
    words += {
        "the original store": ["--db", "r.db"],
        "the original storage": ["--storage", "r.db.storage"],
    }.get(into, [])
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, n: steps.append(n) or step(self, n))
    for times in (1, 2):
        assert "gave exactly the stored result" in cli(*words).err
        assert steps == [0, 1, 2, 3] * times
    monkeypatch.setattr(Trainer, "step", lambda self, n: step(self, 0))
    assert "gave another result" in cli(*words).err
    assert rows_of("r.db", "SELECT DISTINCT loss FROM results") == [run.loss]


def test_a_run_that_shares_stored_weights_trains_them_itself(monkeypatch):
    Path("test.txt").write_text("other words " * 20)
    store(variants="[mha]", seeds="[0]", tasks="{t: {corpus: corpus.txt, tests: {a: test.txt}}}")
    (_, main), (_, further) = write_command(task="t"), write_command(task="t/a")
    cli(*main, "--db", "both.db")
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, n: step(self, 0))
    assert "gave another result" in cli(*further, "--db", "both.db").err


def test_no_text_of_a_store_becomes_a_command():
    store(variants="[mha]", seeds="[0]")
    reader = Reader("r.db")
    (suite,), (run,) = read_catalog(reader).suites.values(), reader.runs("small")
    record, odd = details.job_record(reader, run), "a b; touch made"
    command = reproducing_command(replace(run, run_id=odd), suite.settings, record)
    subprocess.run(["sh", "-c", f"qkvbench() {{ :; }}\n{command}"], check=True)
    assert [path.name for path in Path().glob("*made*")] == [f"run-{odd}.yaml"]

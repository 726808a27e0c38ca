"""Whole searches with tiny models: resuming, failures, two drivers, and what the store holds."""

import itertools
import os
import signal
import subprocess
import sys

import pytest

from orchestrator.driver.launch import local_plan
from orchestrator.driver.options import Options
from orchestrator.driver.rounds import Rounds
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store import tables
from orchestrator.store.connection import StoreDownError
from orchestrator.store.schema import exclusive_transaction
from orchestrator.store.writer import open_for_writing
from orchestrator.suite.loading import load_suite
from tests.gate import Gate
from tests.servers import RayCluster, until
from tests.suites import COMMAND, DECODE, cli, rows_of, run_here, select, spawned, write_suite
from workers.training.loop import Training

SEARCH = {
    "scales": "{tiny: {layers: 1, width: 32, heads: 4, context: 32}}",
    "tasks": "{text: {corpus: corpus.txt, holdout: {max_bytes: 200}}}",
    "train": "{steps: 6, batch: 4, lr: auto}",
    "seeds": "{within: 0.01, max: 7}",
}
NUMBERS = (
    "SELECT position, run_id, status, selected, validation_loss, loss FROM results_history",
    "SELECT * FROM curve_points ORDER BY run_id, step",
    "SELECT COUNT(*), COUNT(driver) AS leases FROM jobs WHERE kind = 'train'",
)
# Runs the command line, and dies halfway through the job with the given number.
KILLED = """
import itertools, os, signal, sys
from qkvbench.cli import main
from workers.training.loop import Training

jobs, fatal, real = itertools.count(1), int(sys.argv.pop(1)), Training.run

def train(training):
    events, dies = real(training), next(jobs) == fatal
    if dies:
        yield from itertools.islice(events, 4)
        os.kill(os.getpid(), signal.SIGKILL)
    return (yield from events)

Training.run = train
main()
"""


def numbers(db):
    return [rows_of(db, sql) for sql in NUMBERS]


def planned(folder, *flags):
    return cli("plan", folder / "suite.yaml", "--db", folder / "r.db", "--format", "json", *flags)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    done = run_here(folder, **SEARCH, decode=DECODE)
    assert done.status == 0, done.err
    return folder, done


def test_the_view_selects_the_best_learning_rate_and_has_all_seeds_there(undisturbed):
    folder, done = undisturbed
    for variant in ("mha", "q-mqa"):
        own = f"FROM results WHERE variant = '{variant}'"
        tried = select(folder, f"SELECT lr {own} AND seed = 0 ORDER BY validation_loss")
        assert len(tried) > 3
        chosen = select(folder, f"SELECT lr, seed {own} AND selected")
        assert chosen == [(tried[0], seed) for seed in range(7)]
        assert select(folder, f"SELECT COUNT(*) {own}") == [len(tried) + 6]
    assert select(folder, "SELECT COUNT(DISTINCT comparison_id) FROM results") == [1]
    assert "from 6 seeds; going on to 7 seeds to reach ±0.01%" in done.err
    assert "from 7 seeds, still too wide" in done.err


def test_a_search_has_one_plan_one_thread_and_one_timing_at_its_end(undisturbed):
    folder, _ = undisturbed
    assert select(folder, "SELECT COUNT(*) FROM plans") == [1]
    kinds = select(folder, "SELECT kind, attempt FROM jobs ORDER BY started_at")
    assert kinds == [("train", 1)] * (len(kinds) - 1) + [("timing", 1)]
    threads = "SELECT DISTINCT provenance ->> '$.placement.threads' FROM jobs WHERE kind = 'train'"
    assert select(folder, threads) == [1]


def test_a_second_run_runs_nothing_and_plan_agrees(undisturbed):
    folder, first = undisturbed
    again = run_here(folder, **SEARCH, decode=DECODE)
    assert (again.status, again.out) == (0, first.out)
    assert "Ran 0 of" in again.err
    counts = select(folder, "SELECT COUNT(*) FROM results GROUP BY variant ORDER BY variant")
    for row, count in zip(planned(folder).rows(), counts, strict=True):
        work = [row[key] for key in ("jobs", "jobs_least", "jobs_most", "jobs_left")]
        assert work == [count, count, count, 0]


@pytest.mark.parametrize(
    ("flags", "work", "total"),
    [
        ([], (2, 2, 2), None),
        (["train.lr=auto"], (3, 3 + 1, 8 + 1), "8 to 18"),
        (["seeds.within=1"], (6, 6, 12), "12 to 24"),
        (["seeds={within: 1, max: 4}"], (4, 4, 4), None),
        (["seeds.within=1", "seeds.max=20", "train.lr=AUTO"], (3, 3 + 5, 8 + 19), "16 to 54"),
        (["seeds={within: 1, max: 9}", "train.lr=[1e-3, 2e-3]"], (12, 12, 15), "24 to 30"),
        (["seeds.within=1", "variants=mha"], (6, 6, 6), None),
        (["seeds.within=1", "variants=[mha, gqa-4, mqa]"], (6, 6, 12), "12 to 24"),
    ],
    ids=str,
)
def test_plan_shows_the_least_and_the_most_jobs(tmp_path, flags, work, total):
    write_suite(tmp_path)
    shown = planned(tmp_path, *(f"--set={flag}" for flag in flags))
    assert {(r["jobs_left"], r["jobs_least"], r["jobs_most"]) for r in shown.rows()} == {work}
    assert f"will end with {total} training jobs" in shown.err if total else "end" not in shown.err


@pytest.mark.slow
def test_a_killed_search_resumes_to_the_same_jobs_and_bits(undisturbed, new_store, tmp_path):
    db, suite = new_store(), write_suite(tmp_path, **SEARCH)
    arguments = ["run", suite, "--in-process", "--db", db, "--storage", tmp_path / "storage"]
    arguments += ["--set", "resources.checkpoint_every=1e-6"]
    command = [sys.executable, "-c", KILLED, "9", *arguments]
    killed = subprocess.run(command, env=os.environ | {"QKVBENCH_LEASE_SECONDS": "1"}, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert rows_of(db, "SELECT COUNT(*) FROM results WHERE status = 'done'") == [8]
    resumed = cli(*arguments)
    assert (resumed.status, resumed.err.count("checkpoint at step")) == (0, 1), resumed.err
    assert numbers(db) == numbers(undisturbed[0] / "r.db")


def test_a_failure_holds_a_search_until_it_is_retried_even_in_another_store(
    undisturbed, tmp_path, monkeypatch
):
    real = Training.run

    def train(training):
        if training.job.lr == 4e-3:
            raise ZeroDivisionError("planted")
        return real(training)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "run", train)
        failed = run_here(tmp_path, **SEARCH)
    assert failed.status == 1
    assert "The search is not finished" in failed.err
    assert select(tmp_path, "SELECT MAX(lr), MAX(seed) FROM results") == [(4e-3, 0)]
    assert "Ran 0 of 8" in run_here(tmp_path, **SEARCH).err

    other = tmp_path / "other.db"
    assert cli("export", tmp_path / "export.db", "--db", tmp_path / "r.db").status == 0
    assert cli("import", tmp_path / "export.db", "--db", other).status == 0
    retried = cli("run", tmp_path / "suite.yaml", "--in-process", "--db", other, "--retry-failed")
    assert retried.status == 0, retried.err
    assert numbers(other) == numbers(undisturbed[0] / "r.db")

    assert cli("export", tmp_path / "export.db", "--db", other, "--force").status == 0
    assert cli("import", tmp_path / "export.db", "--db", tmp_path / "r.db").status == 0
    latest = "SELECT run_id, loss FROM results"
    assert select(tmp_path, latest) == rows_of(other, latest)
    assert "Ran 0 of" in run_here(tmp_path, **SEARCH).err


def test_an_outage_between_two_rounds_is_waited_out(tmp_path, monkeypatch):
    calls = itertools.count()

    def flaky(*arguments):
        if next(calls) in (1, 2):
            raise StoreDownError("planted; wait")
        return exclusive_transaction(*arguments)

    monkeypatch.setattr("orchestrator.store.writer.exclusive_transaction", flaky)
    done = run_here(tmp_path, **SEARCH | {"variants": "mha", "seeds": "[0, 1]"})
    assert (done.status, done.err.count("the store is back")) == (0, 1), done.err
    assert select(tmp_path, "SELECT status FROM results WHERE seed = 1") == ["done"]


def test_two_drivers_share_one_plan_and_one_with_other_settings_adds_only_its_own(
    tmp_path, new_store
):
    db, path = new_store(), write_suite(tmp_path, **SEARCH)
    with open_for_writing(db) as store:

        def rounds(*overrides):
            file = load_suite(path, overrides)
            return Rounds(local_plan(file, resolve_entries(file)), store, Options(db), print)

        first, second, other = rounds(), rounds(), rounds("train.steps=7")
        for learning_rates in (3, 4, 5):
            assert first.advance()[1] == second.advance()[1] != other.advance()[1]
            sizes = rows_of(db, "SELECT COUNT(*) FROM results_history GROUP BY plan_id")
            assert sizes == [2 * learning_rates] * 2
            with exclusive_transaction(
                store.store
            ) as connection:  # the highest learning rate is the best
                connection.execute(tables.jobs.update().values(status="done"))
                connection.execute(tables.runs.update().values(validation_loss=-tables.runs.c.lr))


def test_a_search_for_the_rate_does_not_share_its_plan_with_a_list_of_its_first_rates(tmp_path):
    keys = {"seeds": "0", "tasks": "{a: {corpus: corpus.txt}, b: {corpus: corpus.txt}}"}
    db, path, ids = str(tmp_path / "r.db"), write_suite(tmp_path, **SEARCH | keys), []
    for overrides in ([], ["tasks.b.train.lr=[5e-4, 1e-3, 2e-3]"]):
        file = load_suite(path, overrides)
        with open_for_writing(db) as store:
            rounds = Rounds(local_plan(file, resolve_entries(file)), store, Options(db), print)
            ids.append((rounds.advance()[1], rounds.plan_id))
    assert ids == [(ids[0][0], 1), (ids[0][0], 2)]


def test_a_new_target_is_stored_even_where_it_asks_for_the_same_jobs(tmp_path):
    for within in (500, 600):
        keys = SEARCH | {"seeds": f"{{within: {within}, max: 4}}", "train": "{steps: 1, batch: 1}"}
        assert run_here(tmp_path, **keys | {"variants": "mha"}).status == 0
    assert select(tmp_path, "SELECT settings ->> '$.seeds.within' FROM plans") == [500, 600]


@pytest.mark.slow
def test_a_search_killed_on_ray_and_cancelled_after_submit_ends_as_it_does_here(postgres, tmp_path):
    gate, db = Gate(tmp_path), postgres.new_database()
    keys = gate.keys | SEARCH | {"variants": "[mha, smeared-keys]"}
    keys["resources"] = "{device: cpu, checkpoint_every: 1e-6}"
    assert run_here(tmp_path, **keys).status == 0
    flags = [tmp_path / "suite.yaml", "--db", db, "--storage", tmp_path / "storage"]
    first_round = ["name=first", "seeds=0", "train.lr=[5e-4, 1e-3, 2e-3]", "resources.cpus=1"]
    assert cli("run", *flags, "--in-process", *(f"--set={s}" for s in first_round)).status == 0

    cluster = RayCluster()
    try:
        cluster.add_head()
        cluster.add_node()
        cluster.add_node()
        gate.shut()
        command = [*COMMAND, "run", *flags, "--address", cluster.address]
        with subprocess.Popen(command, env=cluster.env) as driver:
            try:
                gate.held(1)
                # While one variant's job stands still, the other goes through all its rounds.
                seeds = "SELECT COUNT(*) FROM results WHERE seed > 0 AND status = 'done'"
                until(lambda: rows_of(db, seeds) == [5])
            finally:
                driver.kill()

        def submitted():
            done = spawned("submit", *flags, "--address", cluster.url, env=cluster.env)
            assert done.status == 0, done.err
            return [done.out.strip(), "--address", cluster.url]

        attempts = "SELECT MAX(attempt) FROM jobs"
        submission = submitted()
        until(lambda: rows_of(db, attempts) == [2])
        assert spawned("cancel", *submission, env=cluster.env).status == 0
        gate.open()
        log = spawned("logs", *submitted(), "--follow", env=cluster.env)
        assert "still too wide" in log.out + log.err
    finally:
        gate.open()
        cluster.close()
    own = NUMBERS[0] + " WHERE suite = 'small'"
    assert [rows_of(db, sql) for sql in (own, *NUMBERS[1:])] == numbers(tmp_path / "r.db")

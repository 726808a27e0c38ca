"""Faults and submissions, on a real head with two nodes and a real PostgreSQL."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

import qkvbench
from tests.gate import Gate
from tests.released_models import make_model, released_keys, reloaded, write_quiz
from tests.servers import RayCluster, until
from tests.suites import COMMAND, rows_of, run_here, spawned, write_suite

pytestmark = pytest.mark.cluster

NUMBERS = (
    "SELECT run_id, status, validation_loss, loss, accuracy FROM results ORDER BY position",
    "SELECT * FROM curve_points ORDER BY run_id, step",
    "SELECT * FROM breakdowns ORDER BY run_id, name, low",
    "SELECT COUNT(*), COUNT(driver) AS leases FROM jobs",
)
RESUMED = "going on from its checkpoint at step 6"


def numbers(db):
    return [rows_of(db, sql) for sql in NUMBERS]


@pytest.fixture(scope="module")
def cluster():
    cluster = RayCluster()
    try:
        cluster.add_head()
        cluster.add_node()
        cluster.add_node()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def undisturbed(gate, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    gate.open()
    assert run_here(folder, **gate.keys).status == 0
    return numbers(folder / "r.db")


@pytest.fixture
def halfway(cluster, gate, undisturbed, postgres, tmp_path):
    """A driver whose two jobs stand at step 6, one on each node. Afterwards, nothing is amiss."""
    db, log = postgres.new_database(), tmp_path / "log"
    arguments = ["run", write_suite(tmp_path, **gate.keys), "--address", cluster.address]
    arguments += ["--db", db, "--storage", tmp_path / "storage"]

    @contextmanager
    def driving():
        gate.shut()
        with log.open("w") as file, log.with_name("rows").open("w") as rows:
            command = [*COMMAND, *arguments, "--format", "json"]
            driver = subprocess.Popen(command, env=cluster.env, stdout=rows, stderr=file)

        def alive():
            assert driver.poll() is None, log.read_text()

        try:
            driver.log, driver.db, driver.arguments = log, db, arguments
            yield driver, gate.held(2, alive)
        finally:
            gate.open()
            driver.kill()
            driver.wait()
        assert numbers(db) == undisturbed
        assert "s3cret" not in log.read_text()
        assert not list((tmp_path / "storage").glob("*/checkpoint*"))

    return driving


def finish(driver, gate):
    gate.open()
    assert driver.wait(240) == 0, driver.log.read_text()
    assert json.loads(driver.log.with_name("rows").read_bytes())  # with none of Ray's warnings
    return driver.log.read_text()


def test_a_killed_worker_costs_nothing_and_data_reaches_each_node_once(halfway, gate):
    with halfway() as (driver, workers):
        os.kill(workers[0], signal.SIGKILL)
        log = finish(driver, gate)
    assert log.count(RESUMED) == 1
    assert log.count("its data was copied") == 2


def test_a_killed_driver_s_jobs_go_on_in_a_rerun(halfway, gate, cluster):
    with halfway() as (driver, workers):
        driver.kill()
        until(lambda: not any(map(psutil.pid_exists, workers)))
        assert rows_of(driver.db, "SELECT status FROM jobs") == ["running"] * 2
        gate.open()
        again = spawned(*driver.arguments, env=cluster.env)
        assert (again.status, again.err.count(RESUMED)) == (0, 2), again.err
        assert "its data was copied" not in again.err


def test_what_finishes_while_postgres_is_down_is_stored_once_it_is_back(halfway, gate, postgres):
    with halfway() as (driver, _):
        postgres.stop()
        try:
            gate.open()
            until(lambda: len(list(driver.log.parent.glob("storage/*/weights*"))) == 2)
            until(lambda: "waiting for it" in driver.log.read_text())
        finally:
            postgres.start()
        log = finish(driver, gate)
    assert "the store is back" in log
    assert RESUMED not in log


@pytest.mark.slow
def test_a_second_driver_takes_no_running_job_after_a_long_outage(halfway, gate, cluster, postgres):
    """The first driver is held back for a moment, so that the second reaches the store first."""
    with halfway() as (driver, _), (log := driver.log.with_name("second")).open("w") as file:
        command = [*COMMAND, *driver.arguments]
        env = cluster.env | {"QKVBENCH_LEASE_SECONDS": "8"}
        second = subprocess.Popen(command, env=env, stdout=file, stderr=file)
        try:
            until(lambda: "another driver" in log.read_text())
            postgres.stop()
            time.sleep(float(cluster.env["QKVBENCH_LEASE_SECONDS"]) + 1)
            driver.send_signal(signal.SIGSTOP)
            postgres.start()
            until(lambda: "the store is back" in log.read_text())
            time.sleep(2)
            driver.send_signal(signal.SIGCONT)
            finish(driver, gate)
            assert second.wait(240) == 0
        finally:
            second.kill()
        assert rows_of(driver.db, "SELECT attempt FROM jobs") == [1, 1]


@pytest.mark.parametrize("recipe", ["classic", pytest.param("modern", marks=pytest.mark.slow)])
def test_two_ranks_on_two_nodes_reach_one_rank_s_loss(cluster, tmp_path, recipe):
    train = f"{{recipe: {recipe}, steps: 30, batch: 5, micro_batch: 2}}"
    keys = {"variants": "[mqa]", "seeds": "0", "train": train}
    assert run_here(tmp_path, **keys).status == 0
    suite, db = write_suite(tmp_path, resources="{ranks: 2}", **keys), tmp_path / "ranks.db"
    done = spawned("run", suite, "--address", cluster.address, "--db", db, env=cluster.env)
    assert done.status == 0, done.err
    assert rows_of(db, "SELECT provenance ->> '$.placement.ranks' FROM jobs") == [2]
    for sql in ("SELECT loss FROM results", "SELECT gradient_norm FROM curve_points"):
        assert rows_of(db, sql) == pytest.approx(rows_of(tmp_path / "r.db", sql), abs=1e-3)


@pytest.mark.slow
def test_sharded_ranks_listen_on_loopback_only(cluster, gate, tmp_path):
    resources = "{device: cpu, cpus: 1, ranks: 2, shard: true}"
    suite, db = (
        write_suite(tmp_path, **gate.keys | {"seeds": "0", "resources": resources}),
        tmp_path / "r.db",
    )
    gate.shut()
    command = [*COMMAND, "run", suite, "--address", cluster.address, "--db", db]
    with subprocess.Popen(command, env=cluster.env) as driver:
        try:
            sockets = [
                each for pid in gate.held(2) for each in psutil.Process(pid).net_connections()
            ]
        finally:
            gate.open()
    listening = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
    assert {each.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}
    assert driver.returncode == 0
    assert rows_of(db, "SELECT provenance ->> '$.placement.shard' FROM jobs") == [1]


def test_a_request_that_no_node_holds_names_the_largest(cluster, tmp_path):
    suite, db = write_suite(tmp_path, resources="{cpus: 2}"), tmp_path / "r.db"
    done = spawned("run", suite, "--address", cluster.address, "--db", db, env=cluster.env)
    assert done.status == 2
    assert "no room for 2 CPUs on 3 nodes; the largest is" in done.err
    assert "with 1 CPU and 0 GPUs" in done.err
    assert not db.exists()


def test_a_submission_outlives_its_client_and_goes_on_after_a_cancel(
    cluster, gate, undisturbed, postgres, tmp_path
):
    db, env = postgres.new_database(), cluster.env | {"QKVBENCH_ADDRESS": cluster.url}
    suite = write_suite(tmp_path, **gate.keys)
    submit = ["submit", suite, "--db", db, "--storage", tmp_path / "storage"]
    gate.shut()
    first = spawned(*submit, env=env)
    assert first.status == 0, first.err
    name, workers = first.out.strip(), gate.held(2)
    (row,) = spawned("status", "--format", "json", env=env).rows()
    assert (row["id"], row["suite"], row["status"]) == (name, "small", "running")

    assert "is cancelled" in spawned("cancel", name, env=env).err
    until(lambda: not any(map(psutil.pid_exists, workers)))
    assert rows_of(db, "SELECT status FROM jobs") == ["cancelled"] * 2

    name = spawned(*submit, env=env).out.strip()
    (tmp_path / "corpus.txt").unlink()
    gate.open()
    log = spawned("logs", name, "--follow", env=env)
    assert (log.status, log.out.count(RESUMED)) == (0, 2), log.out
    assert numbers(db) == undisturbed
    known = (
        f"import ray.job_submission as j; print(j.JobSubmissionClient({cluster.url!r}).list_jobs())"
    )
    shown = subprocess.check_output([sys.executable, "-c", known], env=env, text=True)
    assert name in shown
    assert "s3cret" not in shown + log.out + first.err
    assert "INFO" not in log.out + log.err + first.err
    assert rows_of(db, "SELECT DISTINCT provenance ->> 'nice' FROM jobs") == [str(os.nice(0))]


@pytest.mark.slow
def test_a_submitted_released_model_is_converted_recovered_and_scored_as_it_is_here(
    cluster, postgres, tmp_path
):
    make_model(tmp_path / "model")
    write_quiz(tmp_path)
    tests = "{quiz: {lm_eval: tasks/quiz.yaml}, key: {pass_key: 128, depths: 2}}"
    keys = released_keys(
        tmp_path,
        variants="[released, q-k=v, {name: packed, kind: q-k=v, cache: int8}]",
        scales="{small: {model: model, context: 32, calibration_tokens: 256}}",
        tasks=f"{{text: {{corpus: corpus.txt, test: test.txt, tests: {tests}}}}}",
        train="{steps: 3}",
        resources="{device: cpu, cpus: 1}",
    )
    assert run_here(tmp_path, **keys).status == 0
    db, env = postgres.new_database(), cluster.env | {"QKVBENCH_ADDRESS": cluster.url}
    sent = spawned(
        "submit", tmp_path / "suite.yaml", "--db", db, "--storage", tmp_path / "storage", env=env
    )
    log = spawned("logs", sent.out.strip(), "--follow", env=env)
    assert (log.status, "its data was copied" in log.out) == (0, True), sent.err + log.out
    figures = "SELECT run_id, status, loss, kl, accuracy FROM results ORDER BY position"
    assert rows_of(db, figures) == rows_of(tmp_path / "r.db", figures)


def test_submitted_formats_rules_and_plugins_give_what_they_give_here(cluster, postgres, tmp_path):
    make_model(tmp_path / "neox", "gpt_neox", hidden_size=128, num_attention_heads=2, head_dim=64)
    plugins = ["row_min_max.py", "fading_attention.py"]
    for name in plugins:
        shutil.copy(Path(__file__).parents[4] / "examples" / name, tmp_path)
    own = {"name": "own", "cache": "min-max4", "recent": 2, "keep": 16, "evict": "fading"}
    fitted = {"name": "fitted", "cache": "fit6", "recent": 2, "keep": "match", "evict": "echo"}
    tiny = {"layers": 2, "width": 64, "heads": 1, "context": 64}
    keys = {
        "plugins": plugins,
        "variants": ["int8", own, fitted],
        "match": "cache",
        "seeds": 0,
        "scales": {"tiny": tiny, "neox": {"model": "neox", "context": 64, "train": "none"}},
        "resources": {"device": "cpu", "cpus": 1},
    }
    keys["scales"]["neox"]["calibration_tokens"] = 256
    done = run_here(tmp_path, **{key: json.dumps(value) for key, value in keys.items()})
    assert done.status == 0, done.err
    db, env = postgres.new_database(), cluster.env | {"QKVBENCH_ADDRESS": cluster.url}
    storage = tmp_path / "storage"
    sent = spawned("submit", tmp_path / "suite.yaml", "--db", db, "--storage", storage, env=env)
    log = spawned("logs", sent.out.strip(), "--follow", env=env)
    assert log.status == 0, sent.err + log.out
    figures = "SELECT scale, variant, quality, cache_bytes FROM comparisons ORDER BY 1, 2"
    assert rows_of(db, figures) == rows_of(tmp_path / "r.db", figures)
    model = reloaded(tmp_path / "neox")
    for row in qkvbench.results(db=db).query("scale == 'neox'").itertuples():
        cache = qkvbench.Cache(model, run=row.run_id, db=db, storage=storage, trust_code=True)
        model.generate(torch.arange(64)[None], max_new_tokens=1, cache=cache)
        assert cache.nbytes == row.cache_bytes


@pytest.mark.slow
def test_a_submitted_driver_waits_for_the_store_and_status_says_that_it_was_killed(
    cluster, postgres, tmp_path
):
    db, env = postgres.new_database(), cluster.env | {"QKVBENCH_ADDRESS": cluster.url}
    postgres.stop()
    try:
        name = spawned("submit", write_suite(tmp_path), "--db", db, env=env).out.strip()
        with subprocess.Popen(
            [*COMMAND, "logs", name, "--follow"], env=env, stdout=subprocess.PIPE, text=True
        ) as log:
            assert any("waiting for it" in line for line in log.stdout)
            head = psutil.Process(cluster.processes[0].pid).children(recursive=True)
            (driver,) = (each for each in head if is_submitted_driver(each))
            driver.kill()
        assert log.returncode == 1
    finally:
        postgres.start()
    (row,) = spawned("status", name, "--format", "json", env=env).rows()
    assert (row["status"], "killed by SIGKILL" in row["latest"]) == ("failed", True), row


def is_submitted_driver(process):
    with suppress(psutil.Error):
        return process.cmdline()[1:] == ["-m", "qkvbench.submitted_driver"]


@pytest.mark.slow
def test_ray_accepts_a_submission_just_below_our_limit(cluster, tmp_path):
    """Random bytes do not compress. A refusal tells how much room the code leaves."""
    limit, corpus = 100 * 2**20, tmp_path / "corpus.txt"
    corpus.write_bytes(os.urandom(limit - 2**20))
    flags = "--address", cluster.url, "--db", tmp_path / "r.db", "--python", "true"
    submit = "submit", write_suite(tmp_path), *flags
    (size,) = re.findall(r"submission to ([\d,]+)", spawned(*submit, env=cluster.env).err)
    os.truncate(corpus, corpus.stat().st_size - (int(size.replace(",", "")) - limit) - 2**14)
    done = spawned(*submit, env=cluster.env)
    assert done.status == 0, done.err


@pytest.mark.parametrize("token", [None, "wrong"])
def test_a_submission_without_the_token_is_refused(cluster, tmp_path, token):
    env = {key: value for key, value in cluster.env.items() if key not in cluster.token}
    env |= {"RAY_AUTH_TOKEN": token} if token else {}
    flags = "--address", cluster.url, "--db", tmp_path / "r.db"
    done = spawned("submit", write_suite(tmp_path), *flags, env=env)
    assert (done.status, done.err.count("\n")) == (2, 1), done.err
    assert "wants its token" in done.err


def test_a_killed_node_s_job_goes_on_elsewhere(halfway, gate, cluster):
    """The last test here, since it leaves one node."""
    with halfway() as (driver, workers):
        cluster.kill_node_of(workers[0])
        log = finish(driver, gate)
    assert log.count(RESUMED) == 1

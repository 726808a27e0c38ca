"""What a submission carries, and what is refused before a cluster is asked."""

import os
import subprocess
import sys
import zipfile

import pytest

from orchestrator.driver import bundle
from orchestrator.driver.launch import local_plan
from orchestrator.driver.options import Options
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.suite.loading import load_suite
from tests.gate import EXAMPLE
from tests.suites import DECODE, cli, rows_of, write_suite
from tests.support import prose
from workers.errors import InputError

OPTIONS = Options("postgresql://me:secret@db/results", "s3://bucket/runs", retime=True)


def job_ids(file):
    return local_plan(file, resolve_entries(file)).job_ids


def pack(suite, folder):
    return bundle.write_bundle(load_suite(suite), OPTIONS, folder / "bundle.zip")


@pytest.mark.parametrize(
    "corpus", ["../data/a [1].txt", "../data", "../data/**/*.txt", "{}/data/*/b.txt"]
)
def test_the_cluster_plans_the_same_jobs_from_the_bundle_alone(tmp_path, corpus):
    home, there = tmp_path / "home", tmp_path / "there"
    for folder in ("suite", "data/deep"):
        (home / folder).mkdir(parents=True)
    (home / "data" / "a [1].txt").write_text(prose().title())
    (home / "data" / "deep" / "b.txt").write_text(prose().upper())
    suite = write_suite(
        home / "suite",
        tasks=f"{{text: {{corpus: '{corpus.format(home)}', test: corpus.txt}}}}",
        plugins=EXAMPLE,
        variants="[mha, smeared-keys]",
        decode=DECODE,
    )
    expected = job_ids(load_suite(suite))
    assert pack(suite, tmp_path) == []
    home.rename(tmp_path / "gone")
    with zipfile.ZipFile(tmp_path / "bundle.zip") as packed:
        packed.extractall(there)
    file, options = bundle.open_bundle(there)
    assert (job_ids(file), options) == (expected, OPTIONS)


def test_a_bundle_has_the_data_files_that_the_code_reads(tmp_path):
    pack(write_suite(tmp_path), tmp_path)
    with zipfile.ZipFile(tmp_path / "bundle.zip") as packed:
        others = {name for name in packed.namelist() if not name.endswith(".py")}
    assert others == {"orchestrator/sizing/defaults.json", "files/0/corpus.txt", "submission.json"}


def test_large_data_is_refused_unless_its_path_is_absolute(tmp_path):
    """The data alone is below Ray's 100 MiB, but not together with the code."""
    with (tmp_path / "corpus.txt").open("wb") as file:
        file.truncate(100 * 2**20 - 200_000)
    with pytest.raises(InputError, match=r"tasks\.text: corpus.*100 MiB.*copy it to the head"):
        pack(write_suite(tmp_path), tmp_path)
    suite = write_suite(tmp_path, tasks=f"{{text: {{corpus: {tmp_path}/corpus.txt}}}}")
    assert pack(suite, tmp_path) == [f"{tmp_path}/corpus.txt is not sent; the head must have it"]


def test_a_bundle_is_never_larger_than_the_limit(tmp_path, monkeypatch):
    """Many small files of random bytes grow in a zip file. The largest set that passes fits."""
    monkeypatch.setattr(bundle, "PACKAGES", [])
    monkeypatch.setattr(bundle, "MAX_UPLOAD_BYTES", 20_000)
    (tmp_path / "data").mkdir()
    suite = write_suite(tmp_path, tasks="{text: {corpus: data}}")

    def pack_ever_more():
        for number in range(200):
            (tmp_path / "data" / f"{'é' * 40}{number}.txt").write_bytes(os.urandom(200))
            pack(suite, tmp_path)

    with pytest.raises(InputError, match="Ray accepts only"):
        pack_ever_more()
    assert 17_000 < (tmp_path / "bundle.zip").stat().st_size <= 20_000


def test_a_tokenizer_travels_with_its_settings_but_not_its_model_s_weights(tmp_path):
    (model := tmp_path / "model").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (model / name).write_text("{}")
    pack(write_suite(tmp_path, tasks="{text: {corpus: corpus.txt, tokenizer: model}}"), tmp_path)
    with zipfile.ZipFile(tmp_path / "bundle.zip") as packed:
        sent = {name for name in packed.namelist() if name.startswith("files/1/")}
    assert sent == {"files/1/tokenizer.json", "files/1/tokenizer_config.json"}


@pytest.mark.slow
def test_a_driver_that_starts_during_an_outage_runs_the_suite_afterwards(tmp_path, postgres):
    db, suite = postgres.new_database(), write_suite(tmp_path, variants="mha", seeds="0")
    bundle.write_bundle(load_suite(suite), Options(db, in_process=True), tmp_path / "bundle.zip")
    with zipfile.ZipFile(tmp_path / "bundle.zip") as packed:
        packed.extractall(there := tmp_path / "there")
    (there / "dashboard.py").write_text("raise ImportError('a bundle has no dashboard')")
    command = [sys.executable, "-m", "qkvbench.submitted_driver"]
    postgres.stop()
    with subprocess.Popen(command, cwd=there, stderr=subprocess.PIPE, text=True) as driver:
        first = driver.stderr.readline()
        postgres.start()
        log = first + driver.stderr.read()
    assert (driver.returncode, "waiting for it" in first) == (0, True), log
    assert rows_of(db, "SELECT status FROM results") == ["done"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--db results/results.db: on the cluster this lies in a temporary folder"),
        (["--db", "sqlite:///r.db"], "would be lost"),
        (["--db", "/tmp/ray/r.db"], "would be lost"),
        (["--db", "/data/r.db", "--storage", "checkpoints"], "--storage checkpoints"),
        (["--db", "/data/r.db", "--storage", "memory://x"], "ends with its process"),
        (["--db", "/data/r.db", "--set", "variants=mhaa"], 'did you mean "mha"'),
        (["--db", "/data/r.db"], "give the URL of Ray's dashboard"),
    ],
)
def test_what_a_cluster_could_not_keep_or_run_is_refused_beforehand(tmp_path, flags, words):
    done = cli("submit", write_suite(tmp_path), "--address", "nowhere", *flags)
    assert (done.status, words in done.err) == (2, True), done.err

"""What a submission carries, and what is refused before a cluster is asked."""

import os
import subprocess
import sys
import zipfile

import pytest
from PIL import Image

from orchestrator.driver import bundle
from orchestrator.driver.launch import local_plan
from orchestrator.driver.options import Options
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.suite.loading import load_suite
from tests.gate import EXAMPLE
from tests.released_models import make_model, released_keys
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
    assert job_ids(unpacked(suite, tmp_path)) == expected
    assert bundle.open_bundle(there)[1] == OPTIONS


def unpacked(suite, folder):
    """Return the suite as the head sees it, once the user's own folder is out of reach."""
    assert pack(suite, folder) == []
    (folder / "home").rename(folder / "gone")
    with zipfile.ZipFile(folder / "bundle.zip") as packed:
        packed.extractall(folder / "there")
    return bundle.open_bundle(folder / "there")[0]


@pytest.mark.parametrize(
    ("dataset", "images"),
    [("set/all.csv", "."), ("set/all.csv", "../pictures"), ("set", "../pictures"), ("set", ".raw")],
)
def test_the_images_that_a_table_lists_travel_with_it(tmp_path, dataset, images):
    (folder := tmp_path / "home" / "set").mkdir(parents=True)
    (folder / images).mkdir(exist_ok=True)
    for number in range(12):
        Image.new("L", (4, 4), number).save(folder / images / f"{number}.png")
    rows = "".join(f"{images}/{number}.png,{number % 2}\n" for number in range(12))
    (folder / "all.csv").write_text(f"image,label\n{rows}")
    tasks = f"{{look: {{kind: images, dataset: {dataset}}}}}"
    suite = write_suite(folder.parent, tasks=tasks, scales="{s: {layers: 1, width: 32, heads: 4}}")
    expected = job_ids(load_suite(suite))
    assert job_ids(unpacked(suite, tmp_path)) == expected


def test_images_that_a_table_lists_by_absolute_paths_are_left_to_the_head(tmp_path):
    (tmp_path / "all.csv").write_text("image,label\n/data/a.png,cat\n")
    (note,) = pack(write_suite(tmp_path, tasks="{a: {kind: images, dataset: all.csv}}"), tmp_path)
    assert "/data/a.png, which are not sent" in note


def test_a_model_travels_with_all_its_settings(tmp_path):
    make_model(model := tmp_path / "home" / "model", shard="20KB")
    (model / "generation_config.json").write_text('{"eos_token_id": [0, 5]}')
    (model / "pytorch_model.bin").write_text("the same weights")
    expected = {file.name for file in model.iterdir()} - {"pytorch_model.bin"}
    file = unpacked(write_suite(model.parent, **released_keys(model.parent)), tmp_path)
    sent = file.path.parent / file.suite.scales["small"].model
    assert {each.name for each in sent.iterdir()} == expected


def test_a_bundle_holds_only_code_the_suite_and_its_data(tmp_path):
    pack(write_suite(tmp_path), tmp_path)
    with zipfile.ZipFile(tmp_path / "bundle.zip") as packed:
        others = {name for name in packed.namelist() if not name.endswith(".py")}
    assert others == {"files/0/corpus.txt", "submission.json"}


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

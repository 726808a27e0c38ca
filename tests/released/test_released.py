"""What users stored with a released version still opens, and their programs still work."""

import json
import lzma
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import qkvbench
from orchestrator.driver.saving import read_results
from orchestrator.plan.jobs import jobs_left, make_plan
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store.connection import locate
from orchestrator.store.reader import Reader
from orchestrator.suite.loading import load_suite
from tests.released.record import CHECKPOINT_STEP, copy_inputs, rows_of_views
from tests.released.surface import breaks, describe_surface
from tests.suites import cli, rows_of
from workers.spec.jobs import Hardware

RELEASES = sorted(Path(__file__).parent.glob("format_*"))
# They repeated other columns. CHANGELOG.md has the upgrade step.
REPEATED_COLUMNS = {"paired_seeds"} | {
    name + end for name in ("perplexity", "change_percent") for end in ("", "_low", "_high")
}


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    """A user's folder: the suites, their inputs, and the store as it was left, in `as-left.db`."""
    folder = tmp_path_factory.mktemp(release.name)
    copy_inputs(folder)
    shutil.copytree(release, folder, dirs_exist_ok=True)
    for name in ("as-left.db", "store.db"):
        (folder / name).write_bytes(lzma.decompress((release / "store.db.xz").read_bytes()))
    assert cli("migrate", "--db", folder / "store.db").status == 0
    return folder


def row_key(row):
    keys = "plan_id", "position", "context", "batch", "round_id", "run_id", "metric"
    return [row[key] for key in keys if key in row]


def assert_same_rows(db, release):
    released = json.loads(lzma.decompress((release / "views.json.xz").read_bytes()))
    for view, rows in rows_of_views(db, released).items():
        kept = [{column: row[column] for column in released[view][0]} for row in rows]
        assert sorted(kept, key=row_key) == sorted(released[view], key=row_key), view


def stored_plan(folder, name):
    """Plan a suite as the machine that recorded the store would. Also return its jobs left."""
    db, file = folder / "store.db", load_suite(folder / name)
    timing = rows_of(db, "SELECT spec FROM jobs WHERE kind = 'timing'")[0]
    hardware = Hardware(**json.loads(timing)["hardware"])
    plan = make_plan(file.suite, resolve_entries(file), lambda _: hardware)
    with locate(str(db)).engine("ro").connect() as connection:
        plan = plan.given(read_results(connection, plan))
    return plan, jobs_left(plan, Reader(str(db)).statuses())


def tables_of(db):
    with closing(sqlite3.connect(db)) as connection:
        names = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        connection.row_factory = sqlite3.Row
        return {
            name: list(map(dict, connection.execute(f"SELECT * FROM {name} ORDER BY rowid")))
            for (name,) in names
            if not name.endswith("version")
        }


def test_a_released_store_opens_whole(release, folder):
    assert_same_rows(folder / "store.db", release)
    before, after = tables_of(folder / "as-left.db"), tables_of(folder / "store.db")
    for name, rows in before.items():
        assert [{column: row[column] for column in rows[0]} for row in after[name]] == rows, name


def test_a_released_export_imports_whole(release, folder, new_store):
    db = new_store()
    assert cli("import", release / "export.db.xz", "--db", db).status == 0
    assert_same_rows(db, release)
    for name, rows in tables_of(folder / "as-left.db").items():
        assert rows_of(db, f"SELECT COUNT(*) FROM {name}") == [len(rows)], name


def test_the_same_suite_has_no_job_left_but_those_whose_results_were_wrong(release, folder):
    plan, left = stored_plan(folder, "suite.yaml")
    # Both formats trained on test examples of these tasks, which have few possible examples.
    wrong = {run.job.id for run in plan.runs if run.task in ("lists", "recall")}
    if release.name == "format_0002":  # it clipped DSA's indexer together with the model
        wrong |= {run.job.id for run in plan.runs if run.entry.variant == "dsa"}
    assert (len(plan.runs), len(plan.timings)) == (64, 1)
    assert left == wrong


since_0003 = pytest.mark.parametrize(
    "release", RELEASES[1:], ids=lambda path: path.name, indirect=True
)


@since_0003
@pytest.mark.parametrize("suite", ["shrinking", "search"])
def test_a_released_model_s_runs_and_a_search_have_no_job_left(release, folder, suite):
    plan, left = stored_plan(folder, f"{suite}.yaml")
    stored = rows_of(folder / "store.db", f"SELECT run_id FROM results WHERE suite = '{suite}'")
    assert (plan.run_ids, left) == (set(stored), set())


@since_0003
def test_a_released_model_scores_and_converts_as_it_did(release, folder, tmp_path):
    db, flags = tmp_path / "r.db", ("--in-process", "--set", "scales.converted.decode=none")
    assert cli("run", folder / "shrinking.yaml", "--db", db, *flags).status == 0
    query = "SELECT loss, accuracy, kl, cache_bytes FROM results WHERE suite = 'shrinking'"
    ours, released = (rows_of(each, query) for each in (db, folder / "store.db"))
    assert len(ours) == 18
    assert ours == [pytest.approx(row, abs=1e-3) for row in released]


@since_0003
def test_the_stored_weights_of_conversions_and_recoveries_load(release, folder, monkeypatch):
    db, storage = folder / "store.db", folder / "storage"
    plan, _ = stored_plan(folder, "shrinking.yaml")  # this also prepares the model's files
    runs = [run for run in plan.runs if run.job.conversion and run.task == "text"]
    monkeypatch.setattr("workers.conversion.model.calibrate", None)  # none is converted again
    assert len(runs) == 4
    for run in runs:
        model, arrays = qkvbench.load(run.job.id, db=db, storage=storage), run.inputs.test
        stream = torch.tensor([*arrays["start"], *arrays["test"]], dtype=torch.int64)
        logits = torch.cat([model(window[None])[0] for window in stream[:-1].split(96)])
        (loss,) = rows_of(db, f"SELECT loss FROM results WHERE run_id = '{run.job.id}'")
        assert F.cross_entropy(logits, stream[1:]).item() == pytest.approx(loss, abs=1e-4)


def test_released_recall_runs_show_the_accuracy_of_guessing_from_the_context(folder):
    rows = cli("results", "--db", folder / "store.db", "--format", "json").rows()
    (level,) = {row["context_chance"] for row in rows if row["task"] == "recall"}
    assert level == pytest.approx(1 / 4 + 3 / 4 / 2)  # two values of four are equal 1 time in 4


def test_a_released_checkpoint_resumes_to_the_same_loss_and_weights(release, folder, tmp_path):
    expected, db = json.loads((release / "interrupted.json").read_text()), tmp_path / "r.db"
    (job_folder := tmp_path / "r.db.storage" / expected["run_id"]).mkdir(parents=True)
    shutil.copy(release / "checkpoint-cpu.safetensors", job_folder)
    done = cli("run", folder / "interrupted.yaml", "--in-process", "--db", db)
    assert f"checkpoint at step {CHECKPOINT_STEP}" in done.err
    ((*losses, weights),) = rows_of(db, "SELECT validation_loss, loss, weights FROM results")
    assert losses == pytest.approx([expected["validation_loss"], expected["loss"]], abs=1e-4)
    ours, released = load_file(weights), load_file(release / "weights.safetensors")
    assert ours.keys() == released.keys()
    assert max((ours[name] - released[name]).abs().max() for name in ours) < 1e-3


def test_the_public_surface_only_grows(release, folder):
    present = describe_surface(folder / "store.db", folder / "suite.yaml")
    released = json.loads((release / "surface.json").read_text())
    del released["orchestrator.sizing"]["Architecture"]["borrowed"]  # the manual never showed it
    columns = released["output columns"]
    columns["results"] = [each for each in columns["results"] if each not in REPEATED_COLUMNS]
    assert breaks(released, present) == []


@pytest.mark.parametrize(
    ("present", "words"),
    [
        ({"columns": ["a"]}, "parameters is gone"),
        ({"columns": ["new", "a"], "parameters": {"db": {"default": "None"}}}, "is now"),
        ({"columns": ["a"], "parameters": {"db": {"default": "x"}}}, "was 'None'"),
        (
            {
                "columns": ["a", "new"],
                "parameters": {"db": {"default": "None"}, "new": {"default": "required"}},
            },
            "new is required",
        ),
    ],
)
def test_a_break_of_the_surface_is_noticed(present, words):
    (found,) = breaks({"columns": ["a"], "parameters": {"db": {"default": "None"}}}, present)
    assert words in found

"""`remove` and `prune` free only what nobody needs, and only when told to."""

import io

import pytest

import qkvbench
from orchestrator.store.writer import open_for_writing
from qkvbench.output.cleanup import open_cleaner
from tests.project import Project
from tests.suites import DECODE, cli, rows_of
from tests.support import prose


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, tmp_path / "r.db")


@pytest.mark.slow
def test_remove_keeps_what_another_suite_needs_and_what_we_did_not_write(tmp_path, new_store):
    project = Project(tmp_path, new_store())
    project.run(name="old", variants="[mha, mqa, q-mqa]", decode=DECODE)
    project.run(name="same", variants="mha")
    (tmp_path / "test.txt").write_text(prose(80)[::-1])
    project.run(name="rescored", variants="mqa")  # with the weights that "old" trained
    (own,) = rows_of(project.db, "SELECT run_id FROM results WHERE variant = 'q-mqa'")
    foreign = {
        project.storage / own / "notes.txt",
        project.storage / ("f" * 20) / f"weights-{'0' * 12}.safetensors",
    }
    for file in foreign:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    done = project.cli("remove", "old", "--yes")
    assert "frees 1 file" in done.err
    assert "forgets 3 jobs, of which 3 have a result. 1 more stay" in done.err
    assert rows_of(project.db, "SELECT suite, status FROM results_history") == [
        ("rescored", "done"),
        ("same", "done"),
    ]
    assert rows_of(project.db, "SELECT COUNT(*) FROM jobs") == [2]
    assert project.files() == project.weights() | foreign
    for suite in ("same", "rescored"):
        qkvbench.remove(suite, db=project.db, storage=project.storage, yes=True)
    assert project.files() == foreign


@pytest.mark.parametrize(
    ("typed", "flags", "status"), [("n\n", (), 1), ("", (), 2), ("y\n", ("--dry-run",), 0)]
)
def test_nothing_is_freed_without_a_yes(project, monkeypatch, typed, flags, status):
    project.run()
    project.run(variants="mha")
    before = project.files()
    for command in (("remove", "small"), ("prune", "--history")):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        done = project.cli(*command, *flags)
        assert (done.status, "weights-" in done.out) == (status, True)
    assert len(qkvbench.prune(db=project.db, storage=project.storage, history=True)) == 1
    assert (project.files(), len(qkvbench.results(db=project.db))) == (before, 1)


def test_prune_frees_the_weights_of_earlier_plans_only_on_request(project, monkeypatch):
    project.run()
    project.run(variants="mha")
    (kept,) = project.weights()
    (kept.parent / f"partial-{'0' * 16}").write_text("left by a killed worker")
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert "Freed 1 file" in project.cli("prune").err
    assert (len(project.files()), project.files()) == (2, project.weights("results_history"))
    assert "Freed 1 file" in project.cli("prune", "--history", "--yes").err
    assert project.files() == {kept}
    assert rows_of(
        project.db, "SELECT status, weights FROM results_history WHERE variant = 'q-mqa'"
    ) == [("done", None)]
    assert "nothing to free" in project.cli("prune").err
    assert "Ran 0 of 2" in project.run().err


def test_prune_keeps_the_weights_when_a_newer_suite_of_that_name_is_imported(tmp_path, new_store):
    ours, theirs = Project(tmp_path, new_store()), Project(tmp_path, tmp_path / "other.db")
    ours.run(variants="mha")
    cli("run", theirs.suite(variants="mqa"), "--in-process", "--db", theirs.db, "--storage", "none")
    cli("export", tmp_path / "e.db", "--db", theirs.db)
    cli("import", tmp_path / "e.db", "--db", ours.db)
    assert ours.select("SELECT variant FROM results") == ["mqa"]
    assert (ours.cli("prune", "--yes").status, len(ours.files())) == (0, 1)


def test_a_job_that_starts_during_the_question_keeps_its_files(project):
    project.run()
    (running,) = rows_of(project.db, "SELECT run_id FROM results WHERE variant = 'q-mqa'")
    project.run(variants="mha")
    (project.storage / running / "checkpoint-cpu.safetensors").write_text("in use")
    before, cleaner = project.files(), open_cleaner(project.db, str(project.storage), None, True)
    shown = cleaner.preview()
    with open_for_writing(project.db) as driver:  # it starts while the user reads the question
        driver.reopen([running], ["done"])
        assert driver.claim(running)
        assert (len(shown.files), cleaner.free(shown).files) == (2, {})
    assert project.files() == before


def test_an_unknown_suite_or_a_missing_store_is_refused(project):
    assert "no results yet" in project.cli("prune", "--yes").err
    project.run(variants="mha")
    assert 'did you mean "small"' in project.cli("remove", "smal", "--yes").err

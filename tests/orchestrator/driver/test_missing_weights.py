"""Running a suite again makes the weights that its storage has lost, and changes no result."""

import pytest

from tests.dashboard.stores import change
from tests.project import Project
from tests.suites import spawned
from workers.training.loop import Training

TASKS = "{text: {corpus: corpus.txt, tests: {a: test.txt}}}"
STORED = "SELECT id, status, loss, finished_at FROM runs JOIN jobs USING (id) ORDER BY 1"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, tmp_path / "r.db")


def test_lost_weights_are_trained_once_to_the_same_bytes(tmp_path, new_store):
    project = Project(tmp_path, new_store())
    project.run(tasks=TASKS)
    before, contents = project.select(STORED), {f: f.read_bytes() for f in project.files()}
    min(contents).unlink()
    assert "Ran 0 of 4" in project.run("--no-rebuild-weights", tasks=TASKS).err
    done = project.run(tasks=TASKS)
    assert ("Ran 1 of 4" in done.err, "warning" in done.err) == (True, False), done.err
    assert {file: file.read_bytes() for file in project.weights()} == contents
    assert (project.select(STORED), project.files()) == (before, set(contents))


def test_weights_that_were_never_in_this_storage_are_made_only_on_request(project):
    project.flags = "--db", project.db
    project.run("--storage", "none", variants="mha")
    project.run()  # q-mqa's weights go to the default storage
    flags = "--storage", project.storage
    assert "Ran 0 of 2" in project.run(*flags).err
    change(project.db, "UPDATE runs SET loss = 1.5")
    done = project.run(*flags, "--rebuild-weights")
    assert done.err.count("where the store has test loss 1.5") == 2
    assert (len(project.files()), project.files()) == (2, project.weights())
    assert project.select("SELECT loss FROM results") == [1.5, 1.5]


def test_a_rebuild_that_fails_is_reported_and_loses_no_result(project, monkeypatch):
    project.run(variants="mha")
    before = project.select(STORED)
    project.files().pop().unlink()
    monkeypatch.setattr(Training, "run", lambda _: 1 / 0)
    done = project.cli("run", project.suite(variants="mha"), "--in-process")
    assert (done.status, "Failed: mha" in done.err, project.select(STORED)) == (1, True, before)


@pytest.mark.slow
def test_lost_weights_are_made_again_through_ray(project):
    project.run(variants="mha")
    (file,) = project.files()
    file.unlink()
    done = spawned("run", project.suite(variants="mha"), *project.flags)
    assert (done.status, project.files()) == (0, {file}), done.err

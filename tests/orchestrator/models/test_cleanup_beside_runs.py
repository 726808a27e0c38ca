"""`remove` and `prune` beside drivers in other processes, and when one of them is killed."""

from unittest.mock import patch

import pytest

from tests.processes import paused
from tests.project import CLAIM, LOOK, ROUND, STEP, Project
from tests.servers import until
from tests.support import prose

pytestmark = pytest.mark.workflows

DELETE = "workers.storage.Storage.delete"


@pytest.fixture
def project(tmp_path, new_store):
    return Project(tmp_path, new_store())


def assert_refused(done):
    assert (done.status, '"small" is running, in process' in done.err) == (2, True), done.err


def test_between_two_jobs_a_suite_keeps_its_rows_and_files_under_a_later_plan(project):
    with project.running(CLAIM, 2) as driver:
        assert_refused(project.cli("remove", "small", "--yes"))
        project.run(variants="mqa")
        before = project.files()
        for flags in ((), ("--history",)):
            project.cli("prune", "--yes", *flags)
            assert project.files() == before
        assert driver.finish().status == 0
    assert len(project.files() & project.weights("results_history")) == 3
    assert (project.cli("remove", "small", "--yes").status, project.files()) == (0, set())


def test_a_search_is_not_removed_between_its_rounds(project):
    with project.running(ROUND, 3, variants="mha", train="{steps: 1, batch: 1, lr: auto}"):
        assert "running" not in project.select("SELECT status FROM results")
        assert_refused(project.cli("remove", "small", "--yes"))


def test_a_suite_is_not_removed_while_it_only_waits_for_another_s_job(project):
    with (
        project.running(STEP, name="other", variants="mha"),
        project.running(LOOK, variants="mha"),
    ):
        assert_refused(project.cli("remove", "small", "--yes"))


def test_a_driver_that_was_silent_for_a_lease_is_told_that_its_suite_is_gone(project, monkeypatch):
    monkeypatch.setenv("QKVBENCH_LEASE_SECONDS", "0.6")
    # It is paused where it holds no lock on the store, and never renews its lease.
    with paused(project, before=CLAIM, function=run_without_renewing) as driver:
        until(lambda: project.cli("remove", "small", "--yes").status == 0)
        done = driver.finish()
    assert (done.status, "the suite was removed while it ran" in done.err) == (2, True), done.err


def run_without_renewing(project):
    with patch("orchestrator.store.writer.Writer.keep_leases"):
        return project.cli("run", project.suite(), "--in-process")


def test_a_killed_suite_keeps_its_checkpoint_and_the_weights_that_it_was_to_load(
    project, monkeypatch
):
    monkeypatch.setenv("QKVBENCH_LEASE_SECONDS", "0.6")
    project.run(name="old", variants="q-mqa")
    (trained,) = project.weights()
    (project.folder / "test.txt").write_text(prose(80)[::-1])
    with project.running(STEP, 3) as driver:  # mha, while q-mqa waits to be scored on the new text
        driver.kill()
    project.run(variants="mqa")
    assert project.cli("remove", "old", "--yes").status == 0
    assert "nothing to free" in project.cli("prune", "--yes").err
    assert "checkpoint at step 2" in project.run().err
    assert project.select("SELECT weights FROM results WHERE variant = 'q-mqa'") == [str(trained)]


@pytest.mark.parametrize("command", [("prune", "--history"), ("remove", "small")], ids=" ".join)
def test_if_it_is_killed_no_row_names_a_deleted_file_and_prune_frees_the_rest(project, command):
    project.run()
    project.run(variants="mqa")
    with paused(*command, "--yes", *project.flags, before=DELETE, nth=2) as cleaner:
        cleaner.kill()
    assert len(project.files()) == 2
    assert project.weights("results_history") < project.files()
    project.cli("prune", "--yes")
    assert project.files() == project.weights("results_history")

"""Stores that share a storage lose nothing to each other."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.project import STEP, Project
from tests.suites import cli

pytestmark = pytest.mark.workflows


@pytest.fixture
def stores(tmp_path, new_store):
    return Project(tmp_path, new_store()), Project(tmp_path, new_store())


def test_weights_stay_until_the_last_store_gives_them_up(stores):
    ours, theirs = stores
    ours.run(), theirs.run()
    ours.run(variants="mha")
    assert ours.cli("prune", "--history", "--yes").status == 0
    assert "still needs 2" in ours.cli("remove", "small", "--yes").err
    assert (len(theirs.files()), theirs.files()) == (2, theirs.weights())
    theirs.cli("remove", "small", "--yes")
    assert theirs.files() == set()


def test_the_checkpoint_of_another_store_s_running_job_stays(stores):
    ours, theirs = stores
    with theirs.running(STEP, 3, variants="mha") as driver:
        (checkpoint,) = theirs.files()
        ours.run(variants="mha")
        for command in (("prune",), ("remove", "small"), ("prune", "--history")):
            assert (ours.cli(*command, "--yes").status, checkpoint.exists()) == (0, True)
        assert driver.finish().status == 0
    assert (len(theirs.files()), theirs.files()) == (1, theirs.weights())


@pytest.mark.parametrize("removed", [0, 1], ids=["original", "import"])
def test_an_import_and_its_original_keep_each_other_s_weights(stores, tmp_path, removed):
    stores[0].run(variants="mha")
    cli("export", tmp_path / "e.db", "--db", stores[0].db)
    cli("import", tmp_path / "e.db", "--db", stores[1].db)
    assert stores[removed].cli("remove", "small", "--yes").status == 0
    assert (len(stores[0].files()), stores[0].files()) == (1, stores[1 - removed].weights())


def test_a_copy_is_another_store_but_a_store_under_another_name_is_not(stores, postgres):
    original, copy = stores
    original.run(variants="mha")
    if "://" in original.db:
        old, new = (each.db.rpartition("/")[2] for each in stores)
        postgres.execute(server := postgres.url("postgres"), f"DROP DATABASE {new}")
        postgres.execute(server, f"CREATE DATABASE {new} TEMPLATE {old}")
        renamed = original.db.replace("127.0.0.1", "localhost")
    else:
        with closing(sqlite3.connect(original.db)) as db, closing(sqlite3.connect(copy.db)) as to:
            db.backup(to)
        renamed = shutil.move(original.db, f"{original.db}.moved")
    assert (copy.cli("remove", "small", "--yes").status, len(copy.files())) == (0, 1)
    Project(original.folder, renamed).cli("remove", "small", "--yes")
    assert copy.files() == set()


def test_files_from_before_the_lists_stay_until_the_user_says_that_no_store_needs_them(tmp_path):
    project = Project(tmp_path, tmp_path / "r.db")
    project.run(variants="mha")
    shutil.rmtree(project.storage / "stores")
    earlier = project.storage / "stores" / "earlier.txt"
    assert f"delete {earlier}," in project.cli("remove", "small", "--yes").err
    assert len(project.files()) == 1
    earlier.unlink()
    project.cli("prune", "--yes")
    assert project.files() == set()


def test_such_files_belong_to_the_store_beside_which_they_lie(tmp_path):
    project = Project(tmp_path, tmp_path / "r.db")
    cli("run", project.suite(variants="mha"), "--in-process", "--db", project.db)
    shutil.rmtree(tmp_path / "r.db.storage" / "stores")
    assert "Freed 1 file" in cli("remove", "small", "--yes", "--db", project.db).err

"""Trainings of format 0002 are run again if the store shows the sign of mixed-up kernels."""

import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.suites import cli, rows_of

RELEASED = Path(__file__).parents[2] / "released"
ORDINARY_RATE = "UPDATE runs SET lr = 0.01 WHERE lr > 1"  # at which those runs now have diverged


@pytest.mark.parametrize(
    ("folder", "changes", "reopened"),
    [
        ("format_0002", "", False),
        ("format_0002", ORDINARY_RATE, True),
        ("format_0002", f"{ORDINARY_RATE}; UPDATE jobs SET device_name = 'Intel Xeon'", False),
        ("format_0003", ORDINARY_RATE, False),
    ],
)
def test_only_exposed_trainings_beside_an_infinite_gradient_are_run_again(
    tmp_path, folder, changes, reopened
):
    found = migrated(tmp_path, folder, changes)
    assert found == ({("pending", 1)} if reopened else {("done", 0), ("diverged", 1)})


def test_a_long_training_that_finished_keeps_its_result(tmp_path):
    long = "UPDATE jobs SET spec = json_set(spec, '$.recipe.steps', 500) WHERE kind = 'train'"
    found = migrated(tmp_path, "format_0002", f"{ORDINARY_RATE}; {long}")
    assert found == {("done", 0), ("pending", 1)}


def migrated(tmp_path, folder, changes):
    db = tmp_path / "r.db"
    db.write_bytes(lzma.decompress((RELEASED / folder / "store.db.xz").read_bytes()))
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript(changes)
    assert cli("migrate", "--db", db).status == 0
    return set(rows_of(db, "SELECT DISTINCT status, loss IS NULL FROM results"))

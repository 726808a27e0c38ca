"""The view `comparisons` equals `qkvbench.compare` after each kind of change, on both stores."""

import json
import lzma
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pytest
from scipy import stats
from sqlalchemy import text

import qkvbench
from orchestrator.driver.launch import local_plan
from orchestrator.driver.options import Options
from orchestrator.driver.rounds import Rounds
from orchestrator.driver.saving import save_plan
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store import comparisons, writer
from orchestrator.store.connection import StoreDownError, locate
from orchestrator.store.example import example_store
from orchestrator.store.reader import Reader
from orchestrator.store.schema import exclusive_transaction, migrate
from orchestrator.store.writer import JobUpdate, Writer
from orchestrator.suite.loading import load_suite
from qkvbench.output.results import read_comparisons, result_records
from tests.servers import PASSWORD
from tests.suites import DECODE, cli, rows_of, write_suite
from workers.spec.events import FAILURES, Finished, RunResult, Started

RELEASES = sorted((Path(__file__).parents[2] / "released").glob("format_*"))


def viewed(db):
    """Return the view as a plain client reads it, after checking it against `compare`."""
    connect = psycopg.connect if "://" in str(db) else sqlite3.connect
    with closing(connect(str(db))) as connection:
        cursor = connection.execute("SELECT * FROM comparisons")
        names = [each[0] for each in cursor.description]
        rows = [dict(zip(names, row, strict=True)) for row in cursor]
    reader = Reader(str(db))
    expected = result_records(read_comparisons(reader, reader.suites()))
    assert [list(row.items()) for row in rows] == [list(row.items()) for row in expected]
    return rows


def planned(db, folder, **keys):
    """Store a suite's plan, and return its runs' ids by variant and seed."""
    file = load_suite(write_suite(folder, **keys))
    plan = local_plan(file, resolve_entries(file))
    migrate(store := locate(db))
    with exclusive_transaction(store) as connection:
        save_plan(connection, plan)
    return {(run.entry.variant, run.job.seed): run.job.id for run in plan.runs}


def ending(job, attempt, loss):
    result = RunResult(validation_loss=loss, loss=loss)
    end = Finished("done", result) if loss else Finished("failed", error="planted")
    return [JobUpdate(job, attempt, events=[Started("cpu", "any", {}), end])]


def finish(db, ids, losses):
    store = Writer(locate(db))
    for key, loss in losses.items():
        assert store.record(ending(ids[key], store.claim(ids[key]), loss)) == []
    store.disconnect()


LOSSES = {("mha", 0): 2.0, ("mha", 1): 2.2, ("q-mqa", 0): 2.5, ("q-mqa", 1): 2.71}


def test_it_follows_shared_jobs_new_plans_retries_and_removals(new_store, tmp_path):
    ids = planned(db := new_store(), tmp_path)
    planned(db, tmp_path, name="other", variants="[q-mqa, mha]")
    assert {row["notes"] for row in viewed(db)} == {"2 of 2 pending"}
    finish(db, ids, LOSSES | {("q-mqa", 1): None})
    assert [row["verdict"] for row in viewed(db)] == ["baseline", "one seed"] * 2
    (store := Writer(locate(db))).reopen(ids.values(), FAILURES)
    assert viewed(db)[3]["notes"] == "1 of 2 pending"
    store.claim(ids["q-mqa", 1])  # a killed driver leaves it so
    viewed(db)
    store.release()
    store.disconnect()
    viewed(db)
    finish(db, ids, {("q-mqa", 1): 2.71})
    rows = viewed(db)
    assert [row["verdict"] for row in rows] == ["baseline", "better", "baseline", "worse"]
    nats = stats.ttest_rel([2.5, 2.71], [2.0, 2.2]).confidence_interval()
    ends = [1 + rows[3][end] / 100 for end in ("change_low", "change_high")]
    assert ends == pytest.approx([2.718281828**each for each in nats])

    planned(db, tmp_path, baseline="q-mqa")
    assert {row["baseline"] for row in viewed(db)} == {"q-mqa"}
    planned(db, tmp_path, variants="[mha]")
    assert len(viewed(db)) == 3
    for command in (["prune", "--history"], ["remove", "small"]):
        assert cli(*command, "--yes", "--db", db).status == 0
        rows = viewed(db)
    assert [row["suite"] for row in rows] == ["other"] * 2
    planned(db, tmp_path, name="other", tasks="none")
    assert viewed(db) == []


@pytest.mark.slow
def test_it_is_right_after_every_write_of_a_search_and_its_timings(tmp_path, monkeypatch):
    db, seen = tmp_path / "r.db", []

    def checking(real):
        def call(*arguments):
            seen.append(viewed(db))
            result = real(*arguments)
            seen.append(viewed(db))
            return result

        return call

    monkeypatch.setattr(Writer, "record", checking(Writer.record))
    keys = {"seeds": "{within: 0.001, max: 4}", "decode": DECODE}
    run = "run", write_suite(tmp_path, **keys), "--in-process", "--db", db
    assert cli(*run).status == 0
    assert {rows[1]["seeds"] for rows in seen} == {0, 1, 2, 3, 4}
    seen.clear()
    assert cli(*run, "--retime").status == 0
    speeds = [rows[0]["decode_tokens_per_second"] for rows in seen]
    assert None in speeds
    assert None not in (speeds[0], speeds[-1])


def test_two_drivers_that_end_jobs_at_once_see_each_other_s_results(
    postgres, tmp_path, monkeypatch
):
    ids = planned(db := postgres.new_database(), tmp_path)
    both = threading.Barrier(2)

    def refresh(*arguments):
        comparisons.refresh(*arguments)
        with suppress(threading.BrokenBarrierError):
            both.wait(0.5)  # neither commits before the other has compared, unless that one waits

    monkeypatch.setattr(writer, "refresh", refresh)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seed: finish(db, ids, {("mha", seed): 2.0}), (0, 1)))
    assert viewed(db)[0]["seeds"] == 2


def test_a_driver_that_is_suspended_while_planning_does_not_hold_up_another_s_results(
    postgres, tmp_path, monkeypatch
):
    ids = planned(db := postgres.new_database(), tmp_path)
    file = load_suite(tmp_path / "suite.yaml")
    silent, stored = Writer(locate(db)), []
    silent.lease_seconds = 0.2
    other = threading.Thread(target=finish, args=[db, ids, {("mha", 0): 2.0}])

    def suspended(*_):
        other.start()
        other.join(15)
        stored.append(not other.is_alive())

    monkeypatch.setattr(silent, "enter", suspended)
    rounds = Rounds(local_plan(file, resolve_entries(file)), silent, Options(db, None, None), print)
    with suppress(StoreDownError):
        rounds.advance()
    other.join()
    assert stored == [True]


def test_an_import_completes_a_suite_that_the_export_lacks(new_store, tmp_path):
    finish(theirs := new_store(), planned(theirs, tmp_path), LOSSES)
    planned(ours := new_store(), tmp_path, name="ours")
    assert cli("export", tmp_path / "e.db", "--db", theirs).status == 0
    assert viewed(tmp_path / "e.db") == viewed(theirs)
    assert cli("import", tmp_path / "e.db", "--db", ours).status == 0
    assert [row["seeds"] for row in viewed(ours)] == [2] * 4


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_store_gets_it_by_migration_or_by_import_if_read_only(
    release, tmp_path, postgres
):
    stored = lzma.decompress((release / "store.db.xz").read_bytes())
    (old := tmp_path / "old.db").write_bytes(stored)
    old.chmod(0o444)
    assert "`qkvbench import`" in cli("query", "SELECT 1", "--db", old).err
    assert cli("import", old, "--db", db := postgres.new_database()).status == 0
    assert old.read_bytes() == stored
    old.chmod(0o644)
    assert cli("migrate", "--db", old).status == 0
    assert len(viewed(old)) == len(viewed(db)) > 10
    assert cli("export", tmp_path / "slim.db", "--slim", "--db", old).status == 0
    viewed(tmp_path / "slim.db")


def test_the_example_has_it_with_the_columns_of_compare():
    frame, rows = qkvbench.compare(db=example_store()), viewed(example_store())
    assert (len(rows), list(rows[0])) == (len(frame), list(frame))


def test_psql_reads_it_with_a_role_that_may_only_select(postgres, tmp_path):
    finish(db := postgres.new_database(), planned(db, tmp_path), LOSSES)
    postgres.execute(
        db, f"CREATE ROLE author LOGIN PASSWORD '{PASSWORD}'; GRANT SELECT ON comparisons TO author"
    )
    assert cli("migrate", "--db", db).status == 0  # it keeps the grant
    sql = "SELECT json_agg(c) FROM comparisons c"
    command = [postgres.programs / "psql", "-XAtc", sql, db.replace("owner", "author")]
    assert json.loads(subprocess.check_output(command)) == viewed(db)


def test_a_fault_in_a_statistic_costs_no_result_and_migrate_mends_the_view(tmp_path, monkeypatch):
    ids = planned(db := str(tmp_path / "r.db"), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(comparisons, "compare", lambda *_: 1 / 0)
        with pytest.warns(UserWarning, match="lacks small, text, tiny"):
            finish(db, ids, LOSSES)
    assert rows_of(db, "SELECT COUNT(loss) FROM results") == [4]
    assert rows_of(db, "SELECT * FROM comparisons") == []
    assert cli("migrate", "--db", db).status == 0
    assert len(viewed(db)) == 2


def test_an_outage_while_comparing_is_an_outage_and_the_write_can_be_repeated(
    postgres, tmp_path, monkeypatch
):
    job = planned(db := postgres.new_database(), tmp_path)["mha", 0]
    store, real = Writer(locate(db)), Reader.runs
    updates = ending(job, store.claim(job), 2.0)

    def cut_off(reader, *arguments, **labels):
        reader.rows(text("SELECT pg_terminate_backend(pg_backend_pid())"))

    monkeypatch.setattr(Reader, "runs", cut_off)
    with pytest.raises(StoreDownError):
        store.record(updates)
    monkeypatch.setattr(Reader, "runs", real)
    assert (viewed(db)[0]["seeds"], store.record(updates), viewed(db)[0]["seeds"]) == (0, [], 1)
    store.disconnect()

import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from orchestrator.store.connection import REVISIONS, VERSION_TABLE, open_for_reading
from orchestrator.store.query import run_query
from orchestrator.store.schema import migration_config
from orchestrator.store.tables import metadata
from tests.suites import cli, run_here, select
from workers.errors import InputError

PROMISED = {
    "results": "suite run_id variant task scale seed lr status error comparison_id selected device "
    "dtype train_tokens parameters validation_loss loss perplexity bits_per_byte accuracy bleu "
    "scored_tokens cache_bytes_per_token cache_bytes state_bytes train_tokens_per_second",
    "decode_results": "suite round_id variant scale vocab device dtype threads kernel context "
    "batch status tokens_per_second spread step_seconds_p50 step_seconds_p95 "
    "prefill_tokens_per_second first_token_seconds cache_bytes peak_bytes roofline_fraction bound",
}


@pytest.fixture
def db(tmp_path):
    assert run_here(tmp_path, seeds="0").status == 0
    return str(tmp_path / "r.db")


def execute(path, *statements):
    with closing(sqlite3.connect(path)) as connection, connection:
        for statement in statements:
            connection.execute(statement)


def test_the_migrations_build_the_tables_that_the_code_uses(db):
    with open_for_reading(db).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
    scripts = ScriptDirectory.from_config(migration_config()).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == REVISIONS


@pytest.mark.parametrize("view", PROMISED)
def test_the_views_have_the_promised_columns(db, view):
    names = PROMISED[view].split()
    assert run_query(f"sqlite:///{db}", f"SELECT * FROM {view}")[0][: len(names)] == names


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM curve_points",
        "WITH x AS (SELECT 1) UPDATE runs SET loss = 0",
        "DROP VIEW results",
        "CREATE TEMP TABLE t (x)",
        "SELECT 1; DELETE FROM curve_points",
        "ATTACH '{folder}/new.db' AS other",
        "VACUUM INTO '{folder}/new.db'",
        "PRAGMA journal_mode = DELETE",
        "PRAGMA user_version = 7",
        "SELEC 1",
        "",
    ],
)
def test_a_query_cannot_change_anything(db, tmp_path, sql):
    before = (tmp_path / "r.db").read_bytes()
    done = cli("query", sql.format(folder=tmp_path), "--db", db)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert (tmp_path / "r.db").read_bytes() == before
    assert not (tmp_path / "new.db").exists()
    assert select(tmp_path, "SELECT COUNT(*) FROM curve_points") == [8]


def test_a_query_may_describe_and_unpack(db):
    assert run_query(db, "PRAGMA table_info(results)")[1][0][1] == "suite"
    assert run_query(db, "SELECT value FROM json_each('[7]')")[1] == [(7,)]


def test_an_endless_or_enormous_query_is_stopped(db):
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT {} FROM n"
    with pytest.raises(InputError, match="stopped after"):
        run_query(db, endless.format("COUNT(*)"), max_seconds=0.05)
    with pytest.raises(InputError, match="limit of 100 rows"):
        run_query(db, endless.format("x"), max_rows=100)


@pytest.mark.parametrize("kind", ["text", "foreign", "newer"])
def test_a_database_that_is_not_ours_is_refused_untouched(tmp_path, kind):
    path = tmp_path / "r.db"
    if kind == "text":
        path.write_text("my notes\n" * 200)
    elif kind == "foreign":
        execute(path, "CREATE TABLE jobs (id)")
    else:
        execute(path, f"CREATE TABLE {VERSION_TABLE} AS SELECT '9999' AS version_num")
    before = path.read_bytes()
    readers = (["results"], ["query", "SELECT 1"], ["dashboard"], ["plan", tmp_path / "suite.yaml"])
    for done in (run_here(tmp_path), *(cli(*command, "--db", path) for command in readers)):
        assert done.status == 2
        assert (
            f"{path}: {'written by a newer' if kind == 'newer' else 'not a qkvbench'}" in done.err
        )
    assert path.read_bytes() == before
    assert list(tmp_path.glob("r.db*")) == [path]


def test_reading_a_missing_store_makes_none(tmp_path):
    assert "no results yet" in cli("results", "--db", tmp_path / "r.db").err
    assert not list(tmp_path.iterdir())


def test_a_password_in_an_unsupported_url_is_not_echoed():
    done = cli("results", "--db", "postgresql://me:secret@127.0.0.1/results")
    assert done.status == 2
    assert "secret" not in done.err


def test_an_open_reader_does_not_block_a_run(db, tmp_path):
    with closing(sqlite3.connect(db)) as reader:
        reader.execute("SELECT * FROM curve_points").fetchone()
        assert "Ran 2 of 4" in run_here(tmp_path).err

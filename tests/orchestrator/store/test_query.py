import itertools
import sqlite3
from contextlib import closing

import pytest

import qkvbench
from orchestrator.store.query import run_query
from tests.servers import PASSWORD
from tests.suites import cli, rows_of, run_here
from workers.errors import InputError

WRITES = (
    "DELETE FROM curve_points",
    "WITH x AS (SELECT 1) UPDATE runs SET loss = 0",
    "WITH x AS (DELETE FROM curve_points RETURNING 1) SELECT * FROM x",
    "DROP VIEW results",
    "CREATE TEMP TABLE t (x int)",
    "SELECT 1; DELETE FROM curve_points",
    "SELECT 1; COMMIT; BEGIN READ WRITE; DELETE FROM curve_points; COMMIT",
    "SELECT * INTO copied FROM runs",
    "SELECT nextval('plans_id_seq')",
    "ATTACH '{folder}/new.db' AS other",
    "VACUUM INTO '{folder}/new.db'",
    "PRAGMA journal_mode = DELETE",
    "PRAGMA user_version = 7",
    "delete from results -- a view",
    "/* first */ INSERT INTO nowhere VALUES (1)",
    "ALTER TABLE runs DROP COLUMN loss",
)
NO_WRITES = "SELEC 1", "", "SELECT 'x; DELETE' FROM nowhere -- into", "SELECT 1) AS a, (SELECT 2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert run_here(folder, seeds="0").status == 0
    return folder


@pytest.fixture
def db(folder, new_store):
    db = new_store()
    assert cli("import", folder / "r.db", "--db", db).status == 0
    return db


def test_a_query_cannot_change_anything(db, tmp_path):
    only_on_one = "nextval" if "://" not in db else "PRAGMA"  # to the other, they mean nothing
    for sql in (*WRITES, *NO_WRITES):
        done = cli("query", sql.format(folder=tmp_path), "--db", db)
        assert (done.status, done.err.count("\n")) == (2, 1), sql
        assert ("only reads" in done.err) == (sql in WRITES and only_on_one not in sql), sql
    assert not list(tmp_path.iterdir())
    assert rows_of(db, "SELECT COUNT(*) FROM curve_points") == [8]
    assert rows_of(db, "SELECT COUNT(*) FROM results WHERE loss > 0 AND task LIKE 't%'") == [2]


def test_a_query_may_describe_and_unpack(folder):
    db = f"sqlite:///{folder}/r.db"
    assert run_query(db, "PRAGMA table_info(results)")[1][0][1] == "suite"
    assert run_query(db, "SELECT value FROM json_each('[7]')")[1] == [(7,)]


@pytest.mark.parametrize(
    "sql",
    [
        """SELECT * FROM results WHERE "varient" = 'mha'""",
        'SELECT "varient" FROM results',
        'SELECT loss FROM results ORDER BY "varient"',
        'SELECT COUNT(*) FROM results GROUP BY"varient";',
        """WITH t AS (SELECT 'it''s' AS x) -- it's\nSELECT x /* ' */ FROM t WHERE x = "varient\"""",
        'EXPLAIN QUERY PLAN SELECT "varient" FROM results',
    ],
)
def test_an_unknown_name_in_double_quotes_is_an_error(folder, sql):
    done = cli("query", sql, "--db", folder / "r.db")
    assert (done.status, "no such column: varient" in done.err) == (2, True), done.err
    with pytest.raises(InputError, match="single quotes"):
        qkvbench.query(sql, db=folder / "r.db")


@pytest.mark.parametrize(
    "sql",
    [
        """SELECT "variant", AVG("r"."loss") FROM "results" "r" WHERE "task" = 'text' GROUP BY 1""",
        """SELECT 1 AS "a ""b"" `c` 'd", '"e"' AS [f"], 2 AS `g"` ORDER BY "a ""b"" `c` 'd\"""",
        """-- "x"\n/* "y" */ SELECT '{"a": 1}' ->> '$."a"' AS "ü%:a" -- "z""",
        'PRAGMA table_info("results")',
    ],
)
def test_known_names_in_double_quotes_give_what_sqlite_gives(folder, sql):
    with closing(sqlite3.connect(folder / "r.db")) as connection:
        cursor = connection.execute(sql)
        expected = [each[0] for each in cursor.description], cursor.fetchall()
    assert run_query(str(folder / "r.db"), sql) == expected


def test_an_endless_or_enormous_query_is_stopped(db):
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT {} FROM n"
    with pytest.raises(InputError, match="stopped after"):
        run_query(db, endless.format("COUNT(*)"), max_seconds=0.05, trusted=True)
    with pytest.raises(InputError, match="limit of 100 rows"):
        run_query(db, endless.format("x"), max_rows=100, trusted=True)


def test_a_wide_result_stops_at_its_limit_before_the_rest_is_read(db):
    text = "repeat('x', {})" if "://" in db else "hex(zeroblob({} / 2))"
    wide = f"WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT {text} FROM n"
    with pytest.raises(InputError, match="the result is over 1 MiB"):
        run_query(db, wide.format(10**5), trusted=True, max_bytes=2**20)
    with pytest.raises(InputError, match=r"a row is over 16 MiB|too big"):
        run_query(db, wide.format(2**24 + 2) + " LIMIT 3", trusted=True)


def test_the_time_to_read_rows_counts_towards_the_limit(db, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr("orchestrator.store.query.monotonic", lambda: next(clock))
    with pytest.raises(InputError, match="stopped after 20 s"):
        run_query(db, "SELECT * FROM curve_points a, curve_points b", 20, trusted=True)


def test_both_kinds_keep_the_order_names_and_nulls_of_any_statement(db):
    values = "SELECT 2 AS a UNION ALL SELECT 3 UNION ALL SELECT 1"
    for end in ("", " -- a; comment", " ;\n /* done */ -- ;"):
        sql = f"SELECT a, NULL AS a, '%s {{}};--' AS whole FROM ({values}) t ORDER BY 1 DESC{end}"
        rows = [(a, None, "%s {};--") for a in (3, 2, 1)]
        assert run_query(db, sql, trusted=True) == (["a", "a", "whole"], rows)


def test_visitors_may_query_only_through_a_role_that_cannot_read_files(folder, postgres):
    cli("import", folder / "r.db", "--db", db := postgres.new_database())
    with pytest.raises(InputError, match="may only SELECT"):
        run_query(db, "SELECT 1")
    postgres.execute(
        db,
        f"CREATE ROLE visitor LOGIN PASSWORD '{PASSWORD}';"
        "GRANT SELECT ON ALL TABLES IN SCHEMA public TO visitor",
    )
    visitor = db.replace("owner", "visitor")
    assert run_query(visitor, "SELECT COUNT(*) FROM results")[1] == [(2,)]
    assert cli("results", "--db", visitor).out == cli("results", "--db", folder / "r.db").out


def test_an_open_reader_does_not_block_a_run(folder, tmp_path):
    cli("import", folder / "r.db", "--db", tmp_path / "r.db")
    with closing(sqlite3.connect(tmp_path / "r.db")) as reader:
        reader.execute("SELECT * FROM curve_points").fetchone()
        assert "Ran 2 of 4" in run_here(tmp_path).err

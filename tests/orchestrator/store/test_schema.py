"""Formats and migrations, on both kinds of store."""

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

from orchestrator.store.connection import REVISIONS, VERSION_TABLE, locate, open_for_reading
from orchestrator.store.query import run_query
from orchestrator.store.schema import exclusive_transaction, migration_config
from orchestrator.store.tables import metadata
from tests.orchestrator.store.first_format import create_tables
from tests.suites import cli, rows_of, write_suite

PROMISED = {
    "results": "suite run_id variant task scale seed lr status error comparison_id selected device "
    "dtype train_tokens parameters validation_loss loss perplexity bits_per_byte accuracy bleu "
    "scored_tokens cache_bytes_per_token cache_bytes state_bytes train_tokens_per_second",
    "decode_results": "suite round_id variant scale vocab device dtype threads kernel context "
    "batch status tokens_per_second spread step_seconds_p50 step_seconds_p95 "
    "prefill_tokens_per_second first_token_seconds cache_bytes peak_bytes roofline_fraction bound",
}
FIRST_FORMAT = (
    "INSERT INTO jobs (id, kind, status, device, dtype, spec) "
    "VALUES ('j', 'train', 'done', 'cpu', 'float32', '{}')",
    "INSERT INTO runs (id, lr, seed, context, vocab, train_tokens, parameters, macs, cache_bytes, "
    "cache_bytes_per_token, cache_read_bytes, state_bytes, cache_layout, loss) "
    "VALUES ('j', 0.5, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, '{}', 2.5)",
    "INSERT INTO plans (suite, digest, baseline, settings, created_at) "
    "VALUES ('old', 'd', 'mha', '{}', '2026-01-01 00:00:00')",
    "INSERT INTO planned_runs VALUES (1, 0, 'j', 'mha', 'text', 'tiny', 'c')",
)


def of_the_first_format(db):
    with exclusive_transaction(locate(db)) as connection:
        create_tables(Operations(MigrationContext.configure(connection)))
        command.stamp(migration_config(connection), REVISIONS[0])
        for statement in FIRST_FORMAT:
            connection.exec_driver_sql(statement)
    return db


def test_the_migrations_build_the_tables_that_the_code_uses_and_the_promised_views(new_store):
    db = of_the_first_format(new_store())
    assert cli("migrate", "--db", db).status == 0
    with open_for_reading(db).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
    scripts = ScriptDirectory.from_config(migration_config()).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == REVISIONS
    for view, names in PROMISED.items():
        found = run_query(db, f"SELECT * FROM {view}", trusted=True)[0]
        assert found[: len(names.split())] == names.split()


@pytest.mark.parametrize("writer", ["migrate", "run"])
def test_a_reader_names_the_command_that_migrates_and_a_writer_does_it(new_store, tmp_path, writer):
    db = of_the_first_format(new_store())
    assert "`qkvbench migrate`" in cli("results", "--db", db).err
    run = [write_suite(tmp_path, tasks="none"), "--in-process"] if writer == "run" else []
    assert cli(writer, *run, "--db", db).status == 0
    (after,) = cli("query", "SELECT * FROM results", "--db", db, "--format", "json").rows()
    names = "suite", "lr", "cache_bytes", "loss", "task_kind", "train_context"
    assert [after[name] for name in names] == ["old", 0.5, 6, 2.5, "language", 1]


@pytest.mark.parametrize(
    ("table", "words"), [("jobs", "not a qkvbench"), (VERSION_TABLE, "written by a newer")]
)
def test_a_foreign_or_newer_database_is_refused_untouched(new_store, tmp_path, table, words):
    store = locate(db := new_store())
    with exclusive_transaction(store) as connection:
        connection.exec_driver_sql(f"CREATE TABLE {table} AS SELECT '9999' AS version_num")
    before, suite = store.path and store.path.read_bytes(), write_suite(tmp_path)
    readers = ["results"], ["query", "SELECT 1"], ["dashboard"], ["export", tmp_path / "e"]
    for each in (*readers, ["plan", suite], ["run", suite, "--in-process"], ["migrate"]):
        done = cli(*each, "--db", db)
        assert done.status == 2
        assert f"{store}: {words}" in done.err
        assert "s3cret" not in done.err
    assert (store.path and store.path.read_bytes()) == before
    with exclusive_transaction(store) as connection:
        assert inspect(connection).get_table_names() == [table]


def test_reading_a_missing_store_makes_none(tmp_path):
    assert "no results yet" in cli("results", "--db", tmp_path / "r.db").err
    assert not list(tmp_path.iterdir())


def test_no_mistake_in_a_url_echoes_its_password(postgres):
    good, there = postgres.url("postgres"), f"127.0.0.1:{postgres.port}"
    for url in (
        postgres.url("absent"),
        good.replace("%40", "@"),
        good.replace("ss@", "ss-wrong@"),
        good.replace("postgresql", "mysql"),
        good.replace("://", ":/"),
        f"postgresql://{there}/postgres?user=owner&password=s3cret",
        f"host=127.0.0.1 port={postgres.port} password=s3cret",
    ):
        done = cli("results", "--db", url)
        assert (done.status, done.err.count("\n")) == (2, 1)
        assert "s3cret" not in done.err


def test_a_migration_reopens_the_training_of_mixed_up_kernels_on_either_kind_of_store(new_store):
    db = of_the_first_format(new_store())
    sign = "status = 'diverged', device_name = 'AMD EPYC', error = 'and the gradient inf by step 9'"
    with exclusive_transaction(locate(db)) as connection:
        connection.exec_driver_sql(f"UPDATE jobs SET {sign}")
    assert cli("migrate", "--db", db).status == 0
    assert rows_of(db, "SELECT status, loss FROM results") == [("pending", None)]

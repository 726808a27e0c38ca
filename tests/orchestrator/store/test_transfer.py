import lzma
import platform
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from subprocess import PIPE

import pytest
from sqlalchemy import select

from orchestrator.store.connection import locate, open_for_reading
from orchestrator.store.tables import jobs, metadata, timed_cells
from tests.gate import EXAMPLE
from tests.released_models import make_model
from tests.suites import DECODE, cli, rows_of, run_here, write_suite
from tests.support import prose

pytestmark = pytest.mark.workflows


def everything(db):
    with open_for_reading(str(db)).connect() as connection:
        return {
            name: connection.execute(select(table).order_by(*table.primary_key)).all()
            for name, table in metadata.tables.items()
            if name not in ("drivers", "former_folders", "origin")  # these stay in their store
        }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    assert run_here(folder, decode=DECODE).status == 0
    assert cli("export", folder / "e.db.xz", "--db", folder / "r.db").status == 0
    return folder


def run(tmp_path, db, **keys):
    done = cli("run", write_suite(tmp_path, **keys), "--in-process", "--db", db)
    assert done.status == 0, done.err
    return done


def test_a_round_trip_changes_nothing_and_a_second_import_adds_nothing(folder, new_store, tmp_path):
    db, original = new_store(), everything(folder / "r.db")
    assert [name for name, rows in original.items() if not rows] == ["run_scores"]
    assert "New jobs: 5, with a result: 5" in cli("import", folder / "e.db.xz", "--db", db).err
    assert (
        "New jobs: 0, with a result: 0. New plans: 0"
        in cli("import", folder / "r.db", "--db", db).err
    )
    assert cli("export", tmp_path / "back.db", "--db", db).status == 0
    assert everything(tmp_path / "back.db") == original
    assert b"s3cret" not in (tmp_path / "back.db").read_bytes()
    for flags in ([], ["--decode"]):
        assert (
            cli("results", "--db", db, *flags).out
            == cli("results", "--db", folder / "r.db", *flags).out
        )
    assert "Ran 0 of 5" in run(tmp_path, db, decode=DECODE).err


def test_an_import_fills_gaps_but_keeps_results_and_the_newer_plan(folder, new_store, tmp_path):
    db = new_store()
    run(tmp_path, db, seeds="0")
    shown = rows_of(db, "SELECT run_id FROM results")
    with locate(db).engine("rwc").begin() as connection:
        connection.exec_driver_sql("UPDATE runs SET loss = 7")
        connection.exec_driver_sql(f"UPDATE jobs SET status = 'failed' WHERE id = '{shown[1]}'")
    assert "New jobs: 4" in cli("import", folder / "e.db.xz", "--db", db).err
    (theirs,) = rows_of(folder / "r.db", f"SELECT loss FROM runs WHERE id = '{shown[1]}'")
    assert rows_of(db, "SELECT status, loss FROM results") == [("done", 7), ("done", theirs)]
    assert rows_of(db, "SELECT COUNT(*) FROM results_history") == [2 + 4]
    assert rows_of(db, "SELECT COUNT(*) FROM curve_points") == [4 * 4]
    before = everything(db)
    cli("import", folder / "e.db.xz", "--db", db)
    assert everything(db) == before

    cli("export", tmp_path / "newer.db", "--db", db)
    older = tmp_path / "older.db"
    cli("import", folder / "e.db.xz", "--db", older)
    for _ in range(2):
        cli("import", tmp_path / "newer.db", "--db", older)
        assert rows_of(older, "SELECT run_id FROM results") == shown
        assert rows_of(older, "SELECT COUNT(*) FROM plans") == [2]


def test_a_slim_export_of_one_suite_names_no_host_or_path(folder, tmp_path):
    cli("import", folder / "r.db", "--db", db := tmp_path / "r.db")
    run(tmp_path, db, name="other", variants="[mqa]", seeds="5")
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE jobs SET status = 'running', driver = 'x' WHERE kind = 'timing'")
    assert (
        cli("export", slim := tmp_path / "s.db", "--db", db, "--suite", "small", "--slim").status
        == 0
    )
    assert rows_of(slim, "SELECT status, COUNT(*) FROM jobs GROUP BY 1") == [
        ("done", 4),
        ("pending", 1),
    ]
    assert rows_of(slim, "SELECT DISTINCT seed FROM attention_maps JOIN runs ON id = run_id") == [0]
    for private in (str(folder).encode(), b'"host"'):
        assert private in db.read_bytes()
        assert private not in slim.read_bytes()


def test_an_export_replaces_no_file_unasked(folder, tmp_path):
    (file := tmp_path / "notes").write_text("mine")
    assert "--force" in cli("export", file, "--db", folder / "r.db").err
    assert file.read_text() == "mine"
    assert "itself" in cli("export", folder / "r.db", "--force", "--db", folder / "r.db").err
    assert (
        'did you mean "small"'
        in cli("export", tmp_path / "e", "--suite", "smal", "--db", folder / "r.db").err
    )
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("kind", ["cut.xz", "cut.db", "text.db", "text.xz", "empty.db", "absent"])
def test_a_file_that_is_no_whole_export_is_refused_and_no_store_is_made(folder, tmp_path, kind):
    packed = (folder / "e.db.xz").read_bytes()
    contents = {"cut.xz": packed[:-100], "cut.db": lzma.decompress(packed)[:-9000], "empty.db": b""}
    if kind != "absent":
        (tmp_path / kind).write_bytes(contents.get(kind, b"notes\n" * 500))
    done = cli("import", tmp_path / kind, "--db", tmp_path / "r.db")
    assert done.status == 2
    assert done.err.startswith(f"error: {tmp_path / kind}: ")
    assert not (tmp_path / "r.db").exists()


def test_a_slim_export_keeps_no_path_host_or_user_in_any_byte(new_store, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "marisol")
    monkeypatch.setattr(platform, "node", lambda: "rack7.lab.example")
    (home := tmp_path / "marisol" / "my data").mkdir(parents=True)
    make_model(home / "model")
    source = EXAMPLE.read_text().replace("    kind: str", '    table: str = ""\n    kind: str')
    (home / "keys.py").write_text(f"{source}\n# by Marisol\nTABLE = '{home}'\nHALF = 4 / 2\n")
    (home / "marisol.txt").write_text(prose(300)[::-1])
    db = new_store()
    run(
        home,
        db,
        plugins=f"[{home}/keys.py]",
        variants=f"[released, {{name: smeared-keys, table: {home}/t.npy}}]",
        seeds="0",
        scales=f"""{{own: {{layers: 1, width: 32, heads: 4, context: 32, variants: smeared-keys}},
          theirs: {{model: {home}/model, context: 32, variants: released}}}}""",
        tasks=f"{{text: {{corpus: '../../marisol/my data/corpus.txt', test: {home}/marisol.txt}}}}",
        decode=DECODE,
    )
    monkeypatch.setattr(platform, "node", lambda: "laptop")
    frames = f'Traceback (most recent call last):\n  File "{home}/keys.py", line 1, in f'
    error = f"{frames}\nOSError: 10.1.2.3 lacks {home}"
    with locate(db).engine("rwc").begin() as connection:
        timings = jobs.update().filter_by(kind="timing")
        connection.execute(timings.values(status="failed", error=error, provenance=None))
        connection.execute(timed_cells.update().values(status="failed", error=error))
    for name, flags in ("whole.db", []), ("slim.db", ["--slim"]):
        assert cli("export", tmp_path / name, "--db", db, *flags).status == 0
    whole, slim = ((tmp_path / name).read_bytes().lower() for name in ("whole.db", "slim.db"))
    for private in (tmp_path.name.lower(), "my data", "marisol", "rack7", "10.1.2.3"):
        assert (private.encode() in whole, private.encode() in slim) == (True, False), private
    for public in (b"class smearedkeys", b"half = 4 / 2", b"corpus.txt", b"oserror"):
        assert public in slim
    assert cli("results", "--db", tmp_path / "slim.db").status == 0
    losses = "SELECT variant, loss FROM results ORDER BY variant"
    assert rows_of(tmp_path / "slim.db", losses) == rows_of(db, losses)


HELD = """
import sys, orchestrator.store.transfer as transfer, qkvbench.cli
transfer.merge = lambda *_: print("merging", flush=True) or sys.stdin.read()
qkvbench.cli.main()
"""


@pytest.mark.parametrize("command", ["export", "import"])
def test_the_copies_of_a_killed_command_are_cleared_and_those_of_a_live_one_are_not(
    folder, new_store, tmp_path, monkeypatch, command
):
    for name in ("tmp", "out"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    db, export = new_store(), tmp_path / "out" / "e.db"
    assert cli("import", folder / "e.db.xz", "--db", db).status == 0
    file = export if command == "export" else folder / "e.db.xz"
    with subprocess.Popen(
        [sys.executable, "-c", HELD, command, file, "--db", db], stdin=PIPE, stdout=PIPE
    ) as held:
        assert held.stdout.readline() == b"merging\n"
        (copy,) = tmp_path.glob(f"*/*/{command}.db")
        assert cli("export", export, "--db", db).status == 0
        assert copy.exists()
        held.kill()
    assert cli("export", export, "--db", db, "--force").status == 0
    assert list(tmp_path.glob("*/*")) == [export]

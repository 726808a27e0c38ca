"""Record a release's fixtures: `python -m tests.released.record tests/released/format_NNNN`.

Run it at the commit that is released. It writes a store, an export, a checkpoint, the weights that
the checkpoint's job ends with, a tiny random model with the weights of its conversions, and the
rows and public surface that later versions must keep.
"""

import json
import lzma
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from fsspec.implementations.local import LocalFileSystem

from tests.released.surface import VIEWS, describe_surface
from tests.released_models import make_model
from tests.suites import cli
from tests.support import prose

INPUTS = Path(__file__).parent / "inputs"
CHECKPOINT_STEP = 17


def copy_inputs(folder):
    shutil.copytree(INPUTS, folder, dirs_exist_ok=True)
    (folder / "corpus.txt").write_text(prose())


def rows_of_views(db, views=VIEWS):
    query = "SELECT * FROM {}"
    return {v: cli("query", query.format(v), "--db", db, "--format", "json").rows() for v in views}


def _run(suite, db, *flags):
    done = cli("run", suite, "--in-process", "--db", db, *flags)
    assert done.status == 0, done.err


def _record_store(work, target):
    db, sizes = work / "store.db", {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    make_model(work / "model", **sizes)
    shutil.copytree(work / "model", target / "model")
    _run(work / "shrinking.yaml", db, "--storage", work / "storage")
    shutil.copytree(work / "storage", target / "storage")
    _run(work / "search.yaml", db, "--storage", "none")
    _run(work / "suite.yaml", db, "--storage", "none", "--set", "seeds=0")  # an earlier plan
    _run(work / "suite.yaml", db, "--storage", "none")
    assert cli("export", target / "export.db.xz", "--db", db).status == 0
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    (target / "store.db.xz").write_bytes(lzma.compress(db.read_bytes()))
    (target / "views.json.xz").write_bytes(lzma.compress(json.dumps(rows_of_views(db)).encode()))
    surface = describe_surface(db, work / "suite.yaml")
    (target / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


def _record_checkpoint(work, target):
    db, checkpoints, move = work / "interrupted.db", [], LocalFileSystem.mv

    def keep_checkpoint(files, source, destination):
        if "checkpoint" in Path(destination).name:
            checkpoints.append(Path(source).read_bytes())
        move(files, source, destination)

    with patch.object(LocalFileSystem, "mv", keep_checkpoint):
        _run(work / "interrupted.yaml", db)
    (run,) = rows_of_views(db)["results"]
    (target / "checkpoint-cpu.safetensors").write_bytes(checkpoints[CHECKPOINT_STEP - 1])
    shutil.copyfile(run["weights"], target / "weights.safetensors")
    expected = {key: run[key] for key in ("run_id", "validation_loss", "loss")}
    (target / "interrupted.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    with tempfile.TemporaryDirectory() as name, patch("platform.node", lambda: "host"):
        copy_inputs(Path(name))
        _record_store(Path(name), target)
        _record_checkpoint(Path(name), target)

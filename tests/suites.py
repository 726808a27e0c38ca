"""Suite files and command lines for the tests."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

from qkvbench.cli import main
from tests.support import prose

COMMAND = [sys.executable, "-m", "qkvbench"]
SUITE = {
    "name": "small",
    "variants": "[mha, q-mqa]",
    "seeds": "[0, 1]",
    "scales": "{tiny: {layers: 2, width: 32, heads: 4, context: 32}}",
    "tasks": "{text: {kind: language, corpus: corpus.txt}}",
    "train": "{steps: 4, batch: 4, lr: 5e-3}",
    "resources": "{device: cpu}",
}
DECODE = "{contexts: [64], batches: [1, 2], turns: 1}"


def write_suite(folder, **keys):
    """Values are YAML text."""
    if not (folder / "corpus.txt").exists():
        (folder / "corpus.txt").write_text(prose())
    path = folder / "suite.yaml"
    path.write_text("".join(f"{key}: {value}\n" for key, value in (SUITE | keys).items()), "utf-8")
    return path


@dataclass
class Done:
    status: int
    out: str
    err: str

    def rows(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def cli(*arguments):
    """The command line, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", ["qkvbench", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            return Done(stop.code, out.getvalue(), err.getvalue())
    raise AssertionError("the command line always exits")


def spawned(*arguments, prefix=(), **options):
    """The command line, in a process of its own."""
    command = [*prefix, *COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    return Done(done.returncode, done.stdout, done.stderr)


def run_here(folder, *flags, **keys):
    return cli("run", write_suite(folder, **keys), "--in-process", "--db", folder / "r.db", *flags)


def select(folder, sql):
    return rows_of(folder / "r.db", sql)


def rows_of(db, sql):
    rows = cli("query", sql, "--db", db, "--format", "json").rows()
    return [tuple(row.values()) if len(row) > 1 else next(iter(row.values())) for row in rows]

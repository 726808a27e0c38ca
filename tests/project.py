"""A user's folder with a small suite, a store and a storage."""

from pathlib import Path

from tests.processes import paused
from tests.suites import cli, rows_of, write_suite
from tests.support import prose

KEYS = {
    "seeds": "0",
    "scales": "{tiny: {layers: 1, width: 16, heads: 2, context: 16}}",
    "tasks": "{text: {corpus: corpus.txt, test: test.txt}}",
    "resources": "{device: cpu, cpus: 1, checkpoint_every: 1e-6}",
}
# Calls before which a driver can be paused.
STEP = "workers.training.trainer.Trainer.step"  # four for each job
CLAIM = "orchestrator.store.writer.Writer.claim"
ROUND = "orchestrator.driver.rounds.Rounds.advance"
LOOK = "orchestrator.store.writer.Writer.look"  # while another driver has its job


class Project:
    def __init__(self, folder, db):
        self.folder, self.db, self.storage = folder, str(db), folder / "storage"
        self.flags = "--db", self.db, "--storage", self.storage
        (folder / "test.txt").write_text(prose(90)[::-1])

    def suite(self, **keys):
        return write_suite(self.folder, **KEYS | keys)

    def cli(self, *arguments):
        return cli(*arguments, *self.flags)

    def run(self, *flags, **keys):
        done = self.cli("run", self.suite(**keys), "--in-process", *flags)
        assert done.status == 0, done.err
        return done

    def running(self, before, nth=1, flags=(), **keys):
        """Run the suite in another process, which pauses before that call."""
        arguments = "run", self.suite(**keys), "--in-process", *self.flags, *flags
        return paused(*arguments, before=before, nth=nth)

    def select(self, sql):
        return rows_of(self.db, sql)

    def files(self):
        """Return the files in the jobs' folders."""
        return {path for path in self.storage.glob("*/*") if path.parent.name != "stores"}

    def weights(self, view="results"):
        return set(map(Path, self.select(f"SELECT weights FROM {view} WHERE weights > ''")))

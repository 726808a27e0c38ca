"""A driver whose jobs report what a test tells them to, through the real planner and writer."""

from contextlib import contextmanager
from itertools import product

from orchestrator.driver.options import Options
from orchestrator.driver.rounds import Rounds
from orchestrator.plan.jobs import make_plan
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store.writer import JobUpdate, open_for_writing
from orchestrator.suite.loading import load_suite
from tests.suites import write_suite
from workers.model.costs import timed_batch
from workers.spec.base import digest
from workers.spec.events import CurvePoint, Finished, RunResult, Started, TimedCell
from workers.spec.jobs import Hardware, Placement

DEVICE_NAMES = {"cpu": "Some CPU", "cuda": "Some GPU"}


class ScriptedDriver:
    def __init__(self, folder, writer):
        self.folder, self.writer, self.ids, self.attempts = folder, writer, {}, {}

    def plan(self, device="cpu", **keys):
        """Store a plan. Its jobs are then named by variant and seed, and by learning rate too."""
        file = load_suite(write_suite(self.folder, **{"resources": f"{{device: {device}}}"} | keys))
        hardware = Hardware(device=device, name=DEVICE_NAMES[device], threads=1, torch="")
        plan = make_plan(file.suite, resolve_entries(file), lambda _: hardware)
        self.rounds = Rounds(plan, self.writer, Options(self.writer.store.url), lambda _: None)
        self.next_round()

    def next_round(self):
        self.rounds.advance()
        for run in self.rounds.plan.runs:
            name = run.entry.variant, run.job.seed
            self.ids[name] = self.ids[*name, run.job.lr] = run.job.id
        self.ids |= {("timing", each.job.memory): each.job.id for each in self.rounds.plan.timings}

    def claim(self, job):
        self.attempts[job] = self.writer.claim(self.ids[job])

    def report(self, job, *events, progress=None):
        update = JobUpdate(self.ids[job], self.attempts[job], progress, list(events))
        assert self.writer.record([update]) == []

    def start(self, job, device="cpu", **placement):
        self.claim(job)
        provenance = {"placement": Placement(device=device, **placement).model_dump()}
        self.report(job, Started(device, DEVICE_NAMES[device], provenance), progress=0.0)

    def finish(self, job, loss=2.0, validation=()):
        """`validation` has the validation loss at steps 10, 20 and so on."""
        points = [
            CurvePoint(step, 3 - step / 100, 1.0, 1e-3, measured)
            for n, value in enumerate(validation)
            for step, measured in ((10 * n + 5, None), (10 * n + 10, value))
        ]
        result = RunResult(
            validation_loss=loss, device_shared=False, loss=loss, accuracy=0.5, scored_tokens=100
        )
        self.report(job, *points, Finished("done", result), progress=1.0)

    def run(self, job, loss=2.0, validation=(), device="cpu", **placement):
        self.start(job, device, **placement)
        self.finish(job, loss, validation)

    def fail(self, job, error, status="failed"):
        self.start(job)
        self.report(job, Finished(status, error=error))

    def fail_timing(self, memory, error):
        """Fail a round as a worker does: its first model's cells, and then the job."""
        job = "timing", memory
        (timed,) = (each.job for each in self.rounds.plan.timings if each.job.id == self.ids[job])
        model = timed.models[0]
        self.start(job)
        cells = [
            TimedCell(digest(model), n, timed_batch(timed, model, n, batch), "failed", error=error)
            for n, batch in product(timed.contexts, timed.batches)
        ]
        self.report(job, *cells, Finished("failed", error=error))


@contextmanager
def scripted_driver(folder, db):
    with open_for_writing(str(db)) as writer:
        yield ScriptedDriver(folder, writer)

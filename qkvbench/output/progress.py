"""A run's progress on standard error: a live bar on a terminal, plain lines elsewhere."""

from collections.abc import Mapping
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from qkvbench.output.formats import printable
from workers.errors import headline
from workers.spec.events import Finished

QUIET_SECONDS = 30  # the longest gap between plain lines
# The time left is shown once either is reached. Before that, start-up and compiling inflate it.
ESTIMATE_FROM_SHARE, ESTIMATE_FROM_SECONDS = 0.1, 300


def _detail(outcome: Finished) -> str:
    if outcome.result and outcome.result.loss is not None:
        return f"loss {outcome.result.loss:.4f}"
    if outcome.details and (scores := outcome.details.run_scores):
        return printable(f"{scores[0].metric} {scores[0].value:.4f}")
    return printable(headline(outcome.error))


class ProgressDisplay:
    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, refresh_per_second=1, transient=True)
        self._task = self._bar.add_task("", total=1.0)

    def note(self, text: str) -> None:
        self._say(printable(text))

    def phase(self, name: str, work: Mapping[str, float]) -> None:
        self._name, self._work, self._total = name, dict(work), sum(work.values())
        self._fractions: dict[str, float] = {}
        self._done, self._finished = 0.0, 0
        self._start = self._last_line = monotonic()
        self._say(f"{name}: {len(work)} {'job' if len(work) == 1 else 'jobs'}")
        self._bar.reset(self._task, description=name)
        if self._console.is_terminal:
            self._bar.start()

    def added(self, work: Mapping[str, float]) -> None:
        before = self._total
        self._work |= work
        self._total += sum(work.values())
        self._done *= before / self._total

    def progress(self, job_id: str, fraction: float) -> None:
        self._advance(job_id, fraction)
        if not self._console.is_terminal and monotonic() - self._last_line > QUIET_SECONDS:
            self._say(f"[{self._status()}] {self._done:.0%}")

    def finished(self, job_id: str, label: str, outcome: Finished) -> None:
        self._finished += 1
        self._advance(job_id, 1.0)
        detail = _detail(outcome)
        self._say(f"[{self._status()}] {label}: {outcome.status}{detail and ', '}{detail}")

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def _advance(self, job_id: str, fraction: float) -> None:
        gained = fraction - self._fractions.get(job_id, 0.0)
        self._fractions[job_id] = fraction
        self._done += gained * self._work[job_id] / self._total
        self._bar.update(self._task, completed=self._done, description=self._status())

    def _status(self) -> str:
        status = f"{self._name} {self._finished}/{len(self._work)}"
        elapsed = monotonic() - self._start
        early = self._done < ESTIMATE_FROM_SHARE and elapsed < ESTIMATE_FROM_SECONDS
        if early or self._done <= 0 or self._finished == len(self._work):
            return status
        left = elapsed * max(0, 1 - self._done) / self._done
        return f"{status}, {timedelta(seconds=round(left))} left"

    def _say(self, line: str) -> None:
        self._last_line = monotonic()
        self._console.print(line)

"""`shrink`, for the command line and Python: it runs rounds until none could change its answer.

Each round follows from the stored results of those before it, so a call that was cut short resumes
to the same jobs. The suite's file is written last, so such a call leaves nothing in the way.
"""

import json
import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.analysis.display import format_bytes
from orchestrator.driver.launch import require_possible, run_suite
from orchestrator.driver.loop import Listener
from orchestrator.driver.options import Options
from orchestrator.driver.outcome import Outcome
from orchestrator.executors.ray.cluster import RayConnection
from orchestrator.shrink.candidates import TITLES, Candidate, read_budget, why_none
from orchestrator.shrink.contest import REPORT, Contest
from orchestrator.shrink.suite import ShrinkSuite
from orchestrator.store.reader import Reader, Run
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.question import Question
from orchestrator.suite.settings import Suite
from orchestrator.suite.writing import suite_text
from workers.data.paths import expand_home
from workers.errors import InputError, located
from workers.spec.events import FAILURES

FAR_TOO_SMALL = 10  # times less than the smallest cache; so low a budget is taken for a slip
HEADER = """# Written by `qkvbench shrink` for {}
# Edit it, and run it with `qkvbench run`. For narrower intervals, widen a task's `windows`.
"""


@dataclass(frozen=True)
class Call:
    """The arguments of `shrink`."""

    model: str
    text: str
    budget: str | None
    max_kl: float | None
    engine: str | None
    context: int | None
    field: str | None
    score: str | None

    @property
    def question(self) -> Question:
        if (self.budget is None) == (self.max_kl is None):
            raise InputError("--budget and --max-kl ask opposite questions; give one of them")
        keys = {"budget": self.budget or "", "max_kl": self.max_kl, "engine": self.engine}
        return Question.parse(keys)

    @property
    def task(self) -> dict[str, Any]:
        keys = {"corpus": self.text, "field": self.field, "score": self.score}
        return {key: value for key, value in keys.items() if value is not None}


def _require_free(path: Path, header: str) -> None:
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif not path.read_text("utf-8", "replace").startswith(header):
            raise InputError(
                f"{path} exists, and holds another suite; run that with `qkvbench run`, delete it, "
                "or name another file with --output"
            )
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name another file with --output") from None


def _budget(suite: ShrinkSuite) -> float:
    """Return the budget in bytes, and refuse a question that needs no run."""
    question, context = suite.question, suite.released.shape.context
    if not suite.offers:
        engines = [question.engine] if question.engine else TITLES
        reasons = "; ".join(f"{TITLES[e]}: {why_none(suite.released, e)}" for e in engines)
        raise InputError(f"there is no smaller cache to offer for this model ({reasons})")
    if question.max_kl:
        return math.inf
    whole = suite.released.cache_layout().stored_bytes(context)
    with located("--budget"):
        if (budget := read_budget(question.budget, whole, suite.offers)) >= whole:
            raise InputError(
                f"the cache already fits, with {format_bytes(whole)} at context {context:,}; "
                "lower the budget, or raise --context"
            )
        if FAR_TOO_SMALL * budget < (least := min(each.cache_bytes for each in suite.offers)):
            raise InputError(
                f"no variant has a cache of only {format_bytes(budget)}, and the smallest has "
                f"{format_bytes(least)}; raise it"
            )
    return budget


def _contests(
    suite: ShrinkSuite, budget: float, results: Mapping[str, dict[str, Run]]
) -> list[Contest]:
    choosing = [stage for task, stage in results.items() if task != REPORT]
    entrants = ([each for each in suite.offers if each.engine == name] for name in TITLES)
    return [Contest(e, choosing, results[REPORT], budget, suite.question.max_kl) for e in entrants]


def run_shrink(call: Call, output: Path, options: Options, listener: Listener) -> Outcome:
    """Run the search. Unless it halts, the outcome's plan has all of its runs and its question."""
    path, header = expand_home(output), HEADER.format(json.dumps(vars(call)))
    suite = ShrinkSuite.open(call.model, call.task, call.context, call.question, path)
    budget = _budget(suite)
    _require_free(path, header)
    require_possible(options)
    suite = suite.with_text(listener.note)
    results: dict[str, dict[str, Run]] = {stage: {} for stage in suite.windows}
    made, ran = list[tuple[str, Candidate]](), 0
    contests = partial(_contests, suite, budget, results)
    with RayConnection() as ray:
        while runs := [run for each in contests() for run in each.next_runs()]:
            file = SuiteFile(path, Suite.parse(suite.keys(runs)))
            outcome = run_suite(file, replace(options, retry_failed=True), listener, ray)
            made, ran = made + runs, ran + outcome.ran
            if outcome.halted:
                return outcome
            for run in Reader(options.db, outcome.plan_id).runs(file.suite.name):
                results.get(run.task, {})[run.variant] = run
        keys = suite.keys(made) | {"shrink": suite.question.model_dump(exclude_defaults=True)}
        outcome = run_suite(SuiteFile(path, Suite.parse(keys)), options, listener, ray)
    refusals = {run.error for each in contests() for run in each.refused.values()}
    failures = {key: error for key, error in outcome.failures.items() if error not in refusals}
    # A candidate that failed may have cut the search short, and the file would keep it so.
    lost = (run for stage in results.values() for run in stage.values() if run.status in FAILURES)
    is_whole = all(run.error in refusals for run in lost)
    if is_whole and not (outcome.has_no_figures or path.exists()):
        try:
            path.write_text(header + suite_text(keys), "utf-8")
            listener.note(f"Wrote the suite to {path}.")
        except OSError as error:
            listener.note(f"warning: the suite was not written to {path}: {error.strerror}")
    return replace(outcome, ran=min(ran, outcome.planned), failures=failures)

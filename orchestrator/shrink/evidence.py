"""Reads the stored runs that an answer of `shrink` rests on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from sqlalchemy import select

from orchestrator.analysis.comparison import VariantResult, compare
from orchestrator.analysis.metrics import Metric
from orchestrator.shrink.candidates import (
    Candidate,
)
from orchestrator.shrink.contest import DECIDE, REPORT, SCREEN
from orchestrator.store.details import cache_layouts, job_record
from orchestrator.store.reader import Reader, Run
from orchestrator.store.tables import plans
from orchestrator.suite.question import Question
from workers.spec.jobs import ReleasedWeights, ScoreJob
from workers.spec.plugin_methods import plugins_in


@dataclass(frozen=True)
class Evidence:
    """The stored runs of one released model that an answer rests on."""

    reader: Reader
    released: ReleasedWeights
    candidates: Sequence[Candidate]
    choosing: Sequence[dict[str, Run]]
    report: Sequence[Run]
    retrieval: Sequence[Run]
    asked: Question | None
    """What `shrink` was asked, if it wrote the suite."""

    @classmethod
    def around(cls, reader: Reader, setting: Run, context: int | None = None) -> Self | None:
        """Read a released model's comparison on a text or, in `shrink`'s suite, all its stages."""
        if not setting.model:
            return None
        ((keys,),) = reader.rows(select(plans.c.settings).filter_by(id=setting.plan_id))
        asked = Question.parse(keys["shrink"]) if keys.get("shrink") else None
        runs = [run for run in reader.runs(setting.suite, setting.plan_id) if run.selected]
        runs = [run for run in runs if run.model == setting.model]
        stages = [[run for run in runs if run.task == task] for task in (SCREEN, DECIDE, REPORT)]
        if not (asked and stages[0]):
            runs = [run for run in runs if run.scale == setting.scale]
            texts = [run for run in runs if run.task_kind == "language"]
            own = [run for run in texts if run.comparison_id == setting.comparison_id]
            stages = [own or [run for run in texts if run.task == texts[0].task]] * 2
        *choosing, report = stages
        records = {run.variant: job_record(reader, run) for run in choosing[0]}
        jobs = {name: ScoreJob.model_validate(each.spec) for name, each in records.items()}
        if not (released := next((job.released for job in jobs.values()), None)):
            return None
        context = context or released.model.shape.context
        plugged = [run for run in choosing[0] if [*plugins_in(jobs[run.variant].model)]]
        layouts = cache_layouts(reader, plugged)
        stored = {run.variant: layouts[run.run_id] for run in plugged}
        return cls(
            reader,
            released,
            [
                Candidate(name, job.model, released.model, context, stored.get(name))
                for name, job in jobs.items()
            ],
            [{run.variant: run for run in stage} for stage in choosing if stage],
            report,
            [run for run in runs if run.task_kind == "retrieval"],
            asked,
        )

    @cached_property
    def whole(self) -> int:
        """The released model's cache at 16 bits."""
        return self.released.model.cache_layout().stored_bytes(self.candidates[0].context)

    def variants_of(self, engine: str) -> list[str]:
        return [each.name for each in self.candidates if each.engine == engine]

    def result(self, runs: Sequence[Run], name: str, metric: Metric) -> VariantResult | None:
        cells = self.reader.cells(runs[0].suite, runs[0].plan_id) if runs else []
        results = (each for own in compare(runs, cells, metric) for each in own.results)
        return next((each for each in results if each.run.variant == name), None)

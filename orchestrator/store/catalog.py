"""The suites, tasks, scales and variants in a store. They are cached until a plan is added."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import func, select

from orchestrator.store.reader import Reader, hardware_name, round_names
from orchestrator.store.tables import jobs, planned_runs, planned_timings, plans, rounds
from orchestrator.suite.settings import split_task_label


@dataclass(frozen=True)
class PlannedSuite:
    """A suite's latest plan."""

    name: str
    plan_id: int
    settings: Mapping[str, Any]
    """The keys that the suite's file set."""
    trained: tuple[tuple[str, str], ...]
    """Each pair of task and scale that has runs."""

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(task for task, _ in self.trained))

    def scales_of(self, task: str) -> list[str]:
        return [scale for own, scale in self.trained if own == task]

    def task_keys(self, task: str) -> Mapping[str, Any]:
        """Return the keys of a task, or those of one of its named tests."""
        tasks = self.settings.get("tasks") or {}
        task, test = split_task_label(tasks, task)
        keys = tasks.get(task) or {}
        return keys | keys["tests"][test] if test else keys

    def data(self, task: str) -> str:
        """Describe a task's data, using the names in the suite."""
        keys = self.task_keys(task)
        match keys.get("kind", "language"):
            case "language":
                return self._language_data(task, keys)
            case "translation":
                return " to ".join(keys["corpus"])
            case "synthetic":
                return f"generated lists of digits, problem {keys['problem']}"
            case "recall":
                return "generated key-value pairs"
        return str(keys.get("dataset", task))

    def _language_data(self, task: str, keys: Mapping[str, Any]) -> str:
        released = [
            "model" in self.settings["scales"].get(name, ()) for name in self.scales_of(task)
        ]
        test = f"{keys['lm_eval']} of lm-eval" if "lm_eval" in keys else keys.get("test")
        if "pass_key" in keys or "retrieval" in keys:
            hidden = "pass keys" if "pass_key" in keys else "keys and variables"
            test = f"{hidden} hidden in {test or keys.get('corpus')}"
        if released and all(released):
            return f"{test or keys.get('corpus')}, with the model's own tokenizer"
        tested = f", tested on {test}" if test else ""
        own = " (a released model has its own)" if any(released) else ""
        return (
            f"{keys.get('corpus', task)}{tested}, tokenizer {keys.get('tokenizer', 'bytes')}{own}"
        )


@dataclass(frozen=True)
class Catalog:
    suites: Mapping[str, PlannedSuite]
    """The suites by name, with the most recently planned first."""
    variants: tuple[str, ...]
    """The name of every variant that was ever planned, oldest first."""


def read_catalog(reader: Reader) -> Catalog:
    newest = select(plans.c.id, plans.c.digest, plans.c.created_at).order_by(plans.c.id.desc())
    # The plans are counted too, because on a server one with a lower id can be committed later.
    counted = newest.add_columns(select(func.count()).select_from(plans.alias()).scalar_subquery())
    return _catalog(reader.db, tuple(map(tuple, reader.rows(counted.limit(1)))))


@lru_cache(maxsize=8)
def _catalog(db: str, _stamp: object) -> Catalog:
    reader, planned = Reader(db), planned_runs.c
    latest = select(func.max(plans.c.id)).group_by(plans.c.suite)
    headers = reader.rows(select(plans).where(plans.c.id.in_(latest)).order_by(plans.c.id.desc()))
    trained: dict[int, list[tuple[str, str]]] = {row.id: [] for row in headers}
    keys = planned.plan_id, planned.task, planned.scale
    settings = select(*keys).where(planned.plan_id.in_(trained)).group_by(*keys)
    for plan_id, task, scale in reader.rows(settings.order_by(func.min(planned.position))):
        trained[plan_id].append((task, scale))
    appearances = sorted(
        tuple(row)
        for labels in (planned, planned_timings.c)
        for row in reader.rows(
            select(labels.plan_id, func.min(labels.position), labels.variant).group_by(
                labels.plan_id, labels.variant
            )
        )
    )
    suites = {
        row.suite: PlannedSuite(row.suite, row.id, row.settings, tuple(trained[row.id]))
        for row in headers
    }
    return Catalog(suites, tuple(dict.fromkeys(name for *_, name in appearances)))


@dataclass(frozen=True)
class TimedRound:
    """The timings of one scale on one device, which were measured together."""

    name: str
    hardware: str
    plan_id: int
    scale: str
    vocab: int
    is_earlier: bool

    @property
    def warnings(self) -> list[str]:
        text = "These timings are from an earlier plan of the suite, whose models may differ."
        return [text] if self.is_earlier else []


def timed_rounds(reader: Reader, suite: PlannedSuite) -> list[TimedRound]:
    """Return the latest plan's rounds, then those that earlier plans ran on other hardware."""
    timed = planned_timings.c
    facts = jobs.c.device, jobs.c.device_name, rounds.c.threads, jobs.c.dtype
    keys = timed.plan_id, timed.scale, timed.vocab, *facts
    found = reader.rows(
        select(*keys)
        .select_from(plans.join(planned_timings).join(rounds).join(jobs))
        .where(plans.c.suite == suite.name, plans.c.id <= suite.plan_id)
        .group_by(*keys)
        .order_by(timed.plan_id.desc(), func.min(timed.position))
    )
    names = round_names((row.scale, row.vocab) for row in found if row.plan_id == suite.plan_id)
    kept: dict[tuple[str, str], TimedRound] = {}
    for plan_id, scale, vocab, device, device_name, threads, dtype in found:
        name = names.get((scale, vocab))
        if name and (device_name or plan_id == suite.plan_id):
            hardware = f"{hardware_name(device, device_name, threads)}, {dtype}"
            made = TimedRound(name, hardware, plan_id, scale, vocab, plan_id != suite.plan_id)
            kept.setdefault((name, hardware), made)
    return list(kept.values())

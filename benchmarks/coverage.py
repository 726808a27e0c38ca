"""Measures how often the 95% intervals of a seed search contain the true difference.

The product plans each round and computes each interval. Only the runs' losses are made up: they
are normal, with a part that a seed gives to both variants and a part of each run's own.
"""

import argparse
import math
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from scipy.stats import t

from benchmarks.setups import show
from orchestrator.analysis.comparison import compare
from orchestrator.driver.launch import local_plan
from orchestrator.plan.jobs import Plan
from orchestrator.plan.runs import PlannedRun
from orchestrator.plan.search import Result
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store.reader import Run
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.settings import Suite
from workers.spec.jobs import TrainJob

TRUE_LOSS = {"mha": 1.5, "mqa": 1.51}
SEED_NOISE = 0.02


@dataclass(frozen=True)
class Case:
    name: str
    noise: dict[str, float]
    """Each variant's noise, relative to the other's."""
    lr: float | str = 1e-3


CASES = (
    Case("equal noise", {"mha": 1, "mqa": 1}),
    Case("noisy variant", {"mha": 1, "mqa": 3}),
    Case("noisy baseline", {"mha": 3, "mqa": 1}),
    # The loss does not depend on the learning rate, so the search picks the first seed's luck.
    Case("noisy variant, lr: auto", {"mha": 1, "mqa": 3}, "auto"),
)


def _first_round(case: Case, most_seeds: int) -> Plan:
    keys = {
        "name": "coverage",
        "variants": list(TRUE_LOSS),
        "seeds": {"within": 1, "max": most_seeds},
        "scales": {"tiny": {"layers": 1, "width": 32, "heads": 4, "context": 32}},
        "tasks": {"code": {"corpus": __file__}},
        "train": {"steps": 1, "lr": case.lr},
    }
    file = SuiteFile(Path("suite.yaml"), Suite.parse(keys))
    return local_plan(file, resolve_entries(file))


def _stored(run: PlannedRun, loss: float | None) -> Run:
    known: dict[str, Any] = {"variant": run.entry.variant, "baseline": "mha", "status": "done"}
    assert isinstance(run.job, TrainJob)
    known |= {"seed": run.job.seed, "lr": run.job.lr, "selected": True, "task_kind": "language"}
    known |= {"loss": loss, "validation_loss": loss, "cache_bytes": 1}
    unused: dict[str, Any] = {each.name: None for each in fields(Run) if each.default is MISSING}
    return Run(**unused | known)


def _search(plan: Plan, noise: dict[str, float], random: Random) -> list[Run]:
    """Run a search to its end, and return the runs at the chosen learning rates."""
    results: dict[str, Result] = {}
    shared: dict[int, float] = {}
    while new := [run for run in plan.runs if run.job.id not in results]:
        for run in new:
            assert isinstance(run.job, TrainJob)
            luck = shared.setdefault(run.job.seed, random.gauss(0, SEED_NOISE))
            loss = random.gauss(TRUE_LOSS[run.entry.variant] + luck, noise[run.entry.variant])
            results[run.job.id] = Result(loss, loss)
        plan = plan.given(results)
    chosen = (each.run(s.lr, seed) for each, s in plan.searches.items() if s.lr for seed in s.seeds)
    return [_stored(run, results[run.job.id].score) for run in chosen]


def coverage(case: Case, needed: int, most_seeds: int, trials: int) -> tuple[float, float]:
    """Return the share of intervals that contain the truth, and the mean number of seeds.

    The noise is set so that `needed` seeds would give a half-width of 1%.
    """
    paired_noise = 0.01 * math.sqrt(needed) / t.ppf(0.975, needed - 1)
    unit = paired_noise / math.hypot(*case.noise.values())
    noise = {variant: unit * share for variant, share in case.noise.items()}
    plan, random = _first_round(case, most_seeds), Random(f"{case.name} {needed}")
    truth = 100 * math.expm1(TRUE_LOSS["mqa"] - TRUE_LOSS["mha"])
    covered, seeds = [], []
    for _ in range(trials):
        (comparison,) = compare(_search(plan, noise, random), [])
        change = comparison.results[1].change
        assert change
        covered.append((change.low or 0) <= truth <= (change.high or 0))
        seeds.append(comparison.results[1].samples)
    return fmean(covered), fmean(seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max", type=int, default=12, help="the suite's `seeds.max`")
    parser.add_argument("--needed", type=int, nargs="+", default=[4, 6, 9, 12, 16, 24])
    parser.add_argument("--trials", type=int, default=4000)
    options = parser.parse_args()
    rows: list[dict[str, object]] = []
    for needed in options.needed:
        found = {case.name: coverage(case, needed, options.max, options.trials) for case in CASES}
        shares = {name: f"{share:.1%}" for name, (share, _) in found.items()}
        seeds = fmean(seeds for _, seeds in found.values())
        rows.append({"seeds needed": needed, "mean seeds run": f"{seeds:.1f}", **shares})
    show("Coverage", rows)


if __name__ == "__main__":
    main()

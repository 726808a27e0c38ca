"""The part of the Runs page that shows a search for learning rates or for enough seeds."""

from collections.abc import Collection, Sequence

from dashboard.widgets import elements
from orchestrator.analysis.comparison import VariantResult, compare
from orchestrator.analysis.statistics import paired_half_width
from orchestrator.store.catalog import PlannedSuite
from orchestrator.store.reader import Run
from orchestrator.suite.settings import SeedSearch
from workers.spec.events import FAILURES, RESULTS


def _planned_seeds(result: VariantResult) -> set[int]:
    return {run.seed for run in result.runs if run.selected}


def _state(result: VariantResult, baseline: VariantResult | None, is_stopped: bool) -> str:
    """Return where a variant's search stands. Only whole rounds of seeds are judged."""
    difference, within, seeds = result.difference, result.within, _planned_seeds(result)
    needed = list(result.runs)
    if within and baseline:
        needed += [run for run in baseline.runs if run.seed in seeds]
    if any(run.status in FAILURES for run in needed):
        return "held up by a failed run"
    if is_stopped and any(run.status not in RESULTS for run in needed):
        return "stopped"
    if result.run.provisional:
        return "choosing the learning rate"
    if any(run.status not in RESULTS for run in needed):
        return "waiting for runs to finish"
    if not result.samples:
        return "every run diverged"
    if difference is None:
        return "baseline"
    if not within:
        return ""
    if not (baseline and baseline.samples):
        return "the baseline has no result"
    target = SeedSearch.parse({"within": within, "max": result.run.search.max_seeds})
    half_width = paired_half_width(result.values, baseline.values, result.metric)  # as searched
    if half_width is not None and half_width <= within and difference.pairs >= target.first_round:
        return "narrow enough"
    if len(seeds) < target.max:
        return "needs more seeds"
    if half_width is None or half_width <= within:
        return "at the limit of seeds, of which too many diverged"
    return f"too wide at the limit of seeds; would need about {difference.pairs_needed:,}"


def _rates(rates: Collection[float]) -> str:
    return ", ".join(f"{lr:g}" for lr in sorted(rates))


def _row(result: VariantResult, first_seeds: int, state: str) -> dict[str, str]:
    """Only a learning rate that has a result was tried. The other seeds wait for the best one."""
    planned = {run.lr for run in result.runs}
    tried = {run.lr for run in result.runs if run.status in RESULTS}
    width = result.difference.half_width if result.difference else None
    best = f"{result.run.lr:g}{' so far' if result.run.provisional else ''}"
    is_sweep, seeds = len(planned) > 1, max(first_seeds, len(_planned_seeds(result)))
    return {
        "variant": result.run.variant,
        "state": state,
        "seeds finished": f"{len(result.finished)} of {seeds}",
        "best learning rate": best if is_sweep and result.finished else "",
        "learning rates tried": _rates(tried) if is_sweep else "",
        "still to try": _rates(planned - tried) if is_sweep else "",
        "95% interval": "" if width is None else f"±{result.metric.size_in_words(width)}",
        "note": "" if result.run.provisional else "; ".join(result.learning_rate_notes),
    }


def show(runs: Sequence[Run], suite: PlannedSuite, is_stopped: bool) -> None:
    """Draw a table of the search, if there is one. `runs` are those of one task and scale."""
    search = runs[0].search
    if not (search.lr or search.within):
        return
    comparisons = compare(runs, [])
    metric, baseline = comparisons[0].metric, runs[0].baseline
    seeds = [0] if runs[0].model else suite.settings.get("seeds", [0])
    first_seeds = SeedSearch.parse(seeds).first_round if isinstance(seeds, dict) else len(seeds)
    elements.write("heading", "Search")
    elements.table(
        [
            _row(result, first_seeds, _state(result, each.baseline, is_stopped))
            | {"device": each.setting.device if comparisons[1:] else ""}
            for each in comparisons
            for result in each.results
        ]
    )
    rules = []
    if search.lr:
        rules.append(
            "Each variant's learning rate is doubled or halved until the best lies between two "
            "that were tried."
        )
    if search.within:
        rules.append(
            f"Seeds are added, up to {search.max_seeds}, until the interval of each variant's "
            f"change in {metric.noun} against {baseline} is within "
            f"±{metric.size_in_words(search.within)}."
        )
    elements.write("caption", " ".join(rules))

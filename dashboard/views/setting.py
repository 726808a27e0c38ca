"""The controls that several pages share."""

from collections.abc import Sequence

from dashboard.gallery import Gallery
from dashboard.widgets.selections import Selections
from orchestrator.analysis.display import format_bytes
from orchestrator.analysis.metrics import Metric, offered_metrics
from orchestrator.analysis.timed_cells import headline_size
from orchestrator.store.catalog import PlannedSuite
from orchestrator.store.reader import DecodeResult, Run, ServingResult

NO_RESULT = "No run here has finished with a result. The Runs page shows progress and errors."
UNTRAINED = (
    "This suite trains nothing, so it has no quality to show. "
    "Its timings, if it has any, are on the page Speed and memory."
)


def choose_suite(gallery: Gallery, selections: Selections) -> PlannedSuite:
    selections.source = gallery.label
    suites = list(gallery.catalog.suites.values())
    return selections.one("Suite", "suite", suites, name=lambda s: s.name, resets=["baseline"])


def choose_setting(suite: PlannedSuite, selections: Selections) -> tuple[str, str]:
    """Return the chosen task and scale. The suite must have training runs."""
    task = selections.one("Task", "task", suite.tasks, resets=["metric"])
    return task, selections.one("Scale", "scale", suite.scales_of(task))


def choose_metric(
    runs: Sequence[Run], selections: Selections, preferred: Metric | None = None
) -> Metric:
    offered = offered_metrics(runs)
    return selections.one(
        "Metric",
        "metric",
        offered,
        preferred if preferred in offered else None,
        name=lambda metric: metric.name,
        shown=lambda metric: metric.noun,
    )


def choose_baseline(gallery: Gallery, runs: Sequence[Run], selections: Selections) -> str:
    """Return the variant to compare the others against. The default is the suite's baseline.

    A chosen one stays where it has no runs, since another would change every figure and share.
    """
    names = [runs[0].baseline, *(run.variant for run in runs)]
    if (chosen := selections.get("baseline")) in gallery.catalog.variants:
        names.append(chosen)
    return selections.one("Baseline", "baseline", list(dict.fromkeys(names)))


def choose_pairing(selections: Selections) -> bool:
    """Return whether quality is shown as the paired change against the baseline."""
    words = {"change": "against the baseline", "value": "as measured"}
    return selections.one("Quality", "quality", list(words), shown=words.__getitem__) == "change"


def choose_size(cells: Sequence[DecodeResult], selections: Selections) -> tuple[int, int]:
    """Return the chosen context and batch, or memory, among those that were timed."""
    context, amount = headline_size(cells) or cells[0].size
    contexts, amounts = (sorted({cell.size[n] for cell in cells}) for n in (0, 1))
    context = selections.one("Context (tokens)", "context", contexts, context, shown="{:,}".format)
    if isinstance(cells[0], ServingResult):
        return context, selections.one("Memory", "memory", amounts, amount, shown=format_bytes)
    return context, selections.one("Batch", "batch", amounts, amount)

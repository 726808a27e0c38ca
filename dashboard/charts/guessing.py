"""The dashed lines that show what accuracy a model can reach by guessing."""

from dashboard.charts.canvas import Point
from orchestrator.analysis.comparison import Comparison
from orchestrator.analysis.guessing import context_chance
from orchestrator.analysis.metrics import ACCURACY
from workers.spec.data import RecallData

CHANCE, FROM_CONTEXT = "chance", "guessing from the context"
NEARBY_POINTS = 20


def levels(comparison: Comparison) -> dict[str, float]:
    """Return the task's levels of guessing in per cent, by their labels."""
    found = {CHANCE: comparison.chance, FROM_CONTEXT: comparison.context_chance}
    return {label: 100 * level for label, level in found.items() if level}


def nearby_levels(comparison: Comparison, paired: bool) -> dict[str, float]:
    """Return the levels for a chart of quality. Distant ones would squeeze the results together."""
    means = [each.quality.mean for each in comparison.results if each.quality]
    if paired or comparison.metric != ACCURACY or not means:
        return {}
    found = levels(comparison)
    return found if min(means) < max(found.values(), default=0) + NEARBY_POINTS else {}


def in_words(comparison: Comparison) -> str:
    """Return a sentence to append to a caption, or nothing for a task other than recall."""
    found = levels(comparison)
    if len(found) < 2:
        return ""
    return (
        f" Chance is {found[CHANCE]:.3g}%, and guessing among the values in the context gets "
        f"{found[FROM_CONTEXT]:.3g}% over the whole test."
    )


def by_pairs(data: RecallData) -> list[Point]:
    """Return the level of guessing from the context, which falls as the pairs grow in number."""
    return [(n, 100 * context_chance(data.replace(pairs=(n,)))) for n in sorted(data.pairs)]

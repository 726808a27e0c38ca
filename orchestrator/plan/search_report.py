"""Says in words where each variant's search stands."""

from orchestrator.analysis.metrics import Metric
from orchestrator.analysis.statistics import seeds_needed
from orchestrator.plan.jobs import Plan
from orchestrator.plan.search import VariantSearch
from orchestrator.suite.settings import MAX_DOUBLINGS


def _learning_rate(search: VariantSearch) -> str | None:
    tried = f"from {min(search.learning_rates):g} to {max(search.learning_rates):g}"
    if search.all_diverged:
        return f"every learning rate {tried} diverged, so no more seeds are run"
    if search.at_limit:
        return (
            f"the search reached its limit, a factor of {2**MAX_DOUBLINGS} from the default, and "
            f"chose learning rate {search.lr:g}; a better one may lie beyond, so list some in `lr`"
        )
    if search.lr is None or len(search.learning_rates) == 1:
        return None
    return f"chose learning rate {search.lr:g}, the best of those {tried}"


def _seeds(search: VariantSearch, metric: Metric) -> str | None:
    if search.target is None or search.half_width is None:
        return None
    within = f"±{metric.size_in_words(search.target.within)}"
    now = f"±{metric.size_in_words(search.half_width)} from {search.pairs} seeds"
    if search.is_narrow:
        return f"{now}, which is within {within}"
    if len(search.seeds) > search.judged_seeds:
        return f"{now}; going on to {len(search.seeds)} seeds to reach {within}"
    if search.half_width <= search.target.within:
        return f"{now}; the other seeds diverged"
    needed = seeds_needed(search.half_width, search.pairs, search.target.within)
    return f"{now}, still too wide at `max`; {within} would take about {needed:,} seeds"


def search_report(plan: Plan) -> list[str]:
    """Return a line for each learning rate that was chosen, and for each interval's width."""
    return [
        f"{training.entry.label}: {text}"
        for training, search in plan.searches.items()
        for text in (_learning_rate(search), _seeds(search, training.metric))
        if text
    ]

"""The checks of a suite as a whole that need neither its plug-ins nor its data."""

from orchestrator.suite.settings import MAX_LEARNING_RATES, Scale, SeedSearch, Suite
from workers.errors import InputError

MAX_MODELS = 2_000  # variants × scales
MAX_JOBS = 100_000
MAX_TIMED_CELLS = 100_000


def check_suite(suite: Suite) -> None:
    _require_limits(suite)
    _require_tasks_to_search(suite)


def most_trainings(suite: Suite, scale: str, task: str) -> int:
    """Return the most models that one variant can train for a task, if it searches to the end."""
    if not isinstance(own := suite.scales[scale], Scale):
        return 1
    train, first = suite.train_settings(scale, task), len(suite.first_seeds)
    seeds = suite.seeds.max if isinstance(suite.seeds, SeedSearch) else first
    if train.searches_lr:
        return seeds + MAX_LEARNING_RATES - 1
    return seeds + first * (len(train.learning_rates(own.width)) - 1)


def _require_limits(suite: Suite) -> None:
    def require(for_each_variant: int, limit: int, what: str) -> None:
        if len(suite.variants) * for_each_variant > limit:
            raise InputError(f"{what} is over the limit of {limit:,}; split the suite")

    require(len(suite.scales), MAX_MODELS, "variants × scales")
    timings = filter(None, map(suite.decode_settings, suite.scales))
    cells = sum(len(t.contexts) * (len(t.batches) + len(t.memory_bytes)) for t in timings)
    require(cells, MAX_TIMED_CELLS, "decode: variants × scales × contexts × batches")
    what = "the number of jobs, variants × scales × tasks × seeds × learning rates,"
    tasks = suite.tasks or {}
    require(len(suite.scales) * len(tasks) * len(suite.first_seeds), MAX_JOBS, what)
    jobs = sum(
        most_trainings(suite, scale, task) * (1 + len(getattr(tasks[task], "tests", None) or ()))
        for scale in suite.scales
        for task in suite.tasks_of(scale)
    )
    require(jobs, MAX_JOBS, what)


def _require_tasks_to_search(suite: Suite) -> None:
    """Refuse a search where nothing is trained, and so nothing can be measured."""
    untrained = [name for name in suite.scales if not suite.trains_at(name)]
    trains = {f"scales.{name}.train": suite.scales[name].train for name in untrained}
    if len(untrained) == len(suite.scales):
        trains["train"] = suite.train
        if isinstance(suite.seeds, SeedSearch):
            raise InputError(
                "seeds: `within` needs intervals, but no task is trained; add one, or list seeds"
            )
    recovers = any(
        suite.recovery_settings(name, task) for name in untrained for task in suite.tasks_of(name)
    )
    for place, train in trains.items():
        if train and train.searches_lr and not recovers:
            raise InputError(
                f"{place}.lr: auto needs validation data, but no task is trained here; "
                "add a task, or remove `lr`"
            )

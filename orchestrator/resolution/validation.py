"""The checks of a suite that need no data: its plug-ins, its variants and its size."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path

from orchestrator.plan.search import most_jobs
from orchestrator.suite.loading import SuiteFile, read_limited
from orchestrator.suite.settings import Scale, SeedSearch, Suite, check_label
from workers.data.paths import expand_home
from workers.errors import InputError, UnsuitedError, located, suggest
from workers.spec.data import BYTES_VOCAB
from workers.spec.variants import Catalogue, canonical_name, variant_name

MAX_MODELS = 2_000  # variants × scales
MAX_JOBS = 100_000
MAX_TIMED_CELLS = 100_000
PLACEHOLDER_CONTEXT = 128  # for a scale with no context, until its task sets one


def load_catalogue(plugins: list[Path]) -> Catalogue:
    catalogue = Catalogue()
    for path in plugins:
        with located(path):
            try:
                source = decode_source(read_limited(path))
            except (SyntaxError, UnicodeDecodeError) as error:
                raise InputError(f"{error}; save it as UTF-8") from None
            catalogue.add_plugin(source, path.name)
    return catalogue


def suite_catalogue(file: SuiteFile) -> Catalogue:
    with located("plugins"):
        names = file.suite.plugins or ()
        return load_catalogue([file.path.parent / expand_home(name) for name in names])


def check_variants(file: SuiteFile) -> tuple[Catalogue, str]:
    """Make the checks that need no data, and return the catalogue and the baseline's name."""
    suite, names = file.suite, dict[str, str]()
    _require_limits(suite)
    _require_tasks_to_search(suite)
    catalogue = suite_catalogue(file)
    for index, entry in enumerate(suite.variants):
        with located(f"variants[{index}]"):
            name = check_label(variant_name(entry))
            if name.lower() in names:
                raise InputError(f"{name} is listed twice; remove or rename one")
        names[name.lower()] = name
    for label, scale in suite.scales.items():
        with located(f"scales.{label}.variants"):
            _require_listed(map(canonical_name, scale.variants or ()), names.values(), str.lower)
        with located(f"scales.{label}.tasks"):
            _require_listed(scale.tasks or (), suite.tasks or (), str)
        if not isinstance(scale, Scale):  # a released model is checked once its config is read
            continue
        for index, entry in variants_at(suite, label):
            with suppress(UnsuitedError), located(f'variants[{index}] at scale "{label}"'):
                catalogue.resolve(entry, scale.shape(BYTES_VOCAB, PLACEHOLDER_CONTEXT))
    baseline = canonical_name(suite.baseline or next(iter(names.values())))
    if baseline.lower() not in names:
        way_out = suggest(baseline, names.values())
        raise InputError(f'baseline: "{baseline}" is not among the variants; {way_out}')
    return catalogue, names[baseline.lower()]


def _require_listed(
    chosen: Iterable[str], listed: Collection[str], fold: Callable[[str], str]
) -> None:
    for name in chosen:
        if fold(name) not in map(fold, listed):
            way_out = suggest(name, listed) if listed else "add it there"
            raise InputError(f'the suite lists no "{name}"; {way_out}')


def variants_at(suite: Suite, scale: str) -> list[tuple[int, object]]:
    """Return the variants that run at a scale, each with its index in the suite's list."""
    chosen = {canonical_name(name).lower() for name in suite.scales[scale].variants or ()}
    return [
        (index, entry)
        for index, entry in enumerate(suite.variants)
        if not chosen or variant_name(entry).lower() in chosen
    ]


def _require_limits(suite: Suite) -> None:
    def require(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise InputError(f"{what} is over the limit of {limit:,}; split the suite")

    models = len(suite.variants) * len(suite.scales)
    require(models, MAX_MODELS, "variants × scales")
    timings = filter(None, map(suite.decode_settings, suite.scales))
    cells = len(suite.variants) * sum(
        len(each.contexts) * (len(each.batches) + len(each.memory_bytes)) for each in timings
    )
    require(cells, MAX_TIMED_CELLS, "decode: variants × scales × contexts × batches")
    what = "the number of jobs, variants × scales × tasks × seeds × learning rates,"
    require(models * len(suite.tasks or ()) * len(suite.first_seeds), MAX_JOBS, what)
    jobs = sum(
        (
            most_jobs(suite, suite.train_settings(name, task), scale.width)
            if isinstance(scale, Scale)
            else 1
        )
        * (1 + len(getattr((suite.tasks or {})[task], "tests", None) or ()))
        for name, scale in suite.scales.items()
        for task in suite.tasks_of(name)
    )
    require(len(suite.variants) * jobs, MAX_JOBS, what)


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

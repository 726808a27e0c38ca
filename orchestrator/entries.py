"""A suite's variants × scales × tasks, resolved to models and data. All bad input stops here."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from orchestrator.suite import (
    LanguageSettings,
    Suite,
    SuiteFile,
    TrainSettings,
    check_label,
    read_limited,
)
from workers.costs import Costs, costs, match_parameters
from workers.errors import InputError, located, suggest
from workers.spec.model import ModelSpec
from workers.spec.shape import Shape
from workers.spec.variants import Catalogue, Variant, canonical_name
from workers.tasks.corpus import BYTES_VOCAB, Corpus, load_corpus

MAX_MODELS = 2_000  # variants × scales
MAX_JOBS = 100_000
MAX_TIMED_CELLS = 100_000


@dataclass(frozen=True)
class Entry:
    """One variant at one scale, on one task; or on none, in a suite of costs and timings."""

    variant: str
    scale: str
    task: str | None
    pattern: str
    model: ModelSpec
    shape: Shape
    """The scale's own; `match` may have resized the model's."""
    is_baseline: bool
    corpus: Corpus | None
    train: TrainSettings

    @property
    def costs(self) -> Costs:
        return costs(self.model)


def load_catalogue(plugins: list[Path]) -> Catalogue:
    catalogue = Catalogue()
    for path in plugins:
        with located(path):
            try:
                source = decode_source(read_limited(path))
            except (SyntaxError, UnicodeDecodeError) as error:
                raise InputError(f"{error}; save it as UTF-8") from None
            catalogue.add_plugin(source)
    return catalogue


def suite_catalogue(file: SuiteFile) -> Catalogue:
    with located("plugins"):
        names = file.suite.plugins or ()
        return load_catalogue([file.path.parent / Path(name).expanduser() for name in names])


def resolve_entries(file: SuiteFile) -> list[Entry]:
    with located(file.path):
        _require_limits(file.suite)
        return list(_entries(file))


def _entries(file: SuiteFile) -> Iterator[Entry]:
    suite, catalogue = file.suite, suite_catalogue(file)
    shapes = {name: scale.shape(BYTES_VOCAB) for name, scale in suite.scales.items()}
    variants = {name: resolve_variants(suite, catalogue, name, shapes[name]) for name in shapes}
    corpora = {name: _corpus(file, name, task) for name, task in (suite.tasks or {}).items()}
    for scale, shape in shapes.items():
        baseline = _baseline(suite, variants[scale])
        for task in corpora or [None]:
            train = _train_settings(suite, scale, task)
            for variant in variants[scale]:
                with located(f'{variant.name} at scale "{scale}"'):
                    model, parameters = variant.model, costs(baseline.model).parameters
                    model = match_parameters(model, parameters) if suite.match else model
                    costs(model), model.cache_layout()  # a plug-in's faults show here
                yield Entry(
                    variant=variant.name,
                    scale=scale,
                    task=task,
                    pattern=variant.pattern,
                    model=model,
                    shape=shape,
                    is_baseline=variant is baseline,
                    corpus=corpora[task] if task else None,
                    train=train,
                )


def resolve_variants(suite: Suite, catalogue: Catalogue, scale: str, shape: Shape) -> list[Variant]:
    variants: dict[str, Variant] = {}
    for index, entry in enumerate(suite.variants):
        with located(f'variants[{index}] at scale "{scale}"'):
            variant = catalogue.resolve(entry, shape)
            if check_label(variant.name).lower() in variants:
                raise InputError(f"{variant.name} is listed twice; remove or rename one")
        variants[variant.name.lower()] = variant
    return list(variants.values())


def _baseline(suite: Suite, variants: list[Variant]) -> Variant:
    name = canonical_name(suite.baseline or variants[0].name)
    for variant in variants:
        if variant.name.lower() == name.lower():
            return variant
    way_out = suggest(name, (variant.name for variant in variants))
    raise InputError(f'baseline: "{name}" is not among the variants; {way_out}')


def _train_settings(suite: Suite, scale: str, task: str | None) -> TrainSettings:
    of_task = suite.tasks[task].train if suite.tasks and task else None
    return TrainSettings().overridden(suite.train, suite.scales[scale].train, of_task)


def _corpus(file: SuiteFile, name: str, task: LanguageSettings) -> Corpus:
    with located(f"tasks.{name}"):
        sources = task.model_dump(include={"corpus", "validation", "test"}, exclude_none=True)
        corpus = load_corpus(sources, file.path.parent, task.holdout, task.encoding)
        for scale, settings in file.suite.scales.items():
            if len(corpus.train.tokens) <= settings.context:
                raise InputError(
                    f"corpus: {task.corpus} leaves {len(corpus.train.tokens):,} training tokens, "
                    f'but scale "{scale}" needs more than its context of {settings.context:,}; '
                    "add text or shorten the context"
                )
        return corpus


def _require_limits(suite: Suite) -> None:
    def require(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise InputError(f"{what} is over the limit of {limit:,}; split the suite")

    models = len(suite.variants) * len(suite.scales)
    require(models, MAX_MODELS, "variants × scales")
    if suite.decode:
        cells = models * len(suite.decode.contexts) * len(suite.decode.batches)
        require(cells, MAX_TIMED_CELLS, "decode: variants × scales × contexts × batches")
    rates, what = 0, "the number of jobs, variants × scales × tasks × seeds × rates,"
    require(models * len(suite.tasks or ()) * len(suite.seeds), MAX_JOBS, what)
    for scale in suite.scales:
        rates += sum(len(_train_settings(suite, scale, task).lr) for task in suite.tasks or ())
    require(len(suite.variants) * len(suite.seeds) * rates, MAX_JOBS, what)

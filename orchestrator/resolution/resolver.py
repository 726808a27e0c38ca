"""Resolves a suite's variants, scales and tasks to models and data, and refuses bad input."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, cast

from orchestrator.resolution.entries import (
    Entry,
    Resolution,
    Setting,
    Skipped,
    TestSet,
    place_in_words,
)
from orchestrator.resolution.released_model import ReleasedModel, open_config, with_weights
from orchestrator.resolution.scored_data import (
    UNKNOWN_TEXT,
    Warn,
    named_tests,
    released_test_source,
    require_positions,
)
from orchestrator.resolution.validation import PLACEHOLDER_CONTEXT, check_variants, variants_at
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.settings import ReleasedScale, Scale, SeedSearch, Suite
from workers.data.corpus import language_source
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import Request, Source
from workers.errors import InputError, UnsuitedError, located
from workers.model.costs import costs, match_parameters
from workers.spec.data import BYTES_VOCAB, Data, LanguageData, TaskData
from workers.spec.io_layers import TranslationIO
from workers.spec.model import ModelSpec
from workers.spec.resources import Resources
from workers.spec.settings import LanguageSettings, TrainSettings
from workers.spec.shape import Shape
from workers.spec.variants import Catalogue, Variant, variant_name
from workers.tasks.registry import make_task, open_source

RequireFit = Callable[[ModelSpec, TrainSettings, Resources], None]
"""Refuses a released model that its device cannot hold, before its weights are fetched."""


def resolve_entries(
    file: SuiteFile,
    offline: bool = False,
    announce: Callable[[str], None] = lambda _: None,
    require_fit: RequireFit | None = None,
) -> Resolution:
    """Resolve a suite. With `offline`, data that needs a download or long work is left unknown."""
    with located(file.path):
        catalogue, baseline = check_variants(file)
        request = Request(file.path.parent, offline, announce=announce)
        resolver = _Resolver(file.suite, catalogue, request, require_fit, Resolution(baseline))
        for setting in resolver.settings():
            _add_variants(file.suite, catalogue, setting, resolver.resolution)
        return resolver.resolution


@dataclass
class _Resolver:
    suite: Suite
    catalogue: Catalogue
    request: Request
    require_fit: RequireFit | None
    resolution: Resolution
    _sources: dict[str, Source] = field(default_factory=dict)

    def settings(self) -> Iterator[Setting]:
        """Yield each scale's settings. Every config is checked before anything large is fetched."""
        suite, scales = self.suite, self.suite.scales.items()
        configs = {
            name: self._config(name, s) for name, s in scales if isinstance(s, ReleasedScale)
        }
        for task in suite.tasks or ():
            if any(map(suite.trains_at, suite.scales_of(task))):
                self._sources[task] = self._training_source(task)
        for name, scale in scales:
            tasks: Sequence[str | None] = suite.tasks_of(name)
            released = configs.get(name)
            if released and tasks:
                released = self._fetched(name, released)
            for task_name in tasks or [None]:
                with located(place_in_words(name, task_name)):
                    if isinstance(scale, Scale):
                        setting = self._trained_setting(name, scale, task_name)
                    else:
                        assert released
                        setting = self._released_setting(name, released, task_name)
                yield setting

    def _request(self, subject: str, **changes: Any) -> Request:
        announce = self.request.announce
        return replace(
            self.request, announce=lambda news: announce(f"{subject}: {news}"), **changes
        )

    def _warner(self, subject: str) -> Warn:
        return lambda text: self.resolution.warnings.append(f"{subject}: {text}")

    def _training_source(self, task: str) -> Source:
        suite = self.suite
        assert suite.tasks
        contexts = (suite.scales[name].context or 2**24 for name in suite.scales_of(task))
        limits = {"shortest_context": min(contexts), "tokens": suite.largest_budget(task)}
        with located(f"tasks.{task}"):
            source = open_source(suite.tasks[task], self._request(f'task "{task}"', **limits))
        self.resolution.warnings += [f'task "{task}": {note}' for note in source.notes]
        return source

    def _trained_setting(self, name: str, scale: Scale, task: str | None) -> Setting:
        suite = self.suite
        train, resources = suite.train_settings(name, task), suite.resources_of(name, task)
        if task is None or suite.tasks is None:
            return Setting(name, task, scale.shape(BYTES_VOCAB), None, train, resources)
        if resources.world > train.batch:
            raise InputError(
                f"resources: {resources.world} ranks cannot share a batch of {train.batch}; "
                "ask for fewer, or raise train.batch"
            )
        source, warn = self._sources[task], self._warner(f'task "{task}" at scale "{name}"')
        shape = _shape_for(scale, source.data)
        source = _with_usable_contexts(source, shape, warn)
        train = _in_steps(train, source, shape, warn)
        tests: tuple[TestSet, ...] = ()
        if isinstance(settings := suite.tasks[task], LanguageSettings) and settings.tests:
            tokenizer = ModelTokenizer.of_arrays(source.arrays) if source.arrays else None
            tests = named_tests(
                settings, source, shape, self._request(f'task "{task}"', tokenizer=tokenizer), warn
            )
        return Setting(name, task, shape, source, train, resources, tests)

    def _config(self, name: str, scale: ReleasedScale) -> ReleasedModel:
        suite = self.suite
        with located(f"scales.{name}.model: {scale.model}"):
            released = open_config(scale.model, scale.context, self.request)
        model = released.config.model
        with located(f"scales.{name}"):
            require_positions(model.shape, scale.context)
            for task in suite.tasks_of(name):
                if (kind := (suite.tasks or {})[task].kind) != "language":
                    raise InputError(
                        f'a released model cannot be scored on "{task}", which is a {kind} task; '
                        "list only language tasks in the scale's `tasks`"
                    )
                if self.require_fit:
                    self.require_fit(
                        model, suite.train_settings(name, task), suite.resources_of(name, task)
                    )
        for variant, task in product(self._converted(name, released)[:1], suite.tasks_of(name)):
            if not getattr((suite.tasks or {})[task], "corpus", None):
                raise InputError(
                    f"tasks.{task}: corpus: converting the model to {variant} needs text to "
                    "calibrate on; add it"
                )
        self.resolution.warnings += [f'scale "{name}": {note}' for note in released.config.notes]
        return released

    def _fetched(self, name: str, released: ReleasedModel) -> ReleasedModel:
        with located(f"scales.{name}.model: {released.name}"):
            released, notes = with_weights(released, self._request(f'scale "{name}"'))
        self.resolution.warnings += [f'scale "{name}": {note}' for note in notes]
        return released

    def _released_setting(self, name: str, released: ReleasedModel, task: str | None) -> Setting:
        suite, shape = self.suite, released.config.model.shape
        train, resources = suite.train_settings(name, task), suite.resources_of(name, task)
        resources = resources.on_one_device()
        if task is None or suite.tasks is None:
            return Setting(name, task, shape, None, train, resources, released=released)
        settings, warn = suite.tasks[task], self._warner(f'task "{task}" at scale "{name}"')
        assert isinstance(settings, LanguageSettings)
        request = self._request(f'task "{task}"', tokenizer=released.tokenizer)
        text = released_test_source(settings, request)
        tests: tuple[TestSet, ...] = ()
        if text:
            for note in text.notes:
                warn(note)
            text = _with_usable_contexts(text, shape, warn)
            tests = (TestSet(None, text, shape.context),)
        tests += named_tests(settings, text, shape, request, warn)
        longest = max(
            *(each.context for each in tests), *getattr(text and text.data, "long_contexts", ()), 1
        )
        if longest > (own := released.config.own_context):
            warn(f"context {longest:,} is beyond the model's own {own:,}; it may do badly")
        setting = Setting(name, task, shape, None, train, resources, tests, released)
        return self._with_corpus(setting, settings, request, warn)

    def _converted(self, name: str, released: ReleasedModel) -> list[str]:
        """Return the names of the scale's variants that need other weights."""
        variants = []
        for index, entry in variants_at(self.suite, name):
            with located(f'variants[{index}] at scale "{name}"'):
                variants.append(self.catalogue.resolve_released(entry, released.config.model))
        return [each.name for each in variants if released.needs_conversion(each.model)]

    def _with_corpus(
        self, setting: Setting, task: LanguageSettings, request: Request, warn: Warn
    ) -> Setting:
        """Add the data that calibrates the conversions, and the budget that recovers them."""
        scale, shape = self.suite.scales[setting.scale], setting.shape
        assert isinstance(scale, ReleasedScale)
        assert setting.released
        recovery = self.suite.recovery_settings(setting.scale, setting.task)
        if not self._converted(setting.scale, setting.released):
            if recovery and not any(map(self.suite.trains_at, self.suite.scales)):
                warn("no variant is converted, so the budget of `train` is not used")
            return setting
        if request.tokenizer is None:
            return replace(setting, source=UNKNOWN_TEXT, train=recovery or setting.train)
        budget = recovery and (recovery.tokens or recovery.steps * recovery.batch * shape.context)
        request = replace(
            request, tokens=max(budget or 0, scale.calibration_tokens) + shape.context
        )
        source = language_source(task.replace(long_contexts=None), request)
        train = _in_steps(
            recovery or setting.train, source, shape, warn if recovery else lambda _: None
        )
        return replace(
            setting, source=source, train=train, calibration_tokens=scale.calibration_tokens
        )


def _in_steps(train: TrainSettings, source: Source, shape: Shape, warn: Warn) -> TrainSettings:
    """Convert the budget to steps, and refuse data that is too short for the context."""
    if source.unknown:
        return train
    with located(source.origin) if source.origin else nullcontext():
        examples = make_task(cast(TaskData, source.data), source.arrays, shape.context, 0).examples
    steps = budget_in_steps(train, source.data.example_tokens(shape.context), examples)
    if examples and not train.epochs and steps * train.batch > examples:
        warn(f"the budget repeats the data: {steps * train.batch / examples:.3g} epochs")
    return train.replace(steps=steps, tokens=None, epochs=None)


def _shape_for(scale: Scale, data: Data) -> Shape:
    sets_context = not isinstance(data.io_layers(), TranslationIO | None)
    return data.fitted(scale.shape(1, PLACEHOLDER_CONTEXT if sets_context else None))


def _with_usable_contexts(source: Source, shape: Shape, warn: Warn) -> Source:
    """Keep the `long_contexts` that exceed the scale's context and that the model can reach."""
    if not (isinstance(data := source.data, LanguageData) and data.long_contexts):
        return source
    usable = tuple(n for n in data.long_contexts if n > shape.context)
    if shape.position_code == "learned" and max(data.long_contexts) > (shape.table_rows or 0):
        warn("learned positions do not reach past the trained context, so long_contexts is ignored")
        usable = ()
    return replace(source, data=data.replace(long_contexts=usable))


def budget_in_steps(train: TrainSettings, example_tokens: float, examples: int | None) -> int:
    """Return the budget in steps. Tokens are rounded up, and epochs are rounded down."""
    if train.tokens:
        return math.ceil(train.tokens / (train.batch * example_tokens))
    if train.epochs and examples is None:
        raise InputError("train.epochs: this task never runs out of examples; give steps or tokens")
    return (
        max(1, int(train.epochs * examples / train.batch))
        if train.epochs and examples
        else train.steps
    )


def _add_variants(
    suite: Suite, catalogue: Catalogue, setting: Setting, resolution: Resolution
) -> None:
    ends = setting.source.data.io_layers() if setting.source else None
    variants: dict[str, Variant] = {}
    matches = suite.match and not setting.released
    for index, entry in variants_at(suite, setting.scale):
        with located(f'variants[{index}] at scale "{setting.scale}"'):
            try:
                variants[variant_name(entry)] = (
                    catalogue.resolve_released(entry, setting.released.config.model)
                    if setting.released
                    else catalogue.resolve(entry, setting.shape, ends)
                )
            except UnsuitedError as error:
                resolution.skipped.append(Skipped(variant_name(entry), setting, error.reason))
    if variants and resolution.baseline not in variants:
        task = f' on task "{setting.task}"' if setting.task else ""
        problem = f'{resolution.baseline} is skipped{task} at scale "{setting.scale}"'
        if matches:
            raise InputError(f"match: {problem}; choose another baseline")
        if setting.task:
            resolution.warnings.append(
                f"the baseline {problem}, so nothing there is paired with it"
            )
    paired = resolution.baseline in variants and len(variants) > 1
    if (
        isinstance(suite.seeds, SeedSearch)
        and setting.source
        and not setting.released
        and variants
        and not paired
    ):
        resolution.warnings.append(
            f"{setting.place} has no interval against the baseline to narrow, "
            f"so it runs {suite.seeds.first_round} seeds"
        )
    for name, variant in variants.items():
        with located(f'{name} at scale "{setting.scale}"'):
            model = variant.model
            if matches:
                model = match_parameters(
                    model, costs(variants[resolution.baseline].model).parameters
                )
            (
                costs(model),
                list(model.cache_layout().borrowings()),
            )  # so that a plug-in's errors are raised here
        resolution.entries.append(Entry(name, setting, variant.pattern, model))

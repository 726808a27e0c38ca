"""Resolves a suite's variants, scales and tasks to models and data, and refuses bad input.

The cheap steps come first: the variants' checks, the released models' configs, and then the data
and the weights. So a mistake is named before anything large is fetched.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from orchestrator.resolution.entries import (
    Entry,
    Resolution,
    Setting,
    Skipped,
    TestSet,
    place_in_words,
)
from orchestrator.resolution.matching import Apply, Sized
from orchestrator.resolution.released_model import ReleasedModel, open_config, with_weights
from orchestrator.resolution.scored_data import (
    UNKNOWN_TEXT,
    Warn,
    at_own_length,
    longest_context,
    named_tests,
    released_test_source,
    require_positions,
)
from orchestrator.resolution.validation import PLACEHOLDER_CONTEXT, apply_variants, check_variants
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.settings import ReleasedScale, Scale, SeedSearch, Suite
from workers.conversion.targets import released_variant
from workers.data.corpus import language_source
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import Request, Source
from workers.errors import InputError, UnsuitedError, located
from workers.model.costs import costs, match_parameters
from workers.spec.data import BYTES_VOCAB, LanguageData, TaskData
from workers.spec.hosted import not_timed
from workers.spec.io_layers import TranslationIO
from workers.spec.model import ModelSpec
from workers.spec.resources import Resources
from workers.spec.settings import LanguageSettings, TrainSettings
from workers.spec.shape import Shape
from workers.spec.variants import Catalogue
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
        return resolver.resolve()


@dataclass
class _Resolver:
    suite: Suite
    catalogue: Catalogue
    request: Request
    require_fit: RequireFit | None
    resolution: Resolution

    def resolve(self) -> Resolution:
        suite = self.suite
        released = {
            name: self._open_released(name, scale)
            for name, scale in suite.scales.items()
            if isinstance(scale, ReleasedScale)
        }
        sources = {
            task: self._training_source(task)
            for task in suite.tasks or ()
            if any(map(suite.trains_at, suite.scales_of(task)))
        }
        for name, scale in suite.scales.items():
            if isinstance(scale, ReleasedScale):
                self._add_released_scale(name, *released[name])
                continue
            for task in suite.tasks_of(name) or (None,):
                with located(place_in_words(name, task)):
                    setting = self._trained_setting(name, scale, task, sources)
                self._add_entries(setting, self._trained_variants(setting))
        return self.resolution

    def _request(self, subject: str, **changes: Any) -> Request:
        announce = self.request.announce
        return replace(
            self.request, announce=lambda news: announce(f"{subject}: {news}"), **changes
        )

    def _warner(self, subject: str) -> Warn:
        return lambda *texts: self.resolution.warnings.extend(f"{subject}: {t}" for t in texts)

    def _training_source(self, task: str) -> Source:
        suite, subject = self.suite, f'task "{task}"'
        contexts = (suite.scales[name].context or 2**24 for name in suite.scales_of(task))
        limits = {"shortest_context": min(contexts), "tokens": suite.largest_budget(task)}
        with located(f"tasks.{task}"):
            source = open_source(suite.task(task), self._request(subject, **limits))
        self._warner(subject)(*source.notes)
        return source

    def _trained_setting(
        self, name: str, scale: Scale, task: str | None, sources: dict[str, Source]
    ) -> Setting:
        train = self.suite.train_settings(name, task)
        resources = self.suite.resources_of(name, task)
        if task is None:
            return Setting(name, task, scale.shape(BYTES_VOCAB), None, train, resources)
        if resources.world > train.batch:
            raise InputError(
                f"resources: {resources.world} ranks cannot share a batch of {train.batch}; "
                "ask for fewer, or raise train.batch"
            )
        source, warn = sources[task], self._warner(f'task "{task}" at scale "{name}"')
        sets_context = not isinstance(source.data.io_layers(), TranslationIO | None)
        shape = source.data.fitted(scale.shape(1, PLACEHOLDER_CONTEXT if sets_context else None))
        source = _with_usable_contexts(source, shape, warn)
        train = _in_steps(train, source, shape, warn)
        tests: tuple[TestSet, ...] = ()
        if isinstance(settings := self.suite.task(task), LanguageSettings) and settings.tests:
            tokenizer = ModelTokenizer.of_arrays(source.arrays) if source.arrays else None
            budget = self.suite.largest_budget(task)
            request = self._request(f'task "{task}"', tokenizer=tokenizer, tokens=budget)
            tests = named_tests(settings, source, shape, request, warn)
        return Setting(name, task, shape, source, train, resources, tests)

    def _applied(self, scale: str, apply: Apply) -> tuple[list[Sized], dict[str, UnsuitedError]]:
        """Apply a scale's variants, and say once for all its tasks what `match: cache` did."""
        resolution = self.resolution
        variants, unsuited = apply_variants(
            self.suite, self.catalogue, resolution.baseline, scale, apply
        )
        for each in variants:
            said = resolution.choices if each.is_matched else resolution.warnings
            remark = f'{each.variant.name} at scale "{scale}": {each.remark}'
            if each.remark and remark not in said:
                said.append(remark)
        return variants, unsuited

    def _trained_variants(self, setting: Setting) -> list[Sized]:
        """Return the variants that suit the setting's task, and record the others as skipped."""
        ends = setting.source.data.io_layers() if setting.source else None
        apply = partial(self.catalogue.resolve, shape=setting.shape, ends=ends)
        variants, unsuited = self._applied(setting.scale, apply)
        self.resolution.skipped += [Skipped(n, setting, e.reason) for n, e in unsuited.items()]
        return variants

    def _open_released(self, name: str, scale: ReleasedScale) -> tuple[ReleasedModel, list[Sized]]:
        """Read a released model's config, and apply the scale's variants to it."""
        suite = self.suite
        with located(f"scales.{name}.model: {scale.model}"):
            released = open_config(scale.model, scale.context, self.request, scale.backend)
        self._warner(f'scale "{name}"')(*released.checkpoint.notes, *released.config.notes)
        model = released.config.model
        sized, unsuited = self._applied(name, partial(released_variant, released=model))
        for error in unsuited.values():
            raise error
        variants = [each.variant for each in sized]
        calibrated = [each.name for each in variants if released.needs_corpus(each.model)]
        with located(f"scales.{name}"):
            require_positions(model.shape, scale.context)
        for task in suite.tasks_of(name):
            if not isinstance(settings := suite.task(task), LanguageSettings):
                raise InputError(
                    f'scales.{name}: a released model cannot be scored on "{task}", which is a '
                    f"{settings.kind} task; list only language tasks in the scale's `tasks`"
                )
            if calibrated and not settings.corpus:
                raise InputError(
                    f"tasks.{task}: corpus: {calibrated[0]} needs text to calibrate on; add it"
                )
            if self.require_fit:
                with located(f"scales.{name}"):
                    train = suite.train_settings(name, task)
                    self.require_fit(model, train, suite.resources_of(name, task))
        return released, sized

    def _add_released_scale(self, name: str, released: ReleasedModel, sized: list[Sized]) -> None:
        suite, shape = self.suite, released.config.model.shape
        variants = [each.variant for each in sized]
        if suite.tasks_of(name):
            with located(f"scales.{name}.model: {released.name}"):
                released, notes = with_weights(released, self._request(f'scale "{name}"'))
            self._warner(f'scale "{name}"')(*notes)
        calibrated = [each.model for each in variants if released.needs_corpus(each.model)]
        spreads = bool(released.config.model.hosted)
        if spreads and (decode := suite.decode_settings(name)):
            layouts = {each.name: each.model.cache_layout() for each in variants}
            for context in sorted(decode.contexts):
                reads = {name: layout.read_bytes(context) for name, layout in layouts.items()}
                self._warner(f'scale "{name}"')(not_timed(reads, context))
        for task in suite.tasks_of(name) or (None,):
            with located(place_in_words(name, task)):
                train, resources = suite.train_settings(name, task), suite.resources_of(name, task)
                resources = resources.in_one_process() if spreads else resources.on_one_device()
                setting = Setting(name, task, shape, None, train, resources, released=released)
                if task:
                    setting = self._with_texts(setting, task, released, calibrated)
            self._add_entries(setting, sized)

    def _with_texts(
        self, setting: Setting, task: str, released: ReleasedModel, calibrated: list[ModelSpec]
    ) -> Setting:
        """Add a released model's test sets, and the corpus that calibrates and recovers it."""
        suite, name, shape = self.suite, setting.scale, setting.shape
        settings = cast(LanguageSettings, suite.task(task))
        warn = self._warner(f'task "{task}" at scale "{name}"')
        request = self._request(f'task "{task}"', tokenizer=released.tokenizer)
        if text := released_test_source(settings, request):
            warn(*text.notes)
            text = _with_usable_contexts(text, shape, warn)
        own = (TestSet(None, text, shape.context),) if text else ()
        tests = own + named_tests(settings, text, shape, request, warn)
        setting = replace(setting, tests=tuple(at_own_length(each, warn) for each in tests))
        longest = max(longest_context(each.source.data, each.context) for each in setting.tests)
        if longest > (most := released.config.own_context):
            warn(f"context {longest:,} is beyond the model's own {most:,}; it may do badly")

        recovery = suite.recovery_settings(name, task)
        recovers = any(released.needs_conversion(e) and not e.balanced for e in calibrated)
        if recovery and not (recovers or any(map(suite.trains_at, suite.scales))):
            warn("no variant is converted, so the budget of `train` is not used")
        if not calibrated:
            return setting
        calibration = cast(ReleasedScale, suite.scales[name]).calibration_tokens
        budget = recovery and (recovery.tokens or recovery.steps * recovery.batch * shape.context)
        request = replace(request, tokens=max(budget or 0, calibration) + shape.context)
        source = UNKNOWN_TEXT
        if request.tokenizer:
            source = language_source(settings.replace(long_contexts=None), request)
        train = _in_steps(recovery or setting.train, source, shape, warn if recovery else None)
        return replace(setting, source=source, train=train, calibration_tokens=calibration)

    def _add_entries(self, setting: Setting, sized: list[Sized]) -> None:
        suite, resolution = self.suite, self.resolution
        variants = [each.variant for each in sized]
        baseline = next((each for each in variants if each.name == resolution.baseline), None)
        matches = suite.matches("parameters") and not setting.released
        if variants and not baseline:
            task = f' on task "{setting.task}"' if setting.task else ""
            problem = f'{resolution.baseline} is skipped{task} at scale "{setting.scale}"'
            if matches or suite.matches("cache"):
                raise InputError(f"match: {problem}; choose another baseline")
            if setting.task:
                resolution.warnings.append(
                    f"the baseline {problem}, so nothing there is paired with it"
                )
        adds_seeds = isinstance(suite.seeds, SeedSearch) and suite.trains_at(setting.scale)
        if adds_seeds and variants and not (baseline and len(variants) > 1):
            resolution.warnings.append(
                f"{setting.place} has no interval against the baseline to narrow, "
                f"so it runs {len(suite.first_seeds)} seeds"
            )
        for variant, each in zip(variants, sized, strict=True):
            with located(f'{variant.name} at scale "{setting.scale}"'):
                model = variant.model
                if matches and baseline:
                    model = match_parameters(model, costs(baseline.model).parameters)
                _validate(model)
            entry = Entry(variant.name, setting, variant.pattern, model, each.chosen)
            resolution.entries.append(entry)


def _validate(model: ModelSpec) -> None:
    """Build a model and lay out its cache, so that a plug-in's mistakes show before any job."""
    costs(model)
    list(model.cache_layout().borrowings())


def _has_known_length(source: Source) -> bool:
    """Return whether the tokens of an example are known before the data is prepared."""
    kind = source.data.kind
    return kind == "language" or (source.unknown == "content" and kind != "translation")


def _in_steps(
    train: TrainSettings, source: Source, shape: Shape, warn: Warn | None
) -> TrainSettings:
    """Convert the budget to steps, and refuse data that is too short for the context.

    Tokens are rounded up, and epochs down. A budget that depends on unknown data is left as it is.
    """
    data, steps, examples = cast(TaskData, source.data), train.steps, None
    if not source.unknown:
        with located(source.origin) if source.origin else nullcontext():
            examples = make_task(data, source.arrays, shape.context, 0).examples
    elif train.epochs or not _has_known_length(source):
        return train
    if train.tokens:
        steps = math.ceil(train.tokens / (train.batch * data.example_tokens(shape.context)))
    if train.epochs:
        if examples is None:
            raise InputError(
                "train.epochs: this task never runs out of examples; give steps or tokens"
            )
        steps = max(1, int(train.epochs * examples / train.batch))
    elif warn and examples and steps * train.batch > examples:
        warn(f"the budget repeats the data: {steps * train.batch / examples:.3g} epochs")
    return train.replace(steps=steps, tokens=None, epochs=None)


def _with_usable_contexts(source: Source, shape: Shape, warn: Warn) -> Source:
    """Keep the `long_contexts` that exceed the scale's context and that the model can reach."""
    if not (isinstance(data := source.data, LanguageData) and data.long_contexts):
        return source
    usable = tuple(n for n in data.long_contexts if n > shape.context)
    if shape.position_code == "learned" and max(data.long_contexts) > (shape.table_rows or 0):
        warn("learned positions do not reach past the trained context, so long_contexts is ignored")
        usable = ()
    return replace(source, data=data.replace(long_contexts=usable))

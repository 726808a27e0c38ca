"""The keys that a suite gives to training and to each kind of task."""

import io
import math
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from workers.errors import suggest
from workers.spec.base import Count, Dtype, Size, Spec, Whole, one_form
from workers.spec.data import Problem
from workers.spec.jobs import Holdout
from workers.spec.recipe import (
    CLASSIC_LR,
    WARMUP_FRACTION,
    Fraction,
    OptimiserSettings,
    Positive,
    Recipe,
    RecipeName,
    default_learning_rate,
)
from workers.spec.resources import Resources
from workers.spec.retrieval import RetrievalTest

T = TypeVar("T")
BUDGETS = ("steps", "tokens", "epochs")


def as_list(value: object) -> object:
    if value in ([], None):
        raise ValueError("the list is empty; give at least one value")
    return value if isinstance(value, list | tuple) else [value]


def distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    value, times = Counter(values).most_common(1)[0]
    if times > 1:
        raise ValueError(f"{value} is listed {times} times; list it once")
    return values


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(f'unknown encoding "{name}"; try utf-8, utf-16 or cp1252') from None
    return name


def _two_files(value: object) -> object:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("name the source's file and the target's, such as [train.en, train.de]")
    return value


Listed = Annotated[tuple[T, ...], BeforeValidator(as_list)]
Distinct = Annotated[Listed[T], AfterValidator(distinct)]
Encoding = Annotated[str, AfterValidator(_encoding)]
Scored = Literal["all", "assistant"]
"""Which tokens of a conversation are scored."""
Parallel = Annotated[tuple[str, str], BeforeValidator(_two_files)]


_LISTED_RATES: TypeAdapter[tuple[float, ...]] = TypeAdapter(Distinct[Positive])


def _learning_rates(value: object) -> object:
    if value is None or value == "auto":
        return value
    if isinstance(value, list | tuple) and "auto" in (str(each).lower() for each in value):
        raise ValueError("auto chooses the learning rates itself; write it alone, not in a list")
    if isinstance(value, str) and value.isalpha():
        raise ValueError(f'found "{value}"; write a number, a list of numbers, or `auto`')
    return _LISTED_RATES.validate_python(value)


LearningRates = Annotated[Distinct[Positive] | Literal["auto"] | None, one_form(_learning_rates)]


class TrainSettings(OptimiserSettings):
    recipe: RecipeName = "classic"
    steps: Count = 1000
    tokens: Count | None = None
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    batch: Size = 16
    lr: LearningRates = (CLASSIC_LR,)
    warmup: Whole | None = None
    precision: Literal["auto", Dtype] = "auto"
    micro_batch: Size | None = None
    compile: bool | None = None

    @property
    def budgets(self) -> list[str]:
        """The keys that give a budget here, as opposed to the default one."""
        return [key for key in BUDGETS if key in self.model_fields_set and getattr(self, key)]

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if len(self.budgets) > 1:
            raise ValueError(f"{' and '.join(self.budgets)} are each a budget; keep one")
        return self

    def overridden(self, *others: Self | None) -> Self:
        """Apply each of `others` in turn, and give what none of them sets the recipe's default.

        A later budget replaces an earlier one, whatever their units.
        """
        changes: dict[str, object] = {"lr": None}
        for other in filter(None, others):
            if other.model_fields_set.intersection(BUDGETS):
                changes |= {"tokens": None, "epochs": None}
            changes |= {key: getattr(other, key) for key in other.model_fields_set}
        if changes.get("recipe") == "modern":
            changes.setdefault("final_lr_fraction", 0.0)
        return self.replace(**changes)

    @property
    def searches_lr(self) -> bool:
        return self.lr == "auto"

    def learning_rates(self, width: int) -> tuple[float, ...]:
        """Return the listed learning rates, or else the recipe's default, where a search starts."""
        if isinstance(self.lr, tuple):
            return self.lr
        return (default_learning_rate(self.recipe, width),)

    def job_recipe(self, dtype: Dtype) -> Recipe:
        """Return the recipe of a job. The budget must already be in steps."""
        return Recipe(
            **self.model_dump(include={"steps", "batch", *OptimiserSettings.model_fields}),
            name=self.recipe,
            warmup=math.ceil(WARMUP_FRACTION * self.steps) if self.warmup is None else self.warmup,
            dtype=dtype,
        )


class _Task(Spec):
    train: TrainSettings | None = None
    resources: Resources | None = None


class TextTest(Spec):
    """A further text on which a language task's models are scored."""

    test: str
    context: Size | None = None
    field: str | None = None
    encoding: Encoding | None = None
    score: Scored | None = None


class DownstreamTest(Spec):
    """A task of `lm-eval` on which a language task's models are scored."""

    lm_eval: str
    shots: Annotated[Whole, Field(le=1000)] | None = None
    limit: Count | None = None
    context: Size | None = None
    folder: str = "."

    @property
    def is_file(self) -> bool:
        return self.lm_eval.lower().endswith((".yaml", ".yml"))


class PassKeyTest(Spec):
    """A number that is hidden in the task's test text, at several depths of each context."""

    pass_key: Distinct[Annotated[Size, Field(ge=32)]]
    depths: Annotated[Size, Field(le=100)] = 5
    trials: Annotated[Size, Field(le=1000)] = 2

    @property
    def context(self) -> int:
        return max(self.pass_key)


AnyTest = TextTest | DownstreamTest | PassKeyTest | RetrievalTest


def _named_test(value: object) -> AnyTest:
    if isinstance(value, AnyTest):
        return value
    if isinstance(value, Mapping) and "pass_key" in value:
        return PassKeyTest.model_validate(value)
    if isinstance(value, Mapping) and "retrieval" in value:
        return RetrievalTest.model_validate(value)
    if isinstance(value, Mapping) and "lm_eval" in value:
        return DownstreamTest.model_validate(value)
    return TextTest.model_validate({"test": value} if isinstance(value, str) else value)


class LanguageSettings(_Task):
    kind: Literal["language"] = "language"
    corpus: str | None = None
    validation: str | None = None
    test: str | None = None
    field: str | None = None
    score: Scored = "all"
    tokenizer: str = "bytes"
    encoding: Encoding = "utf-8"
    holdout: Holdout = Holdout()
    max_tokens: Count | None = None
    long_contexts: Distinct[Size] | None = None
    windows: tuple[Whole, Whole] | None = None
    tests: dict[str, Annotated[AnyTest, one_form(_named_test)]] | None = None

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.corpus or self.test or self.tests):
            raise ValueError("corpus: this key is required; add it")
        if self.windows and self.long_contexts:
            raise ValueError("windows: each of long_contexts has other windows; keep one key")
        return self


class SyntheticSettings(_Task):
    kind: Literal["synthetic"] = "synthetic"
    problem: Problem
    length: Annotated[Size, Field(ge=2, le=4096)] = 16
    examples: Annotated[Count, Field(le=1_000_000)] = 50_000


class RecallSettings(_Task):
    kind: Literal["recall"] = "recall"
    pairs: Distinct[Size] = (4,)
    symbols: Annotated[Size, Field(ge=4)] = 64


class ImageSourceSettings(_Task):
    dataset: str
    image_field: str | None = None
    label_field: str | None = None
    size: Annotated[Size, Field(le=1024)] | None = None


class ImageSettings(ImageSourceSettings):
    kind: Literal["images"] = "images"
    patch: Size | None = None


class SetSettings(ImageSourceSettings):
    kind: Literal["set-anomaly"] = "set-anomaly"
    features: str
    feature_size: Annotated[Size, Field(le=1024)] = 224
    set_size: Annotated[Size, Field(ge=3, le=1024)] = 10
    max_images: Count | None = None


class TranslationSettings(_Task):
    kind: Literal["translation"] = "translation"
    corpus: Parallel
    validation: Parallel | None = None
    test: Parallel | None = None
    tokenizer: str = "bpe"
    bpe_size: Annotated[Size, Field(ge=257, le=1_000_000)] = 8000
    encoding: Encoding = "utf-8"
    holdout: Holdout = Holdout(max_bytes=200_000)
    label_smoothing: Fraction = 0.1
    too_long: Literal["refuse", "skip"] = "refuse"


AnyTask = (
    LanguageSettings
    | SyntheticSettings
    | RecallSettings
    | ImageSettings
    | SetSettings
    | TranslationSettings
)
TASK_KINDS: dict[str, type[AnyTask]] = {
    each.model_fields["kind"].default: each for each in get_args(AnyTask)
}


def _by_kind(value: object) -> AnyTask:
    if isinstance(value, AnyTask):
        return value
    kind = str(value.get("kind", "language") if isinstance(value, Mapping) else "language")
    if kind == "None":
        raise ValueError(f"kind: it has no value; choose from {', '.join(TASK_KINDS)}")
    if kind.lower() not in TASK_KINDS:
        raise ValueError(f'kind: unknown task "{kind}"; {suggest(kind, TASK_KINDS)}')
    return TASK_KINDS[kind.lower()].model_validate(value)


TaskSettings = Annotated[AnyTask, one_form(_by_kind)]

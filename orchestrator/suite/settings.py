"""The suite file: its keys, their types and their defaults."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)

from orchestrator.suite.match import Match, Matched
from orchestrator.suite.question import Question
from orchestrator.suite.stored_run import StoredRun
from orchestrator.units import BYTE_UNITS, read_amount
from workers.errors import InputError, located, suggest
from workers.spec.base import Count, Dtype, Size, Spec, Whole, is_none, one_form
from workers.spec.hosted import BackendName
from workers.spec.resources import Resources
from workers.spec.settings import Distinct, Listed, TaskSettings, TrainSettings
from workers.spec.shape import Depth, PositionCode, Shape, Style, Taps, default_ffn

_PAPER = {"style": "gpt2", "vocab": 50_304, "context": 2048}
PRESETS = {
    "paper-300m": {**_PAPER, "layers": 20, "width": 1024, "heads": 16},
    "paper-1.2b": {**_PAPER, "layers": 22, "width": 2048, "heads": 32},
}

# A search stops too early whenever its first few seeds happen to agree. With a first round of four
# seeds, 95% intervals then cover 92% or less; with six, about 93% (benchmarks/coverage.py).
FIRST_ROUND_SEEDS = 6
FEWEST_SEEDS = 4  # with a `max` of 4 or 5 there is a single round, so none can stop early
MAX_DOUBLINGS = 6  # how far `lr: auto` may go from the recipe's default, up or down
MAX_LEARNING_RATES = MAX_DOUBLINGS + 2  # the default, one neighbour, and the other direction


def check_label(text: str) -> str:
    controls = any(unicodedata.category(character) in ("Cc", "Cs") for character in text)
    if controls or not text.strip() or len(text) > 100:
        raise InputError(f"{text!r:.60} is not a valid name; use 1 to 100 printable characters")
    return text


Label = Annotated[str, AfterValidator(check_label)]


class SeedSearch(Spec):
    """Adds seeds until each paired interval is within ±`within`, or `max` seeds have run."""

    within: Annotated[float, Field(gt=0, le=1e6)]
    max: Annotated[Whole, Field(json_schema_extra={"minimum": FEWEST_SEEDS})] = 12

    @field_validator("max")
    @classmethod
    def _holds_a_first_round(cls, value: int) -> int:
        if value < FEWEST_SEEDS:
            raise ValueError(
                f"the first round needs at least {FEWEST_SEEDS} seeds, but found {value}; "
                "raise it, or list the seeds, as in `seeds: [0, 1, 2]`"
            )
        return value

    @property
    def first_round(self) -> int:
        """The number of seeds that every variant runs."""
        return min(FIRST_ROUND_SEEDS, self.max)

    def next_round(self, seeds: int) -> int:
        """Return the number of seeds after a round that adds a quarter, and at least two."""
        return min(self.max, seeds + max(2, seeds // 4))


_LISTED_SEEDS: TypeAdapter[tuple[int, ...]] = TypeAdapter(Distinct[Whole])


def _seeds(value: object) -> object:
    if isinstance(value, dict | SeedSearch):
        return SeedSearch.model_validate(value)
    return _LISTED_SEEDS.validate_python(value)


def _memory(text: str) -> str:
    if not 1 <= (read_amount(text, BYTE_UNITS) or 0) < 2**60:
        raise ValueError(f"cannot read {text!r:.40} as an amount of memory; write one such as 2GiB")
    return text


class DecodeSettings(Spec):
    contexts: Distinct[Size]
    batches: Distinct[Size] = (1,)
    memory: Distinct[Annotated[str, BeforeValidator(str), AfterValidator(_memory)]] | None = None
    max_batch: Size = 512
    precision: Literal["auto", Dtype] = "auto"
    turns: Annotated[Size, Field(le=1000)] = 5
    within: Annotated[float, Field(gt=0, le=100)] | None = 2
    max_turns: Annotated[Size, Field(le=3000)] | None = None
    prefill: bool = True
    kernels: Literal["fast", "plain"] = "fast"

    @property
    def memory_bytes(self) -> list[int]:
        return sorted({int(read_amount(text, BYTE_UNITS) or 0) for text in self.memory or ()})


class _AnyScale(Spec):
    variants: Listed[str] | None = None
    tasks: Listed[str] | None = None
    train: TrainSettings | None = None
    decode: DecodeSettings | None = None
    resources: Resources | None = None


class ReleasedScale(_AnyScale):
    """A released model, whose config.json gives its shape."""

    model: Annotated[str, Field(min_length=1)]
    context: Size
    calibration_tokens: Count = 16_384
    backend: Literal["auto", BackendName] = "auto"


class Scale(_AnyScale):
    preset: str | None = None
    layers: Depth
    width: Size
    heads: Size
    context: Size | None = None
    head_dim: Size | None = None
    ffn: Size | None = None
    vocab: Size = 1
    style: Style = "llama"
    positions: PositionCode | None = None
    convolution: Taps | None = None

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, data: Any) -> Any:
        data = {"preset": data} if isinstance(data, str) else data
        if not isinstance(data, dict) or is_none(data.get("preset")):
            return data
        name = str(data["preset"])
        if name.lower() not in PRESETS:
            raise ValueError(f'unknown preset "{name}"; {suggest(name, PRESETS)}')
        return PRESETS[name.lower()] | data

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.head_dim is None and self.width % self.heads:
            raise ValueError(
                f"{self.heads} heads do not divide a width of {self.width}; "
                "change heads or width, or set head_dim"
            )
        return self

    def shape(self, tokenizer_vocab: int, context: int | None = None) -> Shape:
        """Return the scale's model shape. `context` is used if the scale sets none."""
        if not (self.context or context):
            raise InputError("context: this key is required, since no task sets it; add it")
        return Shape.parse(
            self.model_dump(include={"layers", "width", "heads", "style", "convolution"})
            | {
                "context": self.context or context,
                "head_dim": self.head_dim or self.width // self.heads,
                "ffn": self.ffn or default_ffn(self.width, self.style),
                "vocab": max(self.vocab, tokenizer_vocab),
            }
        ).with_positions(self.positions)


def _scale(value: object) -> Scale | ReleasedScale:
    if isinstance(value, Scale | ReleasedScale):
        return value
    if not (isinstance(value, dict) and "model" in value):
        return Scale.model_validate(value)
    for key in value:
        if key in Scale.model_fields and key not in ReleasedScale.model_fields:
            raise ValueError(f"{key}: a released model has its own shape; drop it, or `model`")
    return ReleasedScale.model_validate(value)


def named_test_label(task: str, test: str) -> str:
    """Return the task under which the results of one of a task's named `tests` appear."""
    return f"{task}/{test}"


def split_task_label(tasks: Mapping[str, Any], label: str) -> tuple[str, str | None]:
    """Return the task and the named test of a result, given the `tasks` of a stored suite."""
    for task, keys in tasks.items():
        for test in keys.get("tests") or ():
            if named_test_label(task, test) == label:
                return task, test
    return label, None


class Suite(Spec):
    name: Label
    variants: Listed[Any]
    baseline: str | None = None
    seeds: Annotated[Distinct[Whole] | SeedSearch, one_form(_seeds)] = (0,)
    scales: Annotated[
        dict[Label, Annotated[Scale | ReleasedScale, one_form(_scale)]], Field(min_length=1)
    ]
    tasks: dict[Label, TaskSettings] | None = None
    train: TrainSettings | None = None
    decode: DecodeSettings | None = None
    match: Match | None = None
    plugins: Listed[str] | None = None
    resources: Resources = Resources()
    repeats: StoredRun | None = None
    shrink: Question | None = None

    @field_validator("scales", mode="before")
    @classmethod
    def _name_presets(cls, value: object) -> object:
        names = [value] if isinstance(value, str) else value
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return {name.lower(): name for name in names}
        return value

    @model_validator(mode="after")
    def _tests_have_labels_of_their_own(self) -> Self:
        labels = set(self.tasks or ())
        for task, settings in (self.tasks or {}).items():
            for test in getattr(settings, "tests", None) or ():
                if (label := named_test_label(task, check_label(test))) in labels:
                    raise ValueError(f'tasks.{task}.tests: "{label}" is taken; rename {test}')
                labels.add(label)
        return self

    @property
    def first_seeds(self) -> Sequence[int]:
        """The listed seeds, or those of a search's first round."""
        return range(self.seeds.first_round) if isinstance(self.seeds, SeedSearch) else self.seeds

    def matches(self, what: Matched) -> bool:
        return what in (self.match if isinstance(self.match, tuple) else (self.match,))

    def task(self, name: str) -> TaskSettings:
        return (self.tasks or {})[name]

    def tasks_of(self, scale: str) -> list[str]:
        own = self.scales[scale]
        limited = "tasks" in own.model_fields_set
        return [task for task in self.tasks or () if not limited or task in (own.tasks or ())]

    def scales_of(self, task: str) -> list[str]:
        return [scale for scale in self.scales if task in self.tasks_of(scale)]

    def decode_settings(self, scale: str) -> DecodeSettings | None:
        own = self.scales[scale]
        return own.decode if "decode" in own.model_fields_set else self.decode

    def train_settings(self, scale: str, task: str | None) -> TrainSettings:
        of_task = self.task(task).train if task else None
        return TrainSettings().overridden(self.train, self.scales[scale].train, of_task)

    def recovery_settings(self, scale: str, task: str | None) -> TrainSettings | None:
        """Return how a released model's conversions are trained, or None if there is no budget."""
        own, of_task = self.scales[scale], self.task(task).train if task else None
        refuses = "train" in own.model_fields_set and own.train is None
        given = [each for each in (None if refuses else self.train, own.train, of_task) if each]
        if not any(each.budgets for each in given):
            return None
        train = TrainSettings(batch=1, weight_decay=0, final_lr_fraction=0).overridden(*given)
        return train.replace(recipe="recovery", dropout=0.0)

    def trains_at(self, scale: str) -> bool:
        """Return whether models are trained from scratch at this scale."""
        return isinstance(self.scales[scale], Scale) and bool(self.tasks_of(scale))

    def largest_budget(self, task: str) -> int | None:
        """Return the most tokens that any scale trains on, or None if one counts in epochs."""
        budgets = []
        for name in filter(self.trains_at, self.scales_of(task)):
            train = self.train_settings(name, task)
            step = train.batch * (self.scales[name].context or 1)
            steps = math.ceil(train.tokens / step) if train.tokens else train.steps
            budgets.append(0 if train.epochs else steps * step)
        return max(budgets, default=1) if all(budgets) else None

    def resources_of(self, scale: str, task: str | None = None) -> Resources:
        of_task = self.task(task).resources if task else None
        with located("resources"):
            return self.resources.overridden(self.scales[scale].resources, of_task)

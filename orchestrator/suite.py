"""The suite file: its keys, their types and their defaults."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from orchestrator.yaml_text import parse_yaml
from workers.errors import InputError, located, suggest
from workers.spec.base import Dtype, Size, Spec, Whole
from workers.spec.resources import Resources
from workers.spec.settings import BUDGETS, Distinct, Listed, TaskSettings, TrainSettings
from workers.spec.shape import Depth, PositionCode, Shape, Style, default_ffn

MAX_SUITE_BYTES = 256 * 1024
READY = Path(__file__).parent / "ready_suites"
START = "`qkvbench init` writes a suite to start from"
_PAPER = {"style": "gpt2", "vocab": 50_304, "context": 2048}
PRESETS = {
    "paper-300m": {**_PAPER, "layers": 20, "width": 1024, "heads": 16},
    "paper-1.2b": {**_PAPER, "layers": 22, "width": 2048, "heads": 32},
}


def check_label(text: str) -> str:
    controls = any(unicodedata.category(character) in ("Cc", "Cs") for character in text)
    if controls or not text.strip() or len(text) > 100:
        raise InputError(f"{text!r:.60} is no name; use 1 to 100 printable characters")
    return text


Label = Annotated[str, AfterValidator(check_label)]


class DecodeSettings(Spec):
    contexts: Distinct[Size]
    batches: Distinct[Size] = (1,)
    precision: Literal["auto", Dtype] = "auto"
    turns: Annotated[int, Field(ge=1, le=1000)] = 5
    prefill: bool = True
    kernels: Literal["fast", "plain"] = "fast"


class Scale(Spec):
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
    variants: Listed[str] | None = None
    tasks: Listed[str] | None = None
    train: TrainSettings | None = None
    decode: DecodeSettings | None = None
    resources: Resources | None = None

    @model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, data: Any) -> Any:
        data = {"preset": data} if isinstance(data, str) else data
        if not isinstance(data, dict) or data.get("preset") is None:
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
        """`context` stands in where the scale has none."""
        if not (self.context or context):
            raise InputError("context: the scale needs this key here; add it")
        return Shape.parse(
            self.model_dump(include={"layers", "width", "heads", "style"})
            | {
                "context": self.context or context,
                "head_dim": self.head_dim or self.width // self.heads,
                "ffn": self.ffn or default_ffn(self.width, self.style),
                "vocab": max(self.vocab, tokenizer_vocab),
            }
        ).with_positions(self.positions)


class Suite(Spec):
    name: Label
    variants: Listed[Any]
    baseline: str | None = None
    seeds: Distinct[Whole] = (0,)
    scales: Annotated[dict[Label, Scale], Field(min_length=1)]
    tasks: dict[Label, TaskSettings] | None = None
    train: TrainSettings | None = None
    decode: DecodeSettings | None = None
    match: Literal["parameters"] | None = None
    plugins: Listed[str] | None = None
    resources: Resources = Resources()

    @field_validator("scales", mode="before")
    @classmethod
    def _name_presets(cls, value: object) -> object:
        names = [value] if isinstance(value, str) else value
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return {name.lower(): name for name in names}
        return value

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
        of_task = self.tasks[task].train if self.tasks and task else None
        return TrainSettings().overridden(self.train, self.scales[scale].train, of_task)

    def resources_of(self, scale: str, task: str | None = None) -> Resources:
        of_task = self.tasks[task].resources if self.tasks and task else None
        with located("resources"):
            return self.resources.overridden(self.scales[scale].resources, of_task)


@dataclass(frozen=True)
class SuiteFile:
    path: Path
    suite: Suite


def _override(data: dict[str, Any], assignment: str) -> None:
    path, equals, text = assignment.partition("=")
    if not equals or not path.strip():
        raise InputError("write KEY=VALUE, such as train.steps=50")
    *parents, last = path.strip().split(".")
    while parents:
        # A name may hold dots itself, as paper-1.2b does.
        taken = next((n for n in range(len(parents), 1, -1) if ".".join(parents[:n]) in data), 1)
        key, parents = ".".join(parents[:taken]), parents[taken:]
        if data.get(key) is None:
            data[key] = {}
        if not isinstance(data := data[key], dict):
            raise InputError(f"{key} has no keys of its own; set all of it")
    if last in BUDGETS and path.strip().endswith(f"train.{last}"):
        for budget in BUDGETS:
            data.pop(budget, None)
    data[last] = parse_yaml(text)


def read_limited(path: Path) -> bytes:
    """A suite or a plug-in."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SUITE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}; check the path") from None
    if len(content) > MAX_SUITE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_SUITE_BYTES:,} bytes; split it")
    return content


def ready_suites() -> dict[str, Path]:
    """Those that ship with the package, by name."""
    return {path.stem: path for path in sorted(READY.glob("*.yaml"))}


def _find(path: Path) -> Path:
    ready = ready_suites()
    if str(path) in ready and not path.is_file():  # its data may be in a folder of its name
        return ready[str(path)]
    if not path.exists():
        raise InputError(f"no such file; {START}, and the ready ones are {', '.join(ready)}")
    return path


def load_suite(path: Path, overrides: Sequence[str] = ()) -> SuiteFile:
    """From a file, or by a ready suite's name. The latter's paths start from the current folder."""
    with located(path):
        data = parse_yaml(read_limited(_find(path)))
        if not isinstance(data, dict):
            raise InputError(f"it holds no `key: value` pairs; {START}")
        for assignment in overrides:
            with located(f"--set {assignment}"):
                _override(data, assignment)
        return SuiteFile(path, Suite.parse({"name": path.stem} | data))

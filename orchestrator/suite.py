"""The suite file: its keys, their types and their defaults."""

import io
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from orchestrator.yaml_text import parse_yaml
from workers.errors import InputError, located, suggest
from workers.spec.base import Count, Dtype, Size, Spec, Whole
from workers.spec.jobs import Holdout, Optimiser, Rate
from workers.spec.shape import Depth, Shape, Style, default_ffn

MAX_SUITE_BYTES = 256 * 1024
_PAPER = {"style": "gpt2", "vocab": 50_304, "context": 2048}
PRESETS = {
    "paper-300m": {**_PAPER, "layers": 20, "width": 1024, "heads": 16},
    "paper-1.2b": {**_PAPER, "layers": 22, "width": 2048, "heads": 32},
}

T = TypeVar("T")


def _listed(value: object) -> object:
    if value == []:
        raise ValueError("the list is empty; give at least one value")
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    value, times = Counter(values).most_common(1)[0]
    if times > 1:
        raise ValueError(f"{value} is listed {times} times; list it once")
    return values


def check_label(text: str) -> str:
    controls = any(unicodedata.category(character) in ("Cc", "Cs") for character in text)
    if controls or not text.strip() or len(text) > 100:
        raise InputError(f"{text!r:.60} is no name; use 1 to 100 printable characters")
    return text


Listed = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Distinct = Annotated[Listed[T], AfterValidator(_distinct)]
Label = Annotated[str, AfterValidator(check_label)]


class TrainSettings(Optimiser):
    steps: Count = 1000
    batch: Size = 16
    lr: Distinct[Rate] = (1e-3,)
    warmup: Whole | None = None
    precision: Literal["auto", Dtype] = "auto"
    micro_batch: Size | None = None
    compile: bool | None = None

    def overridden(self, *others: Self | None) -> Self:
        changes = {
            key: getattr(other, key) for other in others if other for key in other.model_fields_set
        }
        return self.replace(**changes)


class Scale(Spec):
    preset: str | None = None
    layers: Depth
    width: Size
    heads: Size
    context: Size
    head_dim: Size | None = None
    ffn: Size | None = None
    vocab: Size = 1
    style: Style = "llama"
    train: TrainSettings | None = None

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

    def shape(self, tokenizer_vocab: int) -> Shape:
        return Shape.parse(
            self.model_dump(include={"layers", "width", "heads", "context", "style"})
            | {
                "head_dim": self.head_dim or self.width // self.heads,
                "ffn": self.ffn or default_ffn(self.width, self.style),
                "vocab": max(self.vocab, tokenizer_vocab),
            }
        )


class LanguageSettings(Spec):
    kind: Literal["language"] = "language"
    corpus: str
    validation: str | None = None
    test: str | None = None
    tokenizer: Literal["bytes"] = "bytes"
    encoding: str = "utf-8"
    holdout: Holdout = Holdout()
    train: TrainSettings | None = None

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except LookupError:
            raise ValueError(f'unknown encoding "{name}"; try utf-8, utf-16 or cp1252') from None
        return name


class DecodeSettings(Spec):
    contexts: Distinct[Size]
    batches: Distinct[Size] = (1,)
    precision: Literal["auto", Dtype] = "auto"
    turns: Annotated[int, Field(ge=1, le=1000)] = 5
    prefill: bool = True
    kernels: Literal["fast", "plain"] = "fast"


class Resources(Spec):
    """What one training job gets. A timing job always gets its device alone."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    cpus: Size | None = None


class Suite(Spec):
    name: Label
    variants: Listed[Any]
    baseline: str | None = None
    seeds: Distinct[Whole] = (0,)
    scales: Annotated[dict[Label, Scale], Field(min_length=1)]
    tasks: dict[Label, LanguageSettings] | None = None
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


def load_suite(path: Path, overrides: Sequence[str] = ()) -> SuiteFile:
    with located(path):
        data = parse_yaml(read_limited(path)) if path.exists() else None
        if not isinstance(data, dict):
            problem = "it holds no `key: value` pairs" if path.exists() else "no such file"
            raise InputError(f"{problem}; `qkvbench init` writes a suite to start from")
        for assignment in overrides:
            with located(f"--set {assignment}"):
                _override(data, assignment)
        return SuiteFile(path, Suite.parse({"name": path.stem} | data))

"""The base of every spec: strict parsing with readable errors, and a stable hash.

A spec is an immutable description of something, such as a model or a job, as plain data.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from workers.errors import InputError, suggest


def _read_count(value: object) -> object:
    """Accept 1e6 as a count. Refuse [4,096] and 1.000, which would be read as 4, 96 and 1."""
    if isinstance(value, str) and re.fullmatch(r"0\d\d|\d+\.000", value):
        raise ValueError(f"{value} looks like thousands with a separator; write digits only")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
        return float(value)
    return value


def _choices(annotation: object) -> list[object]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def is_none(value: object) -> bool:
    """Return whether a suite gives no value, as null or as the word `none`."""
    return value is None or (isinstance(value, str) and value.lower() == "none")


def _read_word(value: object, annotation: object) -> object:
    """Accept a choice such as `llama` in any letter case, and `none` for an optional value.

    Where `none` is one of the choices, as in `positions: none`, it is that choice.
    """
    if isinstance(value, list) and get_origin(annotation) in (list, tuple):
        return [_read_word(each, get_args(annotation)[0]) for each in value]
    if not isinstance(value, str) or value in (choices := _choices(annotation)):
        return value
    for choice in choices:
        if str(choice).lower() == value.lower():
            return choice
    return None if is_none(value) and NoneType in get_args(annotation) else value


def one_form(validate: Callable[[Any], object]) -> WrapValidator:
    """Validate a union with a function that picks its form.

    Pydantic's own unions report a mistake once for every form, with each class's name in the key.
    """
    return WrapValidator(lambda value, _: validate(value))


Whole = Annotated[int, BeforeValidator(_read_count), Field(ge=0, le=10**12)]
Count = Annotated[Whole, Field(ge=1)]
Size = Annotated[int, BeforeValidator(_read_count), Field(ge=1, le=2**24)]
Dtype = Literal["float32", "bfloat16"]
DeviceKind = Literal["cpu", "cuda"]

ELEMENT_BYTES: dict[Dtype, int] = {"float32": 4, "bfloat16": 2}


class Spec(BaseModel):
    """An immutable record.

    A field's default must be its neutral value and must never change: `digest` leaves defaults
    out, so that a new setting does not orphan stored results.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    _labels: ClassVar[tuple[str, ...]] = ()
    """The fields that change no result, and that `digest` therefore leaves out."""

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, data: Any, info: ValidationInfo) -> Any:
        """Refuse unknown keys, and read the words that a user typed."""
        if not isinstance(data, Mapping):
            return data
        fields = cls.model_fields
        for key in data:
            if key not in fields:
                context = {"key": key, "way_out": suggest(key, fields)}
                raise PydanticCustomError("unknown_key", "unknown key; {way_out}", context)
        if info.mode == "json":  # a spec's own dump, in which "none" is only text
            return data
        return {key: _read_word(value, fields[key].annotation) for key, value in data.items()}

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate a user's data, reporting the first mistake as an `InputError`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(_describe(error.errors()[0])) from None

    def replace(self, **changes: object) -> Self:
        """Return a copy with some fields changed. The new values are not validated."""
        # `model_copy` would also copy a job's cached id.
        fields: dict[str, Any] = {name: getattr(self, name) for name in type(self).model_fields}
        fields.update(changes)
        return self.model_construct(**fields)


def _as_typed(value: object) -> str:
    """Show a value from a suite in the user's terms, which do not include Python's None."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_typed, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_as_typed(each)}" for key, each in value.items()) + "}"
    return "nothing" if value is None else repr(value)


def _describe(error: ErrorDetails) -> str:
    path = [part for part in error["loc"] if part != "[key]"]
    found = _as_typed(error["input"])[:60]
    match error["type"]:
        case "unknown_key":
            path.append(error["ctx"]["key"])
            problem = error["msg"]
        case "missing":
            problem = "this key is required; add it"
        case "value_error":
            problem = str(error["ctx"]["error"])
        case "model_type" | "dict_type":
            problem = f"write `key: value` pairs here, not {found}"
        case _:
            problem = f"{error['msg'].replace('Input should', 'must')}, but found {found}"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"{key.removeprefix('.')}: {problem}" if key else problem


def _hashed_fields(spec: Spec) -> dict[str, object]:
    return {
        name: value
        for name, field in type(spec).__pydantic_fields__.items()
        if name not in spec._labels
        if (value := getattr(spec, name)) != field.default or name == "kind"
    }


def digest(*parts: object) -> str:
    """Return a short hash of the content of specs and plain data."""
    text = json.dumps(parts, default=_hashed_fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:20]

"""Reads and validates the keys of one config.json, as transformers has filled them in."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from workers.errors import InputError

MAX_SIZE = 2**24
MAX_LAYERS = 1024


def shown(value: object) -> str:
    """Return a value as JSON writes it, shortened for a message."""
    if value is None:
        return "no value"
    if isinstance(value, Mapping):
        return "an object"
    if isinstance(value, list) and any(isinstance(item, list | Mapping) for item in value):
        return "a nested list"
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def whole(key: str, value: object, least: int = 1, most: int = MAX_SIZE) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not least <= value <= most:
        raise InputError(
            f"{key}: found {shown(value)}; write a whole number from {least} to {most:,}"
        )
    return value


@dataclass(frozen=True)
class Config:
    model_type: str
    values: Mapping[str, object]
    """What the file states."""
    filled: Mapping[str, object]
    """The same after transformers has applied its defaults and derived the other keys."""
    prefix: str = ""
    """The path of this section within the file, for messages."""
    synonyms: Mapping[str, str] = field(default_factory=dict)
    own: Collection[str] = ()
    """The keys that transformers knows for this model type."""
    defaults: Collection[str] = ()
    """The sizes for which transformers used its default."""
    read: set[str] = field(default_factory=set)
    """The keys that were used so far. The others are checked by `unread_keys`."""
    assumed: dict[str, object] = field(default_factory=dict)
    """The defaults used so far."""

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.prefix}{key}: {problem}")

    def names(self, key: str) -> list[str]:
        """Return all names of a key, starting with the one that this model type uses."""
        own = self.synonyms.get(key, key)
        others = (name for name, target in self.synonyms.items() if target == own != name)
        return [own, *others]

    def with_synonyms(self, key: str, *others: str) -> Self:
        """Return a config with further names for `key`, which transformers does not read."""
        synonyms = {name: self.names(key)[0] for name in others if name not in self.own}
        stated = [self.values[name] for name in synonyms if self.values.get(name) is not None]
        config = self.overridden({key: stated[0]}) if stated else self
        return replace(config, synonyms=synonyms | {**self.synonyms})

    def overridden(self, values: Mapping[str, object]) -> Self:
        return replace(self, filled={**self.filled, **values})

    def _lookup(self, key: str) -> tuple[str, object]:
        """Return the key as the file spells it, and its value."""
        names, value = self.names(key), self.filled.get(key)
        self.read.update(names)
        stated = [name for name in names if self.values.get(name) is not None]
        for name in stated[1:]:
            if self.values[name] != self.values[stated[0]]:
                raise self.error(
                    name,
                    f"found {shown(self.values[name])}, but {stated[0]} means the same and is "
                    f"{shown(self.values[stated[0]])}; remove the wrong one",
                )
        if not stated and names[0] in self.defaults:
            self.assumed.setdefault(names[0], value)
        return (stated or names)[0], value

    def get(self, key: str) -> object:
        return self._lookup(key)[1]

    def size(
        self, key: str, otherwise: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        """Return a whole number. `otherwise` replaces a null, or a missing key with no default."""
        name, value = self._lookup(key)
        if value is None and otherwise is None:
            raise self.error(name, f"{self.model_type} needs a number here; add it")
        return whole(self.prefix + name, otherwise if value is None else value, least, most)

    def optional_size(self, key: str) -> int | None:
        return None if self.get(key) is None else self.size(key)

    def depth(self) -> int:
        return self.size("num_hidden_layers", most=MAX_LAYERS)

    def flag(self, key: str, otherwise: bool = False) -> bool:
        value = self.get(key)
        if value is not None and not isinstance(value, bool):
            raise self.error(key, f"found {shown(value)}; write true or false")
        return otherwise if value is None else value

    def items(self, key: str) -> list[object]:
        """Return a list with an entry for each layer."""
        value, depth = self.get(key), self.depth()
        if not isinstance(value, list):
            raise self.error(key, f"found {shown(value)}; write a list, an entry for each layer")
        if len(value) != depth:
            raise self.error(
                key, f"has {len(value)} entries for {depth} layers; give one for each layer"
            )
        return value

    def numbers(self, key: str, most: int) -> list[int]:
        items = enumerate(self.items(key))
        return [whole(f"{self.prefix}{key}[{i}]", item, 0, most) for i, item in items]

    def choices(self, key: str, known: Collection[str]) -> list[str]:
        return [self.choice(f"{key}[{i}]", item, known) for i, item in enumerate(self.items(key))]

    def choice(self, key: str, value: object, known: Collection[str]) -> str:
        if not isinstance(value, str) or value not in known:
            raise self.error(
                key,
                f"{shown(value)} is not known for {self.model_type}, so its cache cannot be "
                f"sized; known here: {', '.join(known) or 'nothing'}",
            )
        return value

    def section(self, key: str) -> "Config":
        value = self.get(key)
        if value is not None and not isinstance(value, Mapping):
            raise self.error(key, f"found {shown(value)}; write an object")
        return Config(self.model_type, value or {}, value or {}, f"{self.prefix}{key}.")

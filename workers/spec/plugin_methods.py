"""A plug-in's *methods* are its cache formats and its eviction rules.

Specs name a method as they name a built-in one. That name carries the plug-in's code to wherever it
is copied, pickled or stored, so no registry holds it, and two plug-ins of one name never meet.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Annotated, Any, Self

from pydantic import GetPydanticSchema, WrapSerializer

from workers.cache.eviction import RULES, Eviction, rule_named
from workers.cache.formats import FORMATS, CacheFormat, format_named
from workers.errors import InputError
from workers.spec.base import Spec, is_none, one_form
from workers.spec.plugin import Plugin, PluginSpec, users_code


class MethodName(str):
    """A name such as "my-format@1f0c9a3e", which ends in a hash of the code that it carries."""

    spec: PluginSpec

    def __new__(cls, spec: PluginSpec) -> Self:
        name = super().__new__(cls, f"{spec.name}@{spec.code.fingerprint[:8]}")
        name.spec = spec
        return name

    def __reduce__(self) -> tuple[type[Self], tuple[PluginSpec]]:
        return type(self), (self.spec,)

    def method(self, kind: type) -> object:
        """Return the format or the rule, which must be of this base class."""
        found = methods_of(self.spec.allowed_code()).get(self.spec.name)
        if not isinstance(found, kind):
            raise InputError(
                f'"{self.spec.name}" is no {kind.__name__}; write a format under `cache`, and a '
                "rule under `evict`"
            )
        return found


@cache
def methods_of(plugin: Plugin) -> dict[str, CacheFormat | Eviction]:
    """Run the code, and return the formats and rules that its file defines, by their own names."""
    methods = {}
    for found in plugin.defined(CacheFormat, Eviction):
        if "name" not in vars(found):  # a base of the others
            continue
        name = str(found.name).lower()
        if not re.fullmatch(r"\w[\w.+-]*", name) or is_none(name):
            raise InputError(f'{found.__name__}: "{name}" is no name; write one such as "my-name"')
        if name in FORMATS or name in RULES or name in methods:
            raise InputError(f'the name "{name}" is taken; give {found.__name__} another `name`')
        if inspect.isabstract(found):
            missing = ", ".join(sorted(found.__abstractmethods__))
            raise InputError(f"{found.__name__} must also define {missing}")
        # Planning asks for sizes, and a mistake there is the user's. No engine runs a plug-in.
        sizes = "row_bytes" if issubclass(found, CacheFormat) else "head_state"
        members = {sizes: users_code()(getattr(found, sizes)), "engine": None}
        members["name"] = MethodName(PluginSpec(name=name, settings="{}", **vars(plugin)))
        with users_code():
            methods[name] = type(found.__name__, (found,), members)()
    return methods


def with_methods(written: Any, methods: Mapping[str, CacheFormat | Eviction]) -> Any:
    """Return a value from a suite, in which each of these methods has its full name."""
    match written:
        case str() if written.lower() in methods:
            return methods[written.lower()].name
        case list() | tuple():
            return [with_methods(each, methods) for each in written]
        case Mapping():
            return {key: with_methods(each, methods) for key, each in written.items()}
    return written


def plugins_in(value: object) -> Iterator[PluginSpec]:
    """Yield each plug-in that a spec names: its mixers and its methods."""
    if isinstance(value, PluginSpec | MethodName):
        yield value if isinstance(value, PluginSpec) else value.spec
    elif isinstance(value, Spec | tuple):
        for each in value:  # a spec yields pairs of a field's name and value
            yield from plugins_in(each)


def _reader(named: Callable[[object], CacheFormat | Eviction]) -> Callable[[object], str]:
    def read(name: object) -> str:
        """Return a name as specs hold it. A stored plug-in is read, and not run."""
        if isinstance(name, Mapping) and name.get("kind") == "plugin":
            return MethodName(PluginSpec.model_validate(name))
        if isinstance(name, MethodName) and not name.spec.is_allowed:
            return name
        return named(name).name

    return read


def _write(name: object, plain: Callable[[object], object]) -> object:
    return name.spec.model_dump(mode="json") if isinstance(name, MethodName) else plain(name)


def _schema(names: Iterable[str]) -> GetPydanticSchema:
    """Any name is allowed, since a plug-in may define it."""
    return GetPydanticSchema(
        get_pydantic_json_schema=lambda *_: {"type": "string", "examples": [*names]}
    )


format_name, rule_name = _reader(format_named), _reader(rule_named)
FormatName = Annotated[str, one_form(format_name), WrapSerializer(_write), _schema(FORMATS)]
RuleName = Annotated[str, one_form(rule_name), WrapSerializer(_write), _schema(RULES)]

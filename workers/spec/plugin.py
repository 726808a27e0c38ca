"""A plug-in is a user's mixer. Jobs carry its source, so that any worker can run it.

A store holds those jobs, and anyone may have written a store. So a spec runs its code only in a
process that has been given that code in another way.
"""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from workers.errors import InputError
from workers.spec.base import digest
from workers.spec.cache import Slot
from workers.spec.mixer import MixerSpec
from workers.spec.plugin_import import Modules, import_sources
from workers.spec.shape import Shape

if TYPE_CHECKING:
    from workers.mixers.base import Mixer

_PREFIX = "qkvbench_plugin_"
UNNAMED_FILE = "plugin.py"


def describe_fault(error: Exception) -> str:
    """Describe an exception in one line, with the line of the plug-in that led to it."""
    places = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    problem = str(error)
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
        problem = error.msg
    own = [(file.partition("/")[2], line) for file, line in places if file.startswith(_PREFIX)]
    place = f"{own[-1][0]}, line {own[-1][1]}: " if own else ""
    return f"{place}{type(error).__name__}: {problem}"


@contextmanager
def _users_code() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the plug-in failed: {describe_fault(error)}") from error


@dataclass(frozen=True)
class Plugin:
    """The code of a plug-in: its file, and the modules that it imports from its own folder."""

    source: str
    file: str = field(default=UNNAMED_FILE, compare=False)
    modules: Modules = ()

    @property
    def fingerprint(self) -> str:
        return digest(self.source, self.modules)

    def allow(self) -> None:
        """Let the specs that hold this code run it, in this process and in its workers."""
        _allowed.add(self)

    def classes(self) -> dict[str, type[MixerSpec]]:
        """Run the code, and return the spec classes that its file defines by their `kind`."""
        self.allow()
        return _classes(self, self.file)

    def parse(self, kind: str, settings: Mapping[str, object]) -> "PluginSpec":
        own = self.classes()[kind].parse(settings)
        return PluginSpec(name=own.kind.lower(), settings=own.model_dump_json(), **vars(self))


_allowed: set[Plugin] = set()


@cache
def _classes(plugin: Plugin, file: str) -> dict[str, type[MixerSpec]]:
    package = _PREFIX + digest(plugin.fingerprint, file)
    with _users_code():
        module = import_sources(package, plugin.source, file, plugin.modules)
    classes = {
        found.model_fields["kind"].default.lower(): found
        for found in vars(module).values()
        if inspect.isclass(found)
        and issubclass(found, MixerSpec)
        and found.__module__ == module.__name__
        and isinstance(found.model_fields["kind"].default, str)
    }
    if not classes:
        raise InputError('defines no variant; subclass MixerSpec with `kind: str = "my-name"`')
    return classes


class PluginSpec(MixerSpec):
    kind: Literal["plugin"] = "plugin"
    name: str
    source: str
    settings: str
    """The fields of the user's spec, as JSON."""
    file: str = UNNAMED_FILE
    """The name of the user's file, for tracebacks."""
    modules: Modules = ()
    _labels: ClassVar[tuple[str, ...]] = ("file",)

    @property
    def code(self) -> Plugin:
        return Plugin(self.source, self.file, self.modules)

    def __getstate__(self) -> dict[Any, Any]:
        """Pickle the permission too, since this is how a driver sends a job to its worker."""
        return super().__getstate__() | {"allowed": self.code in _allowed}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        if state["allowed"]:
            self.code.allow()

    def _unwrap(self) -> MixerSpec:
        if self.code not in _allowed:
            raise InputError(f"the plug-in {self.name!r:.40} comes from a store, so it is not run")
        return self.code.classes()[self.name].model_validate_json(self.settings)

    def sized(self, shape: Shape) -> Self:
        with _users_code():
            return self.replace(settings=self._unwrap().sized(shape).model_dump_json())

    def unsuited(self, encoder: bool) -> str | None:
        with _users_code():
            return self._unwrap().unsuited(encoder)

    def slots(self, shape: Shape) -> tuple[Slot, ...]:
        with _users_code():
            return tuple(Slot.model_validate(slot) for slot in self._unwrap().slots(shape))

    def mixing_macs(self, shape: Shape, context: int) -> int:
        with _users_code():
            return int(self._unwrap().mixing_macs(shape, context))

    def decode_macs(self, shape: Shape, context: int) -> int:
        with _users_code():
            return int(self._unwrap().decode_macs(shape, context))

    def build(self, shape: Shape, layer: int) -> "Mixer":
        with _users_code():
            return self._unwrap().build(shape, layer)

"""A plug-in is a user's file of mixers or methods. Jobs carry its source to any worker.

A store holds those jobs, and anyone may have written a store. So a spec runs its code only in a
process that has been given that code in another way.
"""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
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
def users_code() -> Iterator[None]:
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

    def defined(self, *bases: type) -> list[Any]:
        """Run the code, and return the subclasses of `bases` that its own file defines."""
        self.allow()
        module = _module(self, self.file)
        found = dict.fromkeys(filter(inspect.isclass, vars(module).values()))
        return [c for c in found if issubclass(c, bases) and c.__module__ == module.__name__]

    def classes(self) -> dict[str, type[MixerSpec]]:
        """Run the code, and return the specs of its mixers by their `kind`."""
        kinds = {spec: spec.model_fields["kind"].default for spec in self.defined(MixerSpec)}
        return {kind.lower(): spec for spec, kind in kinds.items() if isinstance(kind, str)}

    def parse(self, kind: str, settings: Mapping[str, object]) -> "PluginSpec":
        own = self.classes()[kind].parse(settings)
        return PluginSpec(name=own.kind.lower(), settings=own.model_dump_json(), **vars(self))


_allowed: set[Plugin] = set()


@cache
def _module(plugin: Plugin, file: str) -> ModuleType:
    package = _PREFIX + digest(plugin.fingerprint, file)
    with users_code():
        return import_sources(package, plugin.source, file, plugin.modules)


class PluginSpec(MixerSpec):
    """One class of a plug-in, with its code. Only a mixer is asked for its slots and costs."""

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

    @property
    def is_allowed(self) -> bool:
        return self.code in _allowed

    def allowed_code(self) -> Plugin:
        if not self.is_allowed:
            raise InputError(f"the plug-in {self.name!r:.40} comes from a store, so it is not run")
        return self.code

    def __getstate__(self) -> dict[Any, Any]:
        """Pickle the permission too, since this is how a driver sends a job to its worker."""
        return super().__getstate__() | {"allowed": self.is_allowed}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        if state["allowed"]:
            self.code.allow()

    def _unwrap(self) -> MixerSpec:
        return self.allowed_code().classes()[self.name].model_validate_json(self.settings)

    def sized(self, shape: Shape) -> Self:
        with users_code():
            return self.replace(settings=self._unwrap().sized(shape).model_dump_json())

    def unsuited(self, encoder: bool) -> str | None:
        with users_code():
            return self._unwrap().unsuited(encoder)

    def slots(self, shape: Shape) -> tuple[Slot, ...]:
        with users_code():
            return tuple(Slot.model_validate(slot) for slot in self._unwrap().slots(shape))

    def mixing_macs(self, shape: Shape, context: int) -> int:
        with users_code():
            return int(self._unwrap().mixing_macs(shape, context))

    def decode_macs(self, shape: Shape, context: int) -> int:
        with users_code():
            return int(self._unwrap().decode_macs(shape, context))

    def build(self, shape: Shape, layer: int) -> "Mixer":
        with users_code():
            return self._unwrap().build(shape, layer)

"""Reads the user's plug-in files, each with the modules that it imports from its own folder.

A record of the code that the user has loaded this way is kept outside every store. It tells their
own plug-ins from those of a store that someone else wrote.
"""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from importlib.util import decode_source
from pathlib import Path

from orchestrator.suite.loading import SuiteFile, read_limited
from workers.data.paths import expand_home
from workers.errors import InputError, located
from workers.spec.model import ModelSpec
from workers.spec.plugin import Plugin
from workers.spec.plugin_import import imported_by_call
from workers.spec.plugin_methods import plugins_in
from workers.spec.variants import Catalogue

NEVER_OWN = {*sys.stdlib_module_names, "qkvbench", "orchestrator", "workers"}
INSTALLED = {"site-packages", "dist-packages"}
MAX_MODULES = 200  # every job stores them all


def _read_source(path: Path) -> str:
    try:
        return decode_source(read_limited(path))
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"{error}; save it as UTF-8") from None


def _imports(source: str, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the parts of each name that may be a module which the source imports, at any depth."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # it is reported, with its place, if the source is ever run
        return
    for node in ast.walk(tree):
        match imported_by_call(node) or node:
            case ast.Import(names):
                yield from (tuple(each.name.split(".")) for each in names)
            case ast.ImportFrom(module, names, level):
                start = package[: len(package) + 1 - level] if level else ()
                inner = module.split(".") if module else []
                yield from ((*start, *inner, each.name) for each in names)
            case ast.Constant(str(name)) as given if given is not node:
                start = package if name.startswith(".") else ()
                yield (*start, *name.lstrip(".").split("."))
            case ast.expr(lineno=line) as given if given is not node:
                raise InputError(
                    f"line {line}: a module whose name is computed cannot be sent with the "
                    "plug-in; write its name out"
                )


def _module_file(stem: Path) -> Path | None:
    """Return the file of the module at this path, which has no suffix yet."""
    if any(Path(f"{stem}{suffix}").is_file() for suffix in EXTENSION_SUFFIXES):
        raise InputError(f"{stem} is compiled, so it cannot be sent with the plug-in; install it")
    return next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None)


def _root_of(top: str, folder: Path) -> Path | None:
    """Return where a top-level module is imported from, if the module lies within `folder`."""
    if top in NEVER_OWN:
        return None
    search_path = (Path(each).resolve() for each in sys.path)
    roots = [folder, *(root for root in search_path if not INSTALLED.intersection(root.parts))]
    roots = [root for root in roots if (root / top).is_relative_to(folder)]
    if found := next((root for root in roots if _module_file(root / top)), None):
        return found
    # As in Python, a folder with no __init__.py counts only if no other module has its name.
    installed = PathFinder.find_spec(top)
    if installed and installed.origin:
        return None
    return next((root for root in roots if (root / top).is_dir()), None)


def _imported_files(parts: tuple[str, ...], folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield the files that an import runs, with their paths from the root of the import."""
    if not (root := _root_of(parts[0], folder)):
        return
    stems = [root.joinpath(*parts[: depth + 1]) for depth in range(len(parts))]
    if parts[-1] == "*":  # a package's `__all__` may name any of its modules
        stems += [file.with_suffix("") for file in stems[-1].parent.glob("*.py")]
    for file in filter(None, map(_module_file, stems)):
        yield file.relative_to(root).as_posix(), file


def own_modules(plugin: Path) -> dict[str, Path]:
    """Return the files that a plug-in imports from its own folder, directly or through others."""
    plugin, found = plugin.resolve(), dict[str, Path]()

    def follow(file: Path, package: tuple[str, ...]) -> None:
        for parts in _imports(_read_source(file), package):
            for name, imported in _imported_files(parts, plugin.parent):
                # A plug-in may be named after the library that it imports.
                if name not in found and not file == imported == plugin:
                    found[name] = imported
                    if len(found) > MAX_MODULES:
                        raise InputError(
                            f"the plug-in imports over {MAX_MODULES} modules from its own folder; "
                            "install them as a library, and move the plug-in to another folder"
                        )
                    with located(name):
                        follow(imported, Path(name).parent.parts)

    follow(plugin, ())
    return found


def _read_plugin(path: Path) -> Plugin:
    modules = sorted((name, _read_source(file)) for name, file in own_modules(path).items())
    return Plugin(_read_source(path), path.name, tuple(modules))


def _record(plugin: Plugin) -> Path:
    home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return home / "qkvbench" / "plugins" / plugin.fingerprint


def is_users_own(plugin: Plugin) -> bool:
    """Return whether this user, on this machine, has ever loaded this very code from its files."""
    return _record(plugin).is_file()


def allow_stored(model: ModelSpec, trust_code: bool) -> None:
    """Let a stored model run its plug-ins, if they are the user's own or the user trusts them."""
    for plugin in plugins_in(model):
        if not (trust_code or is_users_own(plugin.code)):
            raise InputError(
                f"loading it would run the plug-in {plugin.file!r:.60} from the store, with "
                "your rights, and you have not used that code on this machine; read it in the "
                "job's spec on the Runs page, and if you trust it pass --trust-code "
                "(trust_code=True in Python)"
            )
        plugin.code.allow()


def load_catalogue(paths: Iterable[Path]) -> Catalogue:
    catalogue = Catalogue()
    for path in paths:
        with located(path):
            _read_plugin(path).classes()  # it may put a subfolder on `sys.path`, so read it again
            plugin = _read_plugin(path)
            catalogue.add_plugin(plugin.source, plugin.file, plugin.modules)
        with suppress(OSError):  # with no record, the user is only asked for their word later
            _record(plugin).parent.mkdir(parents=True, exist_ok=True)
            _record(plugin).touch()
    return catalogue


def suite_catalogue(file: SuiteFile) -> Catalogue:
    with located("plugins"):
        names = file.suite.plugins or ()
        return load_catalogue(file.path.parent / expand_home(name) for name in names)

"""Imports a plug-in and its modules from their sources, with no files.

Together they become a package with a name of its own, and their imports of each other are pointed
into it. So two plug-ins, or two versions of one, can each have a module of the same name.
"""

import ast
import linecache
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import PurePosixPath
from types import ModuleType

Modules = tuple[tuple[str, str], ...]
"""Each module's path, such as "ops/__init__.py", with its source."""


def imported_by_call(node: ast.AST) -> ast.expr | None:
    """Return the name that a call of `import_module` or `__import__` is given, or else None."""
    match node:
        case ast.Call(
            ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module")
        ):
            return [*node.args, *(k.value for k in node.keywords if k.arg == "name"), None][0]
    return None


class _Package(MetaPathFinder, Loader, ast.NodeTransformer):
    def __init__(self, name: str, source: str, file: str, modules: Modules) -> None:
        self.name, self.folders = name, {name}
        self.files = {f"{name}.__main__": (file, source)}
        for path, text in modules:
            *folders, stem = PurePosixPath(name, path).with_suffix("").parts
            self.folders |= {".".join(folders[: n + 1]) for n in range(len(folders))}
            self.files[".".join([*folders, stem]).removesuffix(".__init__")] = path, text

    def _has(self, name: str) -> bool:
        return name in self.files or name in self.folders

    def _is_own(self, imported: str) -> bool:
        return self._has(f"{self.name}.{imported.partition('.')[0]}")

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=name in self.folders) if self._has(name) else None

    def exec_module(self, module: ModuleType) -> None:
        path, source = self.files.get(module.__name__, ("__init__.py", ""))
        module.__file__ = file = f"{self.name}/{path}"
        # Tracebacks, `inspect` and Triton read source lines from here.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        tree = ast.fix_missing_locations(self.visit(ast.parse(source, file)))
        exec(compile(tree, file, "exec"), module.__dict__)

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            top = alias.name.partition(".")[0]
            if not self._is_own(top):
                statements.append(ast.Import([alias]))
                continue
            statements.append(
                ast.Import([ast.alias(f"{self.name}.{alias.name}", alias.asname or top)])
            )
            if not alias.asname:  # `import ops.rope` binds `ops`
                statements.append(ast.ImportFrom(self.name, [ast.alias(top)], 0))
        return [ast.copy_location(each, node) for each in statements]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module and not node.level and self._is_own(node.module):
            node.module = f"{self.name}.{node.module}"
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = imported_by_call(node)
        if not (isinstance(name, ast.Constant) and self._is_own(given := str(name.value))):
            return self.generic_visit(node)
        name.value = f"{self.name}.{given}"
        # With nothing but a name, `__import__` returns the outermost package.
        if ast.unparse(node) == f"__import__({name.value!r})":
            return ast.copy_location(ast.Attribute(node, given.partition(".")[0], ast.Load()), node)
        return node


def import_sources(package: str, source: str, file: str, modules: Modules) -> ModuleType:
    """Run `source` in a new package of this name, whose other modules are `modules`."""
    sys.meta_path.insert(0, _Package(package, source, file, modules))
    return import_module(f"{package}.__main__")

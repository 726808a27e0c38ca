"""Finds a suite file, reads it, applies the overrides of `--set`, and checks it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.suite.checks import check_suite
from orchestrator.suite.settings import Suite
from orchestrator.suite.yaml_parser import parse_yaml
from workers.data.paths import expand_home
from workers.errors import InputError, located
from workers.spec.base import is_none
from workers.spec.settings import BUDGETS

MAX_SUITE_BYTES = 256 * 1024
READY = Path(__file__).parent / "ready"
INIT_HINT = "`qkvbench init` writes a suite to start from"


@dataclass(frozen=True)
class SuiteFile:
    path: Path
    suite: Suite


def _override(data: dict[str, Any], assignment: str) -> None:
    """Apply one `--set KEY=VALUE` to the parsed file."""
    path, equals, text = assignment.partition("=")
    if not equals or not path.strip():
        raise InputError("write KEY=VALUE, such as train.steps=50")
    *parents, last = path.strip().split(".")
    if parents == ["seeds"] and not isinstance(data.get("seeds"), dict):
        data["seeds"] = {}  # a search takes the place of listed seeds
    while parents:
        # A key may contain dots, as paper-1.2b does.
        taken = next((n for n in range(len(parents), 1, -1) if ".".join(parents[:n]) in data), 1)
        key, parents = ".".join(parents[:taken]), parents[taken:]
        if is_none(data.get(key)):
            data[key] = {}
        if not isinstance(data := data[key], dict):
            raise InputError(f"{key} has no keys of its own; set its whole value")
    if last in BUDGETS and path.strip().endswith(f"train.{last}"):
        for budget in BUDGETS:
            data.pop(budget, None)
    data[last] = parse_yaml(text)


def read_limited(path: Path) -> bytes:
    """Return the content of a suite or plug-in file, and refuse one that is too large."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SUITE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}; check the path") from None
    if len(content) > MAX_SUITE_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_SUITE_BYTES:,} bytes; split it")
    return content


def ready_suites() -> dict[str, Path]:
    """Return the files of the suites that ship with the package, by name."""
    return {path.stem: path for path in sorted(READY.glob("*.yaml"))}


def _find(path: Path) -> Path:
    ready = ready_suites()
    if str(path) in ready and not path.is_file():  # a data folder may have the suite's name
        return ready[str(path)]
    if not path.exists():
        raise InputError(f"no such file; {INIT_HINT}, and the ready suites are {', '.join(ready)}")
    return path


def load_suite(path: Path, overrides: Sequence[str] = ()) -> SuiteFile:
    """Load a suite file, or a ready suite, whose paths are then relative to the current folder."""
    path = expand_home(path)
    with located(path):
        data = parse_yaml(read_limited(_find(path)))
        if not isinstance(data, dict):
            raise InputError(f"it holds no `key: value` pairs; {INIT_HINT}")
        for assignment in overrides:
            with located(f"--set {assignment}"):
                _override(data, assignment)
        check_suite(suite := Suite.parse({"name": path.stem} | data))
    return SuiteFile(path, suite)

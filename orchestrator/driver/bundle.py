"""A bundle is the zip file of a submission: our code, the suite, its plug-ins and small data."""

import glob
import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from orchestrator.driver.options import Options
from orchestrator.executors import NOT_SENT, PACKAGES
from orchestrator.executors.ray.internals import MAX_UPLOAD_BYTES
from orchestrator.resolution.released_model import CONFIG_FILE
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.settings import Suite
from workers.data.downstream_files import task_files
from workers.data.files import find_files
from workers.data.paths import expand_home
from workers.data.source import Request
from workers.data.tokens import CONFIG_FILES, TOKENIZER_FILE
from workers.errors import InputError, located
from workers.released.files import INDEX_FILE, weight_files
from workers.spec.settings import DownstreamTest

REQUEST = "submission.json"
PATHS = ("corpus", "validation", "test")
PATHS_OR_NAMES = ("tokenizer", "dataset", "features", "model")


def _zipped_bytes(files: dict[str, Path]) -> int:
    """Return an upper bound on the files' size in a zip file, without reading them.

    Compression can add a little to random data, and each file has two headers with its name.
    """
    return sum(
        file.stat().st_size * 1001 // 1000 + 2 * (64 + len(os.fsencode(name)))
        for name, file in files.items()
    )


@dataclass
class _Packer:
    """Collects the files that a suite names, and gives them names within the bundle."""

    folder: Path
    files: dict[str, Path]
    """The files to send, by their names in the bundle."""
    size: int
    notes: list[str] = field(default_factory=list)
    _renamed: dict[str, str] = field(default_factory=dict)

    def rename(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self.rename(key, each) for each in value]
        if value is None or value.startswith(("hf:", "builtin:")):
            return value
        path = self.folder / expand_home(value)
        if key == "tokenizer" and value in ("bytes", "bpe"):
            return value
        if key == "tokenizer" and path.is_dir():  # a model's folder also holds its weights
            value = str(Path(value, TOKENIZER_FILE))
        if value not in self._renamed:
            is_name = key in PATHS_OR_NAMES and not path.exists()
            place = self._place_model if key == "model" else self._place
            self._renamed[value] = value if is_name else self._pack(value, place)
        return self._renamed[value]

    def named_test(self, test: object) -> object:
        """Add the files of one of a task's `tests`, and return its keys for the head."""
        assert isinstance(test, dict)
        if "test" in test:
            return test | {"test": self.rename("test", test["test"])}
        if "lm_eval" not in test or not (settings := DownstreamTest.parse(test)).is_file:
            return test
        # The files keep their places relative to each other, since they name one another.
        request, home = Request(self.folder.absolute()), Path("files", str(len(self._renamed)))
        found, base = task_files(settings, request), request.path(settings.folder)
        paths = [Path(os.path.normpath(each)) for each in (base, *found.code, *found.data)]
        names = [home / path.relative_to(os.path.commonpath(paths)) for path in paths]
        files = {name.as_posix(): path for name, path in zip(names[1:], paths[1:], strict=True)}
        renamed = self._pack(settings.lm_eval, lambda _: (names[1].as_posix(), files))
        self._renamed[str(home)] = renamed
        return (
            test
            if renamed == settings.lm_eval
            else test | {"lm_eval": renamed, "folder": names[0].as_posix()}
        )

    def _place_model(self, name: str) -> tuple[str, dict[str, Path]]:
        """Return a model's folder as it reads within the bundle, and the files that we need."""
        folder, home = self.folder / expand_home(name), Path("files", str(len(self._renamed)))
        small = (folder / each for each in (CONFIG_FILE, INDEX_FILE, TOKENIZER_FILE, *CONFIG_FILES))
        files = [*filter(Path.is_file, small), *weight_files(name, Request(self.folder))]
        return home.as_posix(), {(home / file.name).as_posix(): file for file in files}

    def _pack(self, name: str, place: Callable[[str], tuple[str, dict[str, Path]]]) -> str:
        """Add the files of this path or pattern, and return the name that the head should use."""
        try:
            renamed, files = place(name)
            if (size := self.size + _zipped_bytes(files)) > MAX_UPLOAD_BYTES:
                raise InputError(
                    f"{name} brings the submission to {size:,} bytes, but Ray accepts only "
                    f"{MAX_UPLOAD_BYTES:,} ({MAX_UPLOAD_BYTES / 2**20:g} MiB); copy it to the "
                    "head, and give its absolute path there"
                )
        except InputError:
            if not expand_home(name).is_absolute():
                raise
            self.notes.append(f"{name} is not sent; the head must have it")
            return name
        self.files, self.size = self.files | files, size
        return renamed

    def _place(self, name: str) -> tuple[str, dict[str, Path]]:
        """Return the path or pattern as it reads within the bundle, and the files it matches."""
        pattern, found = expand_home(name), find_files(name, self.folder)
        literal = (self.folder / pattern).exists()
        fixed = list(takewhile(lambda part: literal or not glob.has_magic(part), pattern.parts))
        anchor, rest = self.folder.joinpath(*fixed), pattern.parts[len(fixed) :]
        if ".." in rest:
            raise InputError(f"{name}: write it without .. after a wildcard")
        home = Path("files", str(len(self._renamed)), anchor.name if anchor.is_file() else "")
        files = {home / file.relative_to(anchor): file for file in found}
        if anchor.name == TOKENIZER_FILE:  # the files beside it name its end token
            beside = (anchor.with_name(each) for each in CONFIG_FILES)
            files |= {home.with_name(file.name): file for file in beside if file.is_file()}
        return home.joinpath(*rest).as_posix(), {key.as_posix(): files[key] for key in files}


def write_bundle(file: SuiteFile, options: Options, target: Path) -> list[str]:
    """Write the bundle, and return notes for the user.

    Moving the data changes no job's id, because ids depend on the data's content.
    """
    suite = file.suite.model_dump(mode="json", exclude_unset=True)
    request = {"file": file.path.name, "suite": suite, "options": asdict(options)}
    code = {
        source.relative_to(package.parent).as_posix(): source
        for package in PACKAGES
        for source in package.rglob("*")
        if source.is_file() and not any(map(source.match, NOT_SENT))
    }
    packer = _Packer(file.path.parent, code, _zipped_bytes(code) + len(json.dumps(request)))
    with located(file.path):
        with located("plugins"):
            suite["plugins"] = packer.rename("plugins", suite.get("plugins"))
        for name, task in (suite.get("tasks") or {}).items():
            for key in (*PATHS, *PATHS_OR_NAMES):
                if key in task and file.suite.scales_of(name):
                    with located(f"tasks.{name}: {key}"):
                        task[key] = packer.rename(key, task[key])
            for key, test in (
                (task.get("tests") or {}).items() if file.suite.scales_of(name) else ()
            ):
                with located(f"tasks.{name}: tests.{key}"):
                    task["tests"][key] = packer.named_test(test)
        for name, scale in suite["scales"].items():
            if "model" in scale:
                with located(f"scales.{name}.model"):
                    scale["model"] = packer.rename("model", scale["model"])
    # If Ray made the zip file, it would leave out whatever a .gitignore among the data names.
    with zipfile.ZipFile(
        target, "w", zipfile.ZIP_DEFLATED, True, 1, strict_timestamps=False
    ) as zip:
        for name, source in packer.files.items():
            try:
                zip.write(source, name)
            except OSError as error:
                raise InputError(f"{source}: {error.strerror}; make it readable") from None
        zip.writestr(REQUEST, json.dumps(request))
    return packer.notes


def open_bundle(folder: Path) -> tuple[SuiteFile, Options]:
    """Return the suite and the options of a bundle that Ray has unpacked into this folder."""
    request = json.loads((folder / REQUEST).read_bytes())
    file = SuiteFile(folder / request["file"], Suite.parse(request["suite"]))
    return file, Options(**request["options"])

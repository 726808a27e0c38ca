"""A bundle is the zip file of a submission: our code, the suite, its plug-ins and small data."""

import glob
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from orchestrator.driver.options import Options
from orchestrator.executors import NOT_SENT, PACKAGES
from orchestrator.executors.ray.internals import MAX_UPLOAD_BYTES
from orchestrator.resolution.plugins import own_modules
from orchestrator.suite.loading import SuiteFile
from orchestrator.suite.settings import Suite
from workers.data.downstream_files import task_files
from workers.data.files import find_files, read_object
from workers.data.image_files import choose_files, linked_files
from workers.data.paths import expand_home
from workers.data.source import Request
from workers.data.tokens import CONFIG_FILES, MODEL_TOKENIZER_FILES, TOKENIZER_FILE
from workers.errors import InputError, located
from workers.released.files import Checkpoint
from workers.released.pretrained import ADAPTER_CONFIG
from workers.spec.settings import DownstreamTest, ImageSourceSettings

REQUEST = "submission.json"
PATHS = ("corpus", "validation", "test")
PATHS_OR_NAMES = ("tokenizer", "dataset", "features", "model")

Folder = tuple[Path, dict[Path, Path]]
"""A folder of the bundle: the path or pattern in it that the suite names, and its files by name."""


def _zipped_bytes(files: dict[str, Path]) -> int:
    """Return an upper bound on the files' size in a zip file, without reading them.

    Compression can add a little to random data, and each file has two headers with its name.
    """
    return sum(
        file.stat().st_size * 1001 // 1000 + 2 * (64 + len(os.fsencode(name)))
        for name, file in files.items()
    )


def _together(named: Path, files: Sequence[Path]) -> Folder:
    """Keep the files in their places relative to each other, since one may name another."""
    named, *places = (Path(os.path.normpath(each.absolute())) for each in (named, *files))
    root = os.path.commonpath(
        [named if named.is_dir() else named.parent, *(p.parent for p in places)]
    )
    names = [place.relative_to(root) for place in places]
    return named.relative_to(root), dict(zip(names, files, strict=True))


@dataclass
class _Packer:
    """Collects the files that a suite names, and gives them names within the bundle."""

    request: Request
    files: dict[str, Path]
    """The files to send, by their names in the bundle."""
    size: int
    notes: list[str] = field(default_factory=list)
    _folders: list[Folder] = field(default_factory=list)
    _bases: dict[Path, str] = field(default_factory=dict)
    """The way to each adapter's model, from the folder above the adapter."""

    def write(self, zip: zipfile.ZipFile, name: str) -> None:
        if base := self._bases.get(source := self.files[name]):
            zip.writestr(name, json.dumps(read_object(source) | {"base_model_name_or_path": base}))
        else:
            zip.write(source, name)

    def rename(self, key: str, value: Any, task: object = None) -> Any:
        """Add the files that a key's value needs, and return the value for the head."""
        if isinstance(value, list):
            return [self.rename(key, each) for each in value]
        if value is None or value.startswith(("hf:", "builtin:")):
            return value
        if key in PATHS_OR_NAMES and not self.request.path(value).exists():
            return value
        if key == "tokenizer" and value in ("bytes", "bpe"):
            return value
        finders: dict[str, Callable[[str], Folder]] = {
            "plugins": self._plugin,
            "tokenizer": self._tokenizer,
            "model": self._model,
            "dataset": partial(self._images, task),
        }
        return self._pack(value, finders.get(key, self._matches))

    def named_test(self, test: dict[str, Any]) -> dict[str, Any]:
        """Add the files of one of a task's `tests`, and return its keys for the head."""
        if "test" in test:
            return test | {"test": self.rename("test", test["test"])}
        if "lm_eval" not in test or not (settings := DownstreamTest.parse(test)).is_file:
            return test
        found, base = task_files(settings, self.request), self.request.path(settings.folder)
        folder = _together(found.code[0], [base, *found.code, *found.data])
        if (renamed := self._pack(settings.lm_eval, lambda _: folder)) == settings.lm_eval:
            return test
        way = Path(renamed).parent / os.path.relpath(base, found.code[0].parent)
        return test | {"lm_eval": renamed, "folder": os.path.normpath(way)}

    def _pack(self, name: str, find: Callable[[str], Folder]) -> str:
        try:
            named, found = folder = find(name)
            if folder not in self._folders:
                self._add(name, found)
                self._folders.append(folder)
        except InputError:
            if not expand_home(name).is_absolute():
                raise
            self.notes.append(f"{name} is not sent; the head must have it")
            return name
        return f"files/{self._folders.index(folder)}/{named.as_posix()}"

    def _add(self, name: str, found: dict[Path, Path]) -> None:
        files = {f"files/{len(self._folders)}/{key.as_posix()}": found[key] for key in found}
        if (size := self.size + _zipped_bytes(files)) > MAX_UPLOAD_BYTES:
            raise InputError(
                f"{name} brings the submission to {size:,} bytes, but Ray accepts only "
                f"{MAX_UPLOAD_BYTES:,} ({MAX_UPLOAD_BYTES / 2**20:g} MiB); copy it to the "
                "head, and give its absolute path there"
            )
        self.files, self.size = self.files | files, size

    def _plugin(self, name: str) -> Folder:
        path = self.request.path(name)
        files = own_modules(path) | {path.name: path}
        return Path(path.name), {Path(key): file for key, file in files.items()}

    def _tokenizer(self, name: str) -> Folder:
        """A tokenizer.json goes with the files that name its end token, and with no weights."""
        path = self.request.path(name)
        path = path / TOKENIZER_FILE if path.is_dir() else path
        beside = map(path.with_name, CONFIG_FILES if path.name == TOKENIZER_FILE else ())
        return _together(path, [path, *filter(Path.is_file, beside)])

    def _model(self, name: str) -> Folder:
        """A model goes with all its settings, and with its weights in one format only."""
        folder, checkpoint = self.request.path(name), Checkpoint.named(name, self.request)
        files = {*folder.glob("*.safetensors")}
        if (base := self.request.path(checkpoint.base)).is_dir():  # else the head fetches it
            files = {*checkpoint.files(self.request)}
            if base != folder:
                self._bases[folder / ADAPTER_CONFIG] = os.path.relpath(base, folder.parent)
        for pattern in ("*.json", *MODEL_TOKENIZER_FILES):
            files |= {*folder.glob(pattern), *base.glob(pattern)}
        return _together(folder, sorted(files))

    def _images(self, task: object, name: str) -> Folder:
        """A table goes with the images that it lists, wherever they lie."""
        assert isinstance(task, ImageSourceSettings)
        given = self.request.path(name)
        # From a relative path, only the links that a table gives in full come out absolute.
        path = Path(os.path.relpath(given.parent.resolve()), given.name)
        found = find_files(f"./{path}", Path())
        linked = linked_files(choose_files(found, task), task)
        if fixed := [file for file in linked if file.is_absolute()]:
            self.notes.append(
                f"{name} lists images by absolute paths, such as {fixed[0]}, which are not sent; "
                "the head must have them"
            )
        return _together(path, [*found, *(file for file in linked if not file.is_absolute())])

    def _matches(self, name: str) -> Folder:
        pattern, found = expand_home(name), find_files(name, self.request.folder)
        literal = self.request.path(name).exists()
        fixed = list(takewhile(lambda part: literal or not glob.has_magic(part), pattern.parts))
        if ".." in (rest := pattern.parts[len(fixed) :]):
            raise InputError(f"{name}: write it without .. after a wildcard")
        named, files = _together(self.request.folder.joinpath(*fixed), found)
        return named.joinpath(*rest), files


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
    packer = _Packer(
        Request(file.path.parent), code, _zipped_bytes(code) + len(json.dumps(request))
    )
    with located(file.path):
        with located("plugins"):
            suite["plugins"] = packer.rename("plugins", suite.get("plugins"))
        for name, settings in (file.suite.tasks or {}).items():
            task = suite["tasks"][name] if file.suite.scales_of(name) else {}
            for key in [key for key in (*PATHS, *PATHS_OR_NAMES) if key in task]:
                with located(f"tasks.{name}: {key}"):
                    task[key] = packer.rename(key, task[key], settings)
            for key, test in (task.get("tests") or {}).items():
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
                packer.write(zip, name)
            except OSError as error:
                raise InputError(f"{source}: {error.strerror}; make it readable") from None
        zip.writestr(REQUEST, json.dumps(request))
    return list(dict.fromkeys(packer.notes))


def open_bundle(folder: Path) -> tuple[SuiteFile, Options]:
    """Return the suite and the options of a bundle that Ray has unpacked into this folder."""
    request = json.loads((folder / REQUEST).read_bytes())
    file = SuiteFile(folder / request["file"], Suite.parse(request["suite"]))
    return file, Options(**request["options"])

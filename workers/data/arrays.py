"""The cache of prepared data. Each key has a folder of arrays, which is written atomically."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import ArrayLike, DTypeLike, NDArray

from workers.errors import InputError
from workers.spec.base import digest

FORMAT = 3  # Raise this when the same input would be prepared differently, to start a new cache.
MANIFEST = "manifest.json"
SIZES = "sizes.json"  # the size of each other file of an entry, by which damage is noticed

Arrays = Mapping[str, NDArray[Any]]
Facts = dict[str, Any]


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qkvbench" / "data"
    return Path(os.environ.get("QKVBENCH_DATA") or default) / str(FORMAT)


def _map(path: Path, layout: Facts) -> NDArray[Any]:
    if not layout["shape"][0]:
        return np.empty(layout["shape"], layout["dtype"])
    return np.memmap(path, layout["dtype"], "r", shape=tuple(layout["shape"]))


class Prepared(Arrays):
    """The arrays of one cache entry, mapped into memory on demand.

    The object holds only the key and the manifest, so it can be sent to a node that has the folder.
    """

    def __init__(self, key: str) -> None:
        self.key = key
        manifest = json.loads((self.folder / MANIFEST).read_text("utf-8"))
        self.facts: Facts = manifest["facts"]
        self._layouts: dict[str, Facts] = manifest["arrays"]

    @property
    def folder(self) -> Path:
        return cache_root() / self.key

    def __getitem__(self, name: str) -> NDArray[Any]:
        try:
            return _map(self.folder / name, self._layouts[name])
        except (FileNotFoundError, ValueError):
            raise InputError(
                f"{self.folder / name} was deleted or cut short while in use; run the command "
                "again, which prepares it anew"
            ) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)


class Draft:
    """A cache entry that is being written. Its arrays grow on disk, and not in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.layouts: dict[str, Facts] = {}
        self.facts: Facts = {}

    def append(self, name: str, rows: ArrayLike, dtype: DTypeLike) -> None:
        block = np.ascontiguousarray(rows, dtype)
        empty = {"dtype": block.dtype.str, "shape": [0, *block.shape[1:]]}
        self.layouts.setdefault(name, empty)["shape"][0] += len(block)
        with (self._folder / name).open("ab") as file:
            file.write(block.tobytes())

    def add_file(self, name: str, source: Path) -> Path:
        """Copy a file into the entry, as an array of bytes, and return the copy's path."""
        copy = shutil.copyfile(source, self._folder / name)
        self.layouts[name] = {"dtype": "|u1", "shape": [copy.stat().st_size]}
        return copy

    def add_text(self, name: str, text: str) -> None:
        self.append(name, np.frombuffer(text.encode(), np.uint8), np.uint8)

    def read(self, name: str) -> NDArray[Any]:
        return _map(self._folder / name, self.layouts[name])

    def remove(self, name: str) -> None:
        (self._folder / name).unlink()
        del self.layouts[name]

    def hashes(self, *names: str) -> list[str]:
        return [file_hash(self._folder / name) for name in names]

    def training_fingerprint(self) -> str:
        return _training_fingerprint(self._folder, self.layouts)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _training_fingerprint(folder: Path, arrays: Iterable[str]) -> str:
    names = sorted(name for name in arrays if name.startswith(("train", "validation")))
    return digest([file_hash(folder / name) for name in names])


def cached_training_fingerprint(fingerprint: str) -> str | None:
    """Return the hash of the training and validation splits of data that any version prepared."""
    for path in cache_root().parent.glob(f"*/*/{MANIFEST}"):
        with suppress(OSError, ValueError):  # another process may be writing or removing it
            manifest = json.loads(path.read_bytes())
            if manifest["facts"].get("fingerprint") == fingerprint:
                return _training_fingerprint(path.parent, manifest["arrays"])
    return None


def is_prepared(key: str) -> bool:
    """Return whether the cache has the key's entry, with each of its files at its full size."""
    folder = cache_root() / key
    try:
        sizes = json.loads((folder / SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


@contextmanager
def publishing(key: str) -> Iterator[Path | None]:
    """Yield a folder to fill, which then becomes the key's entry, or None if the entry exists."""
    draft = cache_root() / f"{key}.draft"
    draft.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_root() / f"{key}.lock"):
        shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
        if is_prepared(key):
            yield None
            return
        draft.mkdir()
        try:
            yield draft
            if not (draft / SIZES).exists():  # A copy from another node keeps that node's record.
                sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
                (draft / SIZES).write_text(json.dumps(sizes), "utf-8")
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            shutil.rmtree(cache_root() / key, ignore_errors=True)  # a damaged entry
            draft.rename(cache_root() / key)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def drafting(key: str) -> Iterator[Draft | None]:
    """Yield a draft to fill, which then becomes the key's entry, or None if the entry exists."""
    if is_prepared(key):
        yield None
        return
    try:
        with publishing(key) as folder:
            yield (draft := Draft(folder) if folder else None)
            if folder and draft:
                manifest = {"facts": draft.facts, "arrays": draft.layouts}
                (folder / MANIFEST).write_text(json.dumps(manifest), "utf-8")
    except OSError as error:
        raise InputError(
            f"cannot prepare data in {cache_root()} ({error.strerror or error}); "
            "make room there, or set QKVBENCH_DATA to another folder"
        ) from None


def prepare(key: str, write: Callable[[Draft], Facts]) -> Prepared:
    """Return the key's entry, and call `write` first if the cache does not have it."""
    with drafting(key) as draft:
        if draft:
            draft.facts = write(draft)
    return Prepared(key)

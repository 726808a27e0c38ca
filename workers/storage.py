"""Keeps a job's checkpoint and final weights, in a folder or at an fsspec URL.

A file appears whole or not at all, and a new checkpoint replaces the old one.
"""

import os
import re
import secrets
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from workers.data.arrays import file_hash

if TYPE_CHECKING:
    from torch import Tensor

TOKENIZER = "qkvbench.tokenizer"  # in the metadata of final weights
OUR_FILES = re.compile(
    r"(weights-[0-9a-f]{12}|checkpoint-(cpu|cuda)(-[0-9a-f]{16})?)\.safetensors"
    r"|partial-[0-9a-f]{16}"
)
JOB_FOLDER = re.compile(r"[0-9a-f]{20}")
LISTS = "stores"  # the folder in which each store that uses the storage lists what it needs
TRIES = 3
PAUSE_SECONDS = 1.0

File = tuple[str, str]
"""The id of a job, and the name of a file in its folder."""


class StorageError(Exception):
    """The storage failed. The job is not at fault, and can resume from its last checkpoint."""


def redacted(url: str) -> str:
    """Return the URL without its user, password and query, which may hold a signature."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url) if "://" in url else url


def file_at(location: str) -> File:
    _, job_id, name = location.rsplit("/", 2)
    return job_id, name


def _make_folder(files: Any, path: str) -> None:
    """Object stores, whose paths start with a bucket, have no folders and would make the bucket."""
    if path.startswith("/"):
        files.makedirs(path, exist_ok=True)


def _entries(files: Any, folder: str) -> dict[str, Any]:
    """Return the details of a folder's entries by their names. A missing folder has none."""
    try:
        return {PurePosixPath(each["name"]).name: each for each in files.ls(folder, detail=True)}
    except FileNotFoundError:
        return {}


def _weights_name(file: Path) -> str:
    return f"weights-{file_hash(file)[:12]}.safetensors"


def _on_host(tensors: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Copy a tensor only if it is on a GPU or shares its memory, which safetensors refuses."""
    found, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage()
        is_shared = memory.data_ptr() in seen or memory.nbytes() != tensor.nbytes
        seen.add(memory.data_ptr())
        found[name] = tensor.clone() if is_shared else tensor
    return found


@dataclass(frozen=True)
class SavedWeights:
    tensors: dict[str, "Tensor"]
    tokenizer: str | None
    """A `ModelTokenizer` as JSON. Weights of format 0002 have none."""


@dataclass(frozen=True)
class Storage:
    url: str = field(repr=False)
    has_checkpoints: bool = True
    """Whether jobs write checkpoints here, and go on from those that they find."""

    def __str__(self) -> str:
        return redacted(self.url)

    @contextmanager
    def _open(self, *names: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system and a path in it. Any exception becomes a `StorageError`."""
        try:
            files, root = fsspec.core.url_to_fs(self.url, skip_instance_cache=True)
            yield files, "/".join((root.rstrip("/"), *names))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".replace(self.url, str(self))
            raise StorageError(f"{self}: {reason}") from None

    @contextmanager
    def marker_file(self) -> Iterator[str]:
        """Write a temporary marker file, and yield its name so that other nodes can look for it."""
        name = f"{LISTS}/probe-{secrets.token_hex(8)}"
        with self._open() as (files, root):
            _make_folder(files, f"{root}/{LISTS}")
            files.pipe_file(f"{root}/{name}", b"probe")
        try:
            yield name
        finally:
            with self._open(name) as (files, path):
                files.rm_file(path)

    def holds(self, *names: str) -> bool:
        with self._open(*names) as (files, path):
            return bool(files.exists(path))

    @contextmanager
    def local_file(self, job_id: str, name: str) -> Iterator[Path]:
        """Yield the path of one of a job's files, or of a temporary copy if it lies elsewhere."""
        with tempfile.TemporaryDirectory() as scratch:
            with self._open(job_id, name) as (files, path):
                local = Path(path)
                if not isinstance(files, LocalFileSystem):
                    files.get_file(path, str(local := Path(scratch, name)))
            yield local

    def save_weights(
        self, job_id: str, tensors: Mapping[str, "Tensor"], tokenizer: str | None = None
    ) -> str:
        """Save the final weights, with a language model's tokenizer, and return their location.

        The file is named by its content, so a late attempt cannot replace a stored run's weights.
        """
        metadata = {TOKENIZER: tokenizer} if tokenizer else None
        return self.location(job_id, self.save(job_id, None, tensors, metadata))

    def location(self, job_id: str, name: str) -> str:
        """Return a file's location as the store records it, without any password."""
        return f"{str(self).rstrip('/')}/{job_id}/{name}"

    def load_weights(self, job_id: str, name: str) -> "SavedWeights | None":
        """Return a job's final weights, or None if the file is gone or is not as it was written."""
        from safetensors import safe_open

        if not self.holds(job_id, name):
            return None
        with self.local_file(job_id, name) as local:
            if name != _weights_name(local):
                return None
            with safe_open(local, "pt") as opened:
                tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
                return SavedWeights(tensors, (opened.metadata() or {}).get(TOKENIZER))

    def files_of(self, job_ids: Collection[str] | None) -> dict[File, int]:
        """Return the size of each file that we wrote for these jobs, or for any job."""
        with self._open() as (files, root):
            return {
                (job_id, name): entry["size"]
                for job_id in _entries(files, root)
                if (JOB_FOLDER.fullmatch(job_id) if job_ids is None else job_id in job_ids)
                for name, entry in _entries(files, f"{root}/{job_id}").items()
                if entry["type"] == "file" and OUR_FILES.fullmatch(name)
            }

    def lists(self) -> set[str]:
        """Return the names of the lists in which stores say what they need."""
        with self._open(LISTS) as (files, folder):
            return {name for name in _entries(files, folder) if name.endswith(".txt")}

    def read_list(self, name: str) -> tuple[str, list[str]]:
        """Return a list's location and its lines."""
        with self._open(LISTS, name) as (files, path):
            return self.location(LISTS, name), os.fsdecode(files.cat_file(path)).split("\n")

    def write_list(self, name: str, lines: list[str]) -> None:
        with self._open(LISTS) as (files, folder):
            _make_folder(files, folder)
            files.pipe_file(f"{folder}/{name}.partial", os.fsencode("\n".join(lines)))
            files.mv(f"{folder}/{name}.partial", f"{folder}/{name}")

    def delete(self, job_id: str, name: str) -> None:
        """Delete one of a job's files, and its folder too if nothing else is in it."""
        with self._open(job_id) as (files, folder), suppress(FileNotFoundError):
            files.rm_file(f"{folder}/{name}")
            if isinstance(files, LocalFileSystem) and not files.ls(folder):
                files.rmdir(folder)

    def drop_checkpoints(self, job_id: str) -> None:
        """Delete the job's checkpoints, and any files that killed workers left half written."""
        with self._open(job_id) as (files, folder):
            for name in _entries(files, folder):
                if OUR_FILES.fullmatch(name) and not name.startswith("weights-"):
                    files.rm_file(f"{folder}/{name}")

    def save(
        self,
        job_id: str,
        stem: str | None,
        tensors: Mapping[str, "Tensor"],
        metadata: dict[str, str] | None = None,
    ) -> str:
        """Write STEM.safetensors, or a file named by its content, and return its name."""
        on_host = _on_host(tensors)
        for _ in range(TRIES - 1):
            with suppress(StorageError):
                return self._publish(job_id, stem, on_host, metadata)
            time.sleep(PAUSE_SECONDS)
        return self._publish(job_id, stem, on_host, metadata)

    def _publish(
        self,
        job_id: str,
        stem: str | None,
        tensors: dict[str, "Tensor"],
        metadata: dict[str, str] | None,
    ) -> str:
        from safetensors.torch import save_file

        with self._open(job_id) as (files, folder), tempfile.TemporaryDirectory() as scratch:
            _make_folder(files, folder)
            partial = f"{folder}/partial-{secrets.token_hex(8)}"
            direct = isinstance(files, LocalFileSystem)
            local = Path(partial) if direct else Path(scratch, "tensors")
            try:
                # safetensors makes its files private, so restore the mode that the umask gives.
                local.touch()
                mode = local.stat().st_mode
                save_file(tensors, local, metadata)
                local.chmod(mode)
                with local.open("rb") as file:
                    os.fsync(file.fileno())
                name = f"{stem}.safetensors" if stem else _weights_name(local)
                if not direct:
                    files.put_file(str(local), partial)
                files.mv(partial, f"{folder}/{name}")
            finally:
                if files.exists(partial):
                    files.rm_file(partial)
        return name


def recorded_storage(location: str) -> Storage | None:
    """Return the storage of a location that a store records, unless it is a chain of URLs.

    The store may be someone else's, and some links of fsspec's chains unpickle files.
    """
    return None if "::" in location else Storage(location.rsplit("/", 2)[0])


def find_weights(location: str, storage: Storage | None) -> SavedWeights | None:
    """Return the weights that were saved at `location`, or None if they are gone.

    They are looked for in `storage` first, which may have moved, or have a password in its URL.
    """
    if found := storage and storage.load_weights(*file_at(location)):
        return found
    if recorded := recorded_storage(location):
        with suppress(StorageError):  # a storage that this run does not use may be out of reach
            return recorded.load_weights(*file_at(location))
    return None

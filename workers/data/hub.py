"""Fetches files and data sets from the Hugging Face hub. Only the driver does so, never a job."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import fsspec
import huggingface_hub as client
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionResolutionError,
)

from workers.data.files import content_key, documentation, find_files
from workers.data.source import NotHereError, Request
from workers.errors import InputError, require_extra
from workers.spec.base import digest

PREFIX = "hf:"
ANSWER_SECONDS = 10


class MissingFileError(InputError):
    """A model exists, but does not have the file."""


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    """Turn the many unrelated errors of the hub's clients into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # Where a download has given up, the client says only that the file is not in its cache.
        origin = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
        reason = next(filter(None, str(origin or error).splitlines()), "")
        cause = f"{type(origin or error).__name__}: {reason:.200}"
        fix = "check the name, the network and HF_TOKEN"
        if isinstance(error, GatedRepoError):
            cause, fix = "it is gated", "accept its terms on the hub and set HF_TOKEN"
        elif isinstance(error, RepositoryNotFoundError):
            cause, fix = "it does not exist, or is private or gated", "check the name and HF_TOKEN"
        raise InputError(
            f'cannot get "{name}" from the hub ({cause}); {fix}, or name local files instead'
        ) from None


@cache
def _require_answer(repo: str, repo_type: str, revision: str | None) -> None:
    """Fail at once if the hub is out of reach, where a download would retry for minutes."""
    url = client.hf_hub_url(repo, "config.json", repo_type=repo_type, revision=revision)
    try:
        client.get_hf_file_metadata(url, timeout=ANSWER_SECONDS)
    except RepositoryNotFoundError:
        raise
    except HfHubHTTPError:
        pass  # The hub is there. The download waits out a rate limit, or reports the error.


@cache  # Another program may move the revision in the hub's cache while this one fetches.
def _cached_commit(repo: str, revision: str | None, cache_dir: str) -> str:
    options: dict[str, Any] = {"cache_dir": cache_dir, "local_files_only": True}
    return client.resolve_revision(repo, revision=revision, **options).resolved


def locate(name: str) -> tuple[str, str | None]:
    """Return the repository of `NAME[@REVISION]`, and the commit of its files in the hub's cache.

    The first download records that commit. Until then, this returns the revision as it is named.
    """
    repo, _, revision = name.removeprefix(PREFIX).partition("@")
    with suppress(RevisionResolutionError):
        return repo, _cached_commit(repo, revision or None, constants.HF_HUB_CACHE)
    return repo, revision or None


def hub_file(name: str, filename: str, offline: bool = False) -> Path:
    """Return a file of the hub's model `NAME[@REVISION]`. All its files come from one commit."""
    with _hub_errors(name):
        repo, revision = locate(name)
        cached = client.try_to_load_from_cache(repo, filename, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        if cached is None and not offline:  # The cache also remembers that a file is missing.
            _require_answer(repo, "model", revision)
            try:
                return Path(client.hf_hub_download(repo, filename, revision=revision))
            except RemoteEntryNotFoundError:
                pass
            except LocalEntryNotFoundError as error:  # A mirror's 404 lacks the hub's error code.
                cause = error.__cause__
                if type(cause) is not HfHubHTTPError or cause.response.status_code != 404:
                    raise
    if cached is None and offline:
        raise NotHereError
    raise MissingFileError(f'the hub\'s "{name}" has no {filename}; name a model that does')


def hub_listing(name: str) -> list[str]:
    """Return the names of the files of the hub's model `NAME[@REVISION]`."""
    with _hub_errors(name):
        repo, revision = locate(name)
        return client.list_repo_files(repo, revision=revision)


def model_file(name: str, filename: str, request: Request) -> Path:
    """Return a file of a model, which is a local folder or else a name on the hub."""
    if (folder := request.path(name)).is_dir():
        if not (folder / filename).is_file():
            raise MissingFileError(f"{folder} has no {filename}; name the folder that does")
        return folder / filename
    if not re.fullmatch(r"(hf:)?\w[\w.-]*(/[\w.-]+)?(@.+)?", name) or name.endswith(".json"):
        raise InputError(f"nothing at {folder}; give a path relative to the suite, or a hub name")
    return hub_file(name, filename, request.offline)


@dataclass(frozen=True)
class DataSet:
    """One split of a data set that the `datasets` library streams."""

    name: str
    subset: str | None
    revision: str | None
    split: str

    @classmethod
    def parse(cls, text: str, split: str) -> Self:
        found = re.fullmatch(r"hf:([^:@#]+)(?::([^@#]+))?(?:@([^#]+))?(?:#(.+))?", text)
        if not found:
            raise InputError(f'"{text}": write hf:NAME, then any of :SUBSET, @REVISION and #SPLIT')
        return cls(found[1], found[2], found[3], found[4] or split)

    def key(self) -> str:
        """Return a cache key: the name, and also the content if the name is a local folder."""
        files = find_files(self.name, Path()) if Path(self.name).is_dir() else []
        return digest(asdict(self), list(map(str, files)), content_key(files))

    def _builder(self, **options: Any) -> Any:
        datasets = require_extra("datasets", "hub")
        if not Path(self.name).is_dir():
            _require_answer(self.name, "dataset", self.revision)
        builder = datasets.load_dataset_builder(
            self.name, self.subset, revision=self.revision, **options
        )
        for files in builder.config.data_files.values():  # `datasets` skips only a README.md.
            ignored = documentation(list(map(Path, files)))
            files[:] = [file for file in files if Path(file) not in ignored]
        return builder

    def loader(self) -> str:
        """Return the name of the loader that `datasets` chooses, such as `text` or `parquet`."""
        with _hub_errors(self.name):
            return str(self._builder().info.builder_name)

    def splits(self) -> list[str]:
        with _hub_errors(self.name):
            return list(self._builder().as_streaming_dataset())

    def rows(self, **options: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each row with its place. `options` go to the loader, and no image is decoded."""
        with _hub_errors(self.name):
            splits = self._builder(**options).as_streaming_dataset()
            if self.split not in splits:
                raise InputError(
                    f'{self.name} has no split "{self.split}"; add one of '
                    f"{', '.join(f'#{name}' for name in splits)} to its name"
                )
            stream = splits[self.split]
            # Text, CSV and JSON often declare no features, and then have nothing to decode.
            for number, row in enumerate(stream.decode(False) if stream.features else stream, 1):
                yield f"{self.name}, {self.split} row {number}", row

    def read_file(self, path: str) -> bytes:
        """Return the content of a file that a row names. It may be on the hub or in an archive."""
        if Path(self.name).is_dir() and "://" not in path:
            path = str(Path(self.name, path))
        with _hub_errors(path), fsspec.open(path) as file:
            return bytes(file.read())

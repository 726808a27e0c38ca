"""Files and data sets from the Hugging Face hub. Only the driver asks for them, and only once."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from workers.data.source import NotHereError, Request
from workers.errors import InputError, require_extra

PREFIX = "hf:"
ANSWER_SECONDS = 10


@contextmanager
def _asking(name: str) -> Iterator[None]:
    """The hub's clients raise errors of many unrelated kinds."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = next(filter(None, str(error).splitlines()), "")
        raise InputError(
            f'cannot get "{name}" from the hub ({type(error).__name__}: {reason:.200}); check the '
            "name, the network and HF_TOKEN, or name local files instead"
        ) from None


def model_file(name: str, filename: str, request: Request) -> Path:
    """From a local folder, or else from the hub's `NAME` or `NAME@REVISION`."""
    if (folder := request.path(name)).is_dir():
        if not (folder / filename).is_file():
            raise InputError(f"{folder} holds no {filename}; name the folder that does")
        return folder / filename
    if not re.fullmatch(r"(hf:)?\w[\w.-]*(/[\w.-]+)?(@.+)?", name) or name.endswith(".json"):
        raise InputError(f"nothing at {folder}; give a path relative to the suite, or a hub name")
    hub = require_extra("huggingface_hub", "hub")
    repo, _, revision = name.removeprefix(PREFIX).partition("@")
    with _asking(name):
        cached = hub.try_to_load_from_cache(repo, filename, revision=revision or None)
        if isinstance(cached, str):
            return Path(cached)
        if not request.offline:
            # Asked first without retries, which would take minutes where there is no network.
            url = hub.hf_hub_url(repo, filename, revision=revision or None)
            hub.get_hf_file_metadata(url, timeout=ANSWER_SECONDS)
            return Path(hub.hf_hub_download(repo, filename, revision=revision or None))
    raise NotHereError


@dataclass(frozen=True)
class DataSet:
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

    def _open(self) -> Any:
        if not Path(self.name).is_dir():
            hub = require_extra("huggingface_hub", "hub")
            hub.HfApi().dataset_info(self.name, revision=self.revision, timeout=ANSWER_SECONDS)
        datasets = require_extra("datasets", "hub")
        return datasets.load_dataset(self.name, self.subset, revision=self.revision, streaming=True)

    def splits(self) -> list[str]:
        with _asking(self.name):
            return list(self._open())

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row with its place. Images stay as their files' bytes."""
        with _asking(self.name):
            splits = self._open()
            if self.split not in splits:
                raise InputError(
                    f'{self.name} has no split "{self.split}"; add one of '
                    f"{', '.join(f'#{name}' for name in splits)} to its name"
                )
            for number, row in enumerate(splits[self.split].decode(False), 1):
                yield f"{self.name}, {self.split} row {number}", row

"""Storage in an object store."""

from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from workers.storage import Storage, StorageError


class Buckets(MemoryFileSystem):
    """As in s3fs, a path starts with its bucket, which `makedirs` creates and a write requires."""

    protocol = "buckets"
    existing: set[str]

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("buckets://").strip("/")

    def makedirs(self, path, exist_ok=False):
        self.existing.add(path.partition("/")[0])

    def put_file(self, local, path):
        self.pipe_file(path, Path(local).read_bytes())

    def _open(self, path, *arguments, **keys):
        if path.partition("/")[0] not in self.existing:
            raise FileNotFoundError("The specified bucket does not exist")
        return super()._open(path, *arguments, **keys)


@pytest.mark.parametrize(
    "write",
    [
        lambda storage: storage.marker_file().__enter__(),
        lambda storage: storage.save_weights("job", {"w": torch.ones(1)}),
        lambda storage: storage.write_list("a.txt", ["a store"]),
    ],
    ids=["probe", "weights", "list"],
)
def test_a_mistyped_bucket_is_an_error_and_is_not_created(write, monkeypatch):
    fsspec.register_implementation("buckets", Buckets, clobber=True)
    monkeypatch.setattr(Buckets, "existing", {"runs"}, raising=False)
    monkeypatch.setattr(Buckets, "store", {})
    monkeypatch.setattr("workers.storage.PAUSE_SECONDS", 0)
    with pytest.raises(StorageError, match=r"buckets://rnus/new: .* bucket does not exist"):
        write(Storage("buckets://rnus/new"))
    write(Storage("buckets://runs/new"))
    assert Buckets.existing == {"runs"}

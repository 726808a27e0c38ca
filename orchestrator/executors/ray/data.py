"""Copies prepared data from the driver's node to each other node, through Ray's object store."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from orchestrator.executors.ray.nodes import on_node
from workers.data.arrays import Prepared, is_prepared, publishing

CHUNK_BYTES = 64 * 2**20
CHUNKS_AHEAD = 3


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


@dataclass(frozen=True)
class Delivery:
    """The files of one prepared data set, and the node from which they can be fetched."""

    key: str
    node_id: str
    sizes: dict[Path, int]
    chunk_bytes: int

    @classmethod
    def from_here(cls, arrays: Prepared) -> "Delivery":
        sizes = {path.resolve(): path.stat().st_size for path in arrays.folder.iterdir()}
        return cls(arrays.key, ray.get_runtime_context().get_node_id(), sizes, CHUNK_BYTES)

    def receive(self) -> bool:
        """Fetch the data unless this node has it, and return whether this call fetched it."""
        if is_prepared(self.key):
            return False
        with publishing(self.key) as folder:
            if folder:
                for path, size in self.sizes.items():
                    self._copy(path, size, folder / path.name)
        return folder is not None

    def _copy(self, source: Path, size: int, target: Path) -> None:
        read = on_node(self.node_id, _read)
        requested: deque[Any] = deque()
        with target.open("wb") as file:
            for offset in range(0, size, self.chunk_bytes):
                requested.append(read.remote(source, offset, self.chunk_bytes))
                if len(requested) > CHUNKS_AHEAD:
                    file.write(ray.get(requested.popleft()))
            while requested:
                file.write(ray.get(requested.popleft()))

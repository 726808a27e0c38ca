"""Writes and reads a job's checkpoint, on any number of ranks.

The main file holds the state as JSON, and every tensor that is not sharded. Each rank writes its
shards to a part of its own. The main file names the parts and is written last, so a checkpoint
appears whole or not at all. Reading takes one tensor's rows at a time, whoever wrote them.
"""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workers.storage import OUR_FILES, Storage, StorageError
from workers.training.ranks import Ranks, is_sharded, own_part, own_rows, shard_rows

STATE = "qkvbench.state"  # a tensor of bytes
PARTS, SHARDED = "parts", "sharded"  # keys of the state: the parts' files, and what they hold


class Checkpoint:
    """A checkpoint that is open for reading. A part is fetched only if its rows are asked for."""

    def __init__(self, storage: Storage, run_id: str, name: str, held: ExitStack) -> None:
        self._storage, self._run_id, self._held, self._main = storage, run_id, held, name
        self._files: dict[str, Any] = {}
        self.state = json.loads(self._file(name).get_tensor(STATE).numpy().tobytes())
        self.parts: list[str] = self.state.pop(PARTS, [])
        self._sharded: set[str] = set(self.state.pop(SHARDED, []))
        self.names: list[str] = sorted({*self._file(name).keys(), *self._sharded} - {STATE})

    def _file(self, name: str) -> Any:
        if name not in self._files:
            path = self._held.enter_context(self._storage.local_file(self._run_id, name))
            try:
                self._files[name] = self._held.enter_context(safe_open(path, "pt"))
            except (SafetensorError, OSError) as error:
                raise StorageError(
                    f"{self._storage}/{self._run_id}: its checkpoint is damaged ({error}); "
                    "delete that folder"
                ) from None
        return self._files[name]

    @torch.no_grad()
    def fill(self, name: str, tensor: Tensor) -> Tensor:
        """Copy this rank's rows of a saved tensor into `tensor`, and return that."""
        if not tensor.ndim:
            return tensor.copy_(self._file(self._main).get_tensor(name))
        files, wanted = self.parts if name in self._sharded else [self._main], own_rows(tensor)
        for rank, file in enumerate(files):
            held = shard_rows(len(tensor), rank, len(files))
            start, stop = max(held.start, wanted.start), min(held.stop, wanted.stop)
            if start < stop:
                rows = self._file(file).get_slice(name)[start - held.start : stop - held.start]
                own_part(tensor)[start - wanted.start : stop - wanted.start] = rows
        return tensor


class Checkpoints:
    """One rank's access to its job's checkpoint, of which each replaces the one before."""

    def __init__(self, storage: Storage, run_id: str, device: str, ranks: Ranks) -> None:
        self._storage, self._run_id, self._ranks = storage, run_id, ranks
        self._stem = f"checkpoint-{device}"
        self._outdated: list[str] = []
        """The parts that this rank deletes once there is a newer checkpoint."""

    def save(self, tensors: Mapping[str, Tensor], state: dict[str, Any]) -> None:
        """Sharded ranks must all call this. Otherwise only the first does."""
        storage, written = self._storage, []
        if not storage.has_checkpoints:
            return
        shards = {name: own_part(each) for name, each in tensors.items() if is_sharded(each)}
        if shards:
            stem = f"{self._stem}-{secrets.token_hex(8)}"
            written.append(storage.save(self._run_id, stem, shards))
            state = state | {PARTS: self._ranks.gathered(written[0]), SHARDED: list(shards)}
        if self._ranks.rank == 0:
            rest = {name: each for name, each in tensors.items() if name not in shards}
            encoded = torch.frombuffer(bytearray(json.dumps(state), "ascii"), dtype=torch.uint8)
            storage.save(self._run_id, self._stem, rest | {STATE: encoded})
        if shards:
            self._ranks.gathered(None)  # the old parts must stay until the main file is replaced
        for name in self._outdated:
            storage.delete(self._run_id, name)
        self._outdated = written

    @contextmanager
    def latest(self) -> Iterator[Checkpoint | None]:
        """Yield the checkpoint, or None unless every rank sees the same one with all its parts."""
        storage, name, found = self._storage, f"{self._stem}.safetensors", None
        with ExitStack() as held:
            if storage.has_checkpoints and storage.holds(self._run_id, name):
                found = Checkpoint(storage, self._run_id, name, held)
                if self._ranks.rank == 0:  # in a shared storage, anybody may have written the names
                    parts = (part for part in found.parts if part.startswith(f"{self._stem}-"))
                    self._outdated = list(filter(OUR_FILES.fullmatch, parts))
                if not all(storage.holds(self._run_id, part) for part in found.parts):
                    found = None
            yield found if self._ranks.agree(found and (found.state, found.parts)) else None

"""The base class of the cache formats, and the steps that several of them share.

Specs and sizing ask a format for its bytes, so torch is imported only where tensors are made.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import numpy as np
    import torch
    from numpy.typing import NDArray
    from torch import Tensor

GROUP = 32  # So many numbers of a row share a scale, in the formats that have groups.
FLOAT16_MAX, FLOAT16_TINY = 65_504.0, 2.0**-24


@dataclass(frozen=True)
class KeyOrder:
    """The order in which a backend holds a key's channels. An engine may store them in another."""

    model_type: str = ""
    """The family, as `transformers` names the text model."""
    paired: bool = False
    """Whether the backend has moved the checkpoint's channels i and i + width / 2 side by side."""


PLAIN_ORDER = KeyOrder()

Matrices = Mapping[str, "Tensor"]
"""What calibration found for a model's fitted formats, under names such as "3.key.mean"."""
PLACEHOLDERS: Matrices = {}
"""Stands for matrices where only speed and bytes count. Any other empty mapping is refused."""


class CacheFormat(ABC):
    """A way to store one head's row of keys or values as bytes."""

    name: ClassVar[str]
    """What a suite calls it, in lower case."""
    kernels: ClassVar[tuple[str, ...]] = ()
    """The fast kernels that read it: "numba", "triton" or both. Elsewhere it decodes as `plain`."""
    engine: ClassVar[str | None] = None
    """The engine that has it under this name, as `orchestrator.sizing.engines` lists them."""
    width_multiple: ClassVar[int] = 1
    """It is defined only for rows whose width is a multiple of this."""

    def __init_subclass__(cls) -> None:
        cls.kernels = vars(cls).get("kernels", ())  # A parent's kernels would read other bytes.

    @abstractmethod
    def row_bytes(self, width: int) -> int:
        """Return the bytes of a row of `width` numbers, with its scales and offsets."""

    @abstractmethod
    def encode(self, rows: Tensor) -> Tensor:
        """Turn float32 [..., width], which is in the format's basis, into uint8 [..., bytes]."""

    @abstractmethod
    def decode(self, packed: Tensor, width: int) -> Tensor:
        """Turn uint8 [..., bytes] into float32 [..., width], in the format's basis."""

    def basis(self, width: int) -> NDArray[np.float64] | None:
        """Return an orthogonal matrix that multiplies each block of a row before it is encoded."""
        return None

    def for_slot(self, slot: str, order: KeyOrder) -> CacheFormat:
        """Return the format as it stores this slot, such as "key" or "value", of some model."""
        return self

    def for_layer(self, layer: int, matrices: Matrices) -> CacheFormat:
        """Return what `for_slot` gave, with its matrices. It packs [batch, heads, rows, width]."""
        return self

    def shared_bytes(self, width: int) -> int:
        """Return the bytes of one head's matrices, which all sequences share."""
        return 0

    @property
    def query_format(self) -> CacheFormat | None:
        """The format, in the same basis, to which an engine rounds a query that meets its keys."""
        return None

    def round_query(self, query: Tensor) -> Tensor:
        return self.query_format.rounded(query) if self.query_format else query

    def rounded(self, rows: Tensor) -> Tensor:
        """Return rows of any dtype as they come back from a cache, in float32."""
        return self.unpack(self.pack(rows), rows.shape[-1])

    def into_basis(self, rows: Tensor, inverse: bool = False) -> Tensor:
        """Rotate float32 rows into the format's basis, or with `inverse` back out of it."""
        matrix = _basis_matrix(self, rows.shape[-1], inverse, rows.device)
        if matrix is None:
            return rows
        return (rows.reshape(*rows.shape[:-1], -1, len(matrix)) @ matrix).flatten(-2)

    def pack(self, rows: Tensor) -> Tensor:
        """Return the bytes that a cache holds for rows of any dtype."""
        with _without_autocast(rows):
            return self.encode(self.into_basis(rows.float()))

    def unpack(self, packed: Tensor, width: int) -> Tensor:
        """Return the float32 rows that a cache's bytes stand for."""
        with _without_autocast(packed):
            return self.into_basis(self.decode(packed, width), inverse=True)


@dataclass(frozen=True)
class OrderedFormat(CacheFormat):
    """An engine's format whose rounding depends on the slot, and on the order of its channels."""

    slot: str = "key"
    order: KeyOrder = PLAIN_ORDER

    def for_slot(self, slot: str, order: KeyOrder) -> CacheFormat:
        return replace(self, slot=slot, order=order if slot == "key" else PLAIN_ORDER)

    def reordered(
        self, rotation: NDArray[np.float64], width: int, paired: bool
    ) -> NDArray[np.float64]:
        """Return a basis that first puts a row into the engine's order, which may be `paired`."""
        import numpy as np

        if paired == self.order.paired:
            return rotation
        places = np.arange(width).reshape((-1, 2) if paired else (2, -1)).T.flatten()
        return np.kron(np.eye(width // len(rotation)), rotation)[places].astype(np.float64)


@cache
def _basis_matrix(
    form: CacheFormat, width: int, inverse: bool, device: torch.device
) -> Tensor | None:
    import torch

    if (basis := form.basis(width)) is None:
        return None
    with torch.inference_mode(False):
        matrix = basis.T.copy() if inverse else basis
        return torch.tensor(matrix, dtype=torch.float32, device=device)


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return a float32 table that stays on the device, since a copy waits for a GPU."""
    import torch

    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def _without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Autocast would round a format's arithmetic, and on a CPU it cannot join float16 tensors."""
    import torch

    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def as_bytes(*parts: Tensor) -> Tensor:
    """Join the bytes of some tensors along their last dimension."""
    import torch

    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=-1)


def from_bytes(packed: Tensor, dtype: str) -> Tensor:
    """Read some columns of bytes as numbers of a torch dtype, and return them in float32."""
    import torch

    aligned = packed.clone(memory_format=torch.contiguous_format)
    return aligned.view(getattr(torch, dtype)).float()


def grouped(x: Tensor) -> Tensor:
    """[..., width] -> [..., groups, size]. A short last group is filled with its last number."""
    import torch

    size = min(GROUP, x.shape[-1])
    if missing := -x.shape[-1] % size:
        x = torch.cat((x, x[..., -1:].expand(*x.shape[:-1], missing)), dim=-1)
    return torch.unflatten(x, -1, (-1, size))


def finite_half(x: Tensor, least: float = FLOAT16_TINY) -> Tensor:
    """Round to float16 without overflow. By default the result is positive, as a scale must be."""
    return x.clamp(least, FLOAT16_MAX).half()


def hadamard_matrix(size: int) -> NDArray[np.float64]:
    """Return Sylvester's Hadamard matrix, scaled to be a rotation."""
    from scipy.linalg import hadamard

    matrix: NDArray[np.float64] = hadamard(size) / size**0.5
    return matrix

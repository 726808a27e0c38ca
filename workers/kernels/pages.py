"""Allocates a CPU's large buffers on huge pages, so that reading them waits less for the TLB."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PAGE = 4096  # A processor prefetches within a page, so a tile is read fastest if it starts one.


def _on_huge_pages(size: int) -> NDArray[np.uint8]:
    """NumPy asks Linux for huge pages for arrays of 4 MiB or more, and torch does not."""
    memory = np.empty(size + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size]


def zeros_on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    memory = _on_huge_pages(math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(memory).view(dtype).view(shape).zero_()


def move_to_huge_pages(tensors: Iterable[Tensor]) -> None:
    """Move tensors into one block, one at a time. Each still has a storage of its own."""
    tensors = [each for each in tensors if each.numel()]
    room = _on_huge_pages(sum(each.nbytes + PAGE for each in tensors))
    for tensor in tensors:
        own = torch.from_numpy(room[: tensor.nbytes])
        room = room[tensor.nbytes + -tensor.nbytes % PAGE :]
        tensor.data = own.view(tensor.dtype).view(tensor.shape).copy_(tensor.data)

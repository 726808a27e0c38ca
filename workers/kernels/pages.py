"""Allocates a CPU's large buffers on huge pages, so that reading them waits less for the TLB."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

CACHE_LINE = 64


def zeros_on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks Linux for huge pages for arrays of 4 MiB or more, and torch does not."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % CACHE_LINE :][:size]
    return torch.from_numpy(aligned).view(dtype).view(shape).zero_()


def move_to_huge_pages(tensors: Iterable[Tensor]) -> None:
    """Move tensors into one block of memory, in which each still has a storage of its own."""
    tensors = [each for each in tensors if each.numel()]
    sizes = [each.nbytes + -each.nbytes % CACHE_LINE for each in tensors]
    block = zeros_on_huge_pages((sum(sizes),), torch.uint8)
    for tensor, room in zip(tensors, block.split_with_sizes(sizes), strict=True):
        own = torch.from_numpy(room.numpy()[: tensor.nbytes])
        tensor.data = own.view(tensor.dtype).view(tensor.shape).copy_(tensor.data)

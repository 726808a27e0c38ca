"""A format that the product does not have: a byte for each number, and a scale for each row."""

import numpy as np
import torch

from workers.cache.formats import CacheFormat


class RowBytes(CacheFormat):
    name = "row8"

    def row_bytes(self, width):
        return width + 4

    def basis(self, width):
        """A rotation that is not its own inverse."""
        return np.linalg.qr(np.random.default_rng(0).normal(size=(width, width))).Q

    def encode(self, rows):
        scale = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        codes = (rows / scale).round().to(torch.int8)
        return torch.cat((codes.view(torch.uint8), scale.view(torch.uint8)), dim=-1)

    def decode(self, packed, width):
        scale = packed[..., width:].clone(memory_format=torch.contiguous_format)
        return packed[..., :width].view(torch.int8) * scale.view(torch.float32)

"""A plug-in: a cache format with 4-bit codes between each row's least and greatest number."""

import torch

from qkvbench import CacheFormat


class RowMinMax(CacheFormat):
    name = "min-max4"
    width_multiple = 2

    def row_bytes(self, width: int) -> int:
        return width // 2 + 4  # two codes in a byte, and then two 16-bit numbers

    def encode(self, rows: torch.Tensor) -> torch.Tensor:
        least, greatest = rows.aminmax(dim=-1, keepdim=True)
        least, step = least.half(), ((greatest - least) / 15).clamp_min(1e-6).half()
        codes = ((rows - least) / step).round().clamp(0, 15).to(torch.uint8)
        pairs = codes[..., ::2] | codes[..., 1::2] << 4
        return torch.cat((pairs, torch.cat((least, step), -1).view(torch.uint8)), -1)

    def decode(self, packed: torch.Tensor, width: int) -> torch.Tensor:
        pairs, ends = packed[..., : width // 2], packed[..., width // 2 :]
        ends = ends.clone(memory_format=torch.contiguous_format).view(torch.float16).float()
        codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)
        return ends[..., :1] + ends[..., 1:] * codes

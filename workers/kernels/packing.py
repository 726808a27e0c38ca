"""Packs the rows of a cache into bytes, and unpacks them. docs/variants.md defines the formats.

A packed row holds its codes, and then its scales and offsets in float16.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from scipy.linalg import hadamard
from torch import Tensor

from workers.spec.cache import GROUP, FormatName

FLOAT8_MAX, FLOAT16_MAX, FLOAT16_TINY = 448.0, 65_504.0, 2.0**-24
LARGEST_ROTATION = 128
INT4_RANGE = 0.95  # Clipping a group's extremes a little makes its other errors smaller.


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(hadamard(size) / math.sqrt(size), dtype=torch.float32, device=device)


def _rotated(x: Tensor) -> Tensor:
    """Spread each row's outliers over its numbers. The rotation is its own inverse."""
    size = math.gcd(x.shape[-1], LARGEST_ROTATION)
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        return (torch.unflatten(x, -1, (-1, size)) @ _hadamard(size, x.device)).flatten(-2)


def int4_rotation(width: int) -> Tensor:
    """Return the symmetric matrix by which an `int4` row is rotated before it is packed."""
    return _rotated(torch.eye(width))


def _grouped(x: Tensor) -> Tensor:
    """[..., width] -> [..., groups, size]. A short last group is filled with its last number."""
    size = min(GROUP, x.shape[-1])
    if missing := -x.shape[-1] % size:
        x = torch.cat((x, x[..., -1:].expand(*x.shape[:-1], missing)), dim=-1)
    return torch.unflatten(x, -1, (-1, size))


def _half(x: Tensor, least: float = FLOAT16_TINY) -> Tensor:
    return x.clamp(least, FLOAT16_MAX).half()


def _int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes, and the scale and offset that fit them best by least squares."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (INT4_RANGE * (high - low) / 15).clamp(min=FLOAT16_TINY)
    codes = ((groups - (high + low) / 2) / step + 7.5).round().clamp(0, 15)
    centred = codes - (mean_code := codes.mean(-1, keepdim=True))
    spread = centred.square().sum(-1, keepdim=True).clamp(min=1e-6)
    scale = _half((centred * groups).sum(-1, keepdim=True) / spread)
    offset = _half(groups.mean(-1, keepdim=True) - scale * mean_code, -FLOAT16_MAX)
    codes = ((groups - offset) / scale).round().clamp(0, 15)
    return codes, torch.cat((scale, offset), dim=-1)


def pack(rows: Tensor, form: FormatName) -> Tensor:
    """[..., width] -> [..., bytes]"""
    x, width = rows.float(), rows.shape[-1]
    if form == "float16":
        return x.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().contiguous().view(torch.uint8)
    if form == "bfloat16":
        return x.bfloat16().contiguous().view(torch.uint8)
    if form == "float8":
        scales = _half(x.abs().amax(-1, keepdim=True) / FLOAT8_MAX)
        codes = (x / scales).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(torch.float8_e4m3fn)
    elif form == "int8":
        groups = _grouped(x)
        scales = _half(groups.abs().amax(-1, keepdim=True) / 127)
        codes = (groups / scales).round().clamp(-127, 127).to(torch.int8).flatten(-2)[..., :width]
    else:
        codes, scales = _int4(_grouped(_rotated(x)))
        pairs = F.pad(codes.to(torch.uint8).flatten(-2)[..., :width], (0, width % 2))
        codes = pairs[..., 0::2] | pairs[..., 1::2] << 4
    scales = scales.reshape(*x.shape[:-1], -1).contiguous()
    return torch.cat((codes.contiguous().view(torch.uint8), scales.view(torch.uint8)), dim=-1)


def unpack(packed: Tensor, form: FormatName, width: int) -> Tensor:
    """[..., bytes] -> [..., width], in float32"""
    if form in ("float16", "bfloat16"):
        return packed.view(getattr(torch, form)).float()
    split = math.ceil(width / 2) if form == "int4" else width
    codes = packed[..., :split]
    scales = (
        packed[..., split:].clone(memory_format=torch.contiguous_format).view(torch.float16).float()
    )
    if form == "float8":
        return codes.view(torch.float8_e4m3fn).float() * scales
    if form == "int8":
        return (_grouped(codes.view(torch.int8)) * scales[..., None]).flatten(-2)[..., :width]
    codes = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)[..., :width]
    groups = torch.addcmul(scales[..., 1::2, None], _grouped(codes), scales[..., 0::2, None])
    return _rotated(groups.flatten(-2)[..., :width])

"""Rotary position embedding, on adjacent pairs of dimensions."""

import torch
from torch import Tensor

BASE = 10_000.0


def frequencies(width: int, device: torch.device) -> Tensor:
    exponents = torch.arange(0, width, 2, device=device, dtype=torch.float32) / width
    return torch.pow(BASE, -exponents)


def turns(positions: Tensor, width: int) -> Tensor:
    """The cosine and sine of each pair's angle: [time, width / 2, 2], in float32."""
    angles = positions[:, None] * frequencies(width, positions.device)
    return torch.stack((angles.cos(), angles.sin()), dim=-1)


def rotate(x: Tensor, turn: Tensor, inverse: bool = False) -> Tensor:
    """Rotate the leading dimensions of `x` [..., time, dim] that `turn` covers."""
    width = 2 * turn.shape[1]
    if width < x.shape[-1]:
        return torch.cat((rotate(x[..., :width], turn, inverse), x[..., width:]), dim=-1)
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    if torch.compiler.is_compiling():  # which fuses this form, and has no complex numbers
        (even, odd), (cos, sin) = pairs.unbind(-1), turn.unbind(-1)
        sin = -sin if inverse else sin
        turned = torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1)
    else:
        if pairs.storage_offset() % 2 or any(stride % 2 for stride in pairs.stride()[:-1]):
            pairs = pairs.clone(memory_format=torch.contiguous_format)
        factor = torch.view_as_complex(turn)
        factor = factor.conj() if inverse else factor
        turned = torch.view_as_real(torch.view_as_complex(pairs) * factor)
    return turned.flatten(-2).to(x.dtype)

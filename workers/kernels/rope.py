"""Rotary position embedding, on adjacent pairs of dimensions."""

import math

import torch
from torch import Tensor

from workers.spec.rope import PLAIN_ROPE, Rope

BASE = 10_000.0


def _stretched_share(rope: Rope, plain: Tensor) -> Tensor:
    """Return how far each pair's frequency moves to the stretched one, from 0 to 1."""
    if rope.scaling == "linear":
        return torch.ones_like(plain)
    if rope.scaling == "llama3":  # blends linearly in the number of turns
        turns = plain * (rope.original_context / (2 * math.pi))
        return ((rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)

    def pair_that_makes(turns: float) -> float:
        return len(plain) * math.log(
            rope.original_context / (2 * math.pi * turns), rope.base or BASE
        )

    # YaRN (arXiv 2309.00071) blends linearly in the pair's number.
    first, last = pair_that_makes(rope.fast_turns), pair_that_makes(rope.slow_turns)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    pairs = torch.arange(len(plain), device=plain.device)
    return ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)


def frequencies(width: int, device: torch.device, rope: Rope = PLAIN_ROPE) -> Tensor:
    exponents = torch.arange(0, width, 2, device=device, dtype=torch.float32) / width
    plain = torch.pow(rope.base or BASE, -exponents)
    return plain.lerp(plain / rope.factor, _stretched_share(rope, plain)) if rope.scaling else plain


def cos_sin(positions: Tensor, width: int, rope: Rope = PLAIN_ROPE) -> Tensor:
    """Return the cosine and sine of each pair's angle, as [..., time, width / 2, 2] in float32."""
    angles = positions[..., None] * frequencies(width, positions.device, rope)
    return torch.stack((angles.cos(), angles.sin()), dim=-1)


def rotate(x: Tensor, table: Tensor, inverse: bool = False) -> Tensor:
    """Rotate as many leading channels of `x` [..., time, dim] as `table` from `cos_sin` covers."""
    width = 2 * table.shape[-2]
    if width < x.shape[-1]:
        return torch.cat((rotate(x[..., :width], table, inverse), x[..., width:]), dim=-1)
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    if torch.compiler.is_compiling():  # The compiler fuses this form, but not complex numbers.
        (even, odd), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
        sin = -sin if inverse else sin
        rotated = torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1)
    else:
        if pairs.storage_offset() % 2 or any(stride % 2 for stride in pairs.stride()[:-1]):
            pairs = pairs.clone(memory_format=torch.contiguous_format)
        factor = torch.view_as_complex(table)
        factor = factor.conj() if inverse else factor
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * factor)
    return rotated.flatten(-2).to(x.dtype)

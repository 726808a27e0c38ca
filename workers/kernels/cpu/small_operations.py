"""Translates torch's small operations into those of `elementwise`, which replay much faster."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workers.kernels.cpu import elementwise
from workers.kernels.cpu.elementwise import COPY, Operation, operation
from workers.kernels.layout import memory_of

aten = torch.ops.aten
BINARY = {
    aten.add.Tensor: elementwise.ADD,
    aten.sub.Tensor: elementwise.SUBTRACT,
    aten.mul.Tensor: elementwise.MULTIPLY,
    aten.div.Tensor: elementwise.DIVIDE,
}
UNARY = {
    aten.sigmoid.default: elementwise.SIGMOID,
    aten.silu.default: elementwise.SILU,
    aten.elu.default: elementwise.ELU,
    aten.softplus.default: elementwise.SOFTPLUS,
    aten.exp.default: elementwise.EXP,
    aten.rsqrt.default: elementwise.RSQRT,
}
RESHAPES = (aten.flatten, aten.reshape, aten.contiguous, aten.clone)
CONSTANTS = (aten.new_full, aten.new_zeros, aten.new_ones)


def _translated(op: Any, args: Sequence[Any], out: Tensor) -> list[Operation | None]:
    if op.overloadpacket in RESHAPES and out.is_contiguous():
        return [operation(COPY, out.view(args[0].shape), args[0])]
    match op, args:
        case _, [x, y] if op in BINARY:
            return [operation(BINARY[op], out, x, y)]
        case (_, [x]) | (aten.elu.default, [x, 1]) if op in UNARY:
            return [operation(UNARY[op], out, x)]
        case aten.neg.default, [x]:
            return [operation(elementwise.MULTIPLY, out, x, -1.0)]
        case aten.copy_.default, [_, x] if memory_of(out) != memory_of(x):
            return [operation(COPY, out, x)]
        case aten.cat.default, [parts, dim] if all(part.dim() == out.dim() for part in parts):
            places = out.split([part.shape[dim] for part in parts], dim)
            return [operation(COPY, *pair) for pair in zip(places, parts, strict=True)]
        case aten.sum.dim_IntList, [x, [dim], True]:
            return [operation(elementwise.SUM, out.movedim(dim, -1), x.movedim(dim, -1))]
        case aten.repeat_interleave.self_int, [x, repeats, int(dim)] if dim >= 0:
            return [operation(COPY, out.unflatten(dim, (-1, repeats)), x.unsqueeze(dim + 1))]
        case aten.pad.default, [x, [before, after], "constant", *value] if min(before, after) >= 0:
            inside = out.narrow(-1, before, x.shape[-1])
            return [operation(COPY, out, *(value or [0.0])), operation(COPY, inside, x)]
    return []


def replacement(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Tensor
) -> list[Operation]:
    """Return operations that compute `out` again from float32 tensors, or none if none do."""
    found: list[Operation | None] = []
    if op.overloadpacket in CONSTANTS:
        found = [operation(COPY, out, out.clone())]
    elif not kwargs and out.dim() and out.numel():
        found = _translated(op, args, out)
    return [each for each in found if each] if all(found) else []

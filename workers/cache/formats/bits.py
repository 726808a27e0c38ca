"""Packs codes of 0 to 8 bits without gaps, each from its lowest bit, and the first one lowest.

So eight neighbouring codes of b bits fill exactly b bytes, and a vector unit reads them with one
broadcast, one shift and one mask. `bits` has each code's size, and broadcasts against the codes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def _places(bits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the byte in which each code starts, and the bit."""
    starts = bits.cumsum(-1) - bits
    return (starts // 8).expand(*rows.shape[:-1], -1), (starts % 8).short()


def pack_bits(codes: Tensor, bits: Tensor, size: int) -> Tensor:
    """[..., width] -> uint8 [..., size]"""
    byte, bit = _places(bits, codes)
    shifted = codes.short() << bit
    pairs = shifted.new_zeros(*codes.shape[:-1], size + 1).scatter_add_(-1, byte, shifted)
    pairs[..., 1:] |= pairs[..., :-1] >> 8
    return pairs[..., :size].byte()


def unpack_bits(packed: Tensor, bits: Tensor) -> Tensor:
    """uint8 [..., bytes] -> int16 [..., width]. At least one more byte must follow the codes."""
    byte, bit = _places(bits, packed)
    pairs = packed.short()
    pairs[..., :-1] |= pairs[..., 1:] << 8
    return pairs.gather(-1, byte) >> bit & ((1 << bits) - 1).short()

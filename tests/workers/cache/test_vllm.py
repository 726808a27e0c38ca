"""vLLM's dtypes, against their definitions in its source, worked out for one row at a time."""

import struct

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag, hadamard

from workers.cache.formats import FORMATS, KeyOrder

# The signs of vLLM 0.36's rotation for a head of 64, as its own function draws them.
SIGNS = "+-++----+--++-+-++--+++-+-+--++-+---++-++-+-++---------+-------+"
# Every finite number of e4m3 that is not negative.
E4M3 = np.array(
    [m / 8 * 2.0**-6 for m in range(8)]
    + [(1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)][:-1]
)


def rows(width):
    x = torch.randn(40, width, generator=torch.Generator().manual_seed(0))
    x[20:, 3] *= 20
    return x * torch.logspace(-3, 3, 40)[:, None]


def nearest_e4m3(x):
    return np.sign(x) * E4M3[np.abs(np.abs(x)[..., None] - E4M3).argmin(-1)]


def test_fp8_has_no_scale_so_it_cuts_large_keys_and_queries_off_and_loses_small_ones():
    x, form = rows(64), FORMATS["fp8"]
    expected = nearest_e4m3(x.double().numpy())
    assert np.array_equal(form.rounded(x), expected)
    assert np.array_equal(form.round_query(x), expected)
    assert (expected.max(), form.pack(x).shape) == (448, (40, 64))


@pytest.mark.parametrize(
    ("name", "largest", "nearest"),
    [("int8_per_token_head", 127, np.round), ("fp8_per_token_head", 448, nearest_e4m3)],
)
def test_an_8_bit_row_has_one_float32_scale_and_an_exact_query(name, largest, nearest):
    x, form = rows(80), FORMATS[name]
    packed, exact = form.pack(x), x.double().numpy()
    scales = np.abs(exact).max(-1, keepdims=True) / largest
    assert np.allclose(packed[:, 80:].numpy().copy().view(np.float32), scales)
    assert np.allclose(form.unpack(packed, 80), nearest(exact / scales) * scales, atol=0)
    assert torch.equal(form.round_query(x), x)


@pytest.mark.parametrize(("width", "block"), [(64, 64), (192, 64), (80, 16)])
def test_int4_is_rotated_with_vllm_s_signs_and_keeps_its_zero_in_the_scale(width, block):
    signs = np.array([1 if sign == "+" else -1 for sign in SIGNS[:block]])
    rotation = block_diag(*[signs[:, None] * hadamard(block)] * (width // block))
    x, form = rows(width), FORMATS["int4_per_token_head"]
    for row, packed in zip(x.double().numpy(), form.pack(x), strict=True):
        rotated = row @ rotation
        low, high = min(rotated.min(), 0), max(rotated.max(), 0)
        scale = (high - low) / 15
        zero = round(-low / scale)
        codes = np.clip(np.round(rotated / scale + zero), 0, 15).astype(int)
        assert packed[:-4].tolist() == list(codes[0::2] + 16 * codes[1::2])
        assert packed[-4] % 16 == zero
        assert struct.unpack("f", bytes(packed[-4:].tolist())) == pytest.approx((scale,), 1e-5)
        expected = (codes - zero) * scale @ np.linalg.inv(rotation)
        assert np.allclose(form.unpack(packed, width), expected, atol=1e-4 * scale)


def test_int4_stores_a_key_in_the_checkpoint_s_order_whatever_the_backend_s():
    x, form = rows(64), FORMATS["int4_per_token_head"]
    paired = torch.stack(x.chunk(2, -1), -1).flatten(-2)
    found = form.for_slot("key", KeyOrder("llama", paired=True)).pack(paired)
    assert torch.equal(found[:, :-4], form.pack(x)[:, :-4])

"""The cache formats, against their definitions and against llama.cpp's quantisers in `gguf`."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from workers.cache.formats import FORMATS, PLACEHOLDERS, format_named
from workers.errors import InputError


def bound(form):
    return FORMATS[form].for_layer(0, PLACEHOLDERS)


def rounded(x, form):
    return bound(form).rounded(x)


def theirs(x, kind):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), kind), kind))


BITS = {"int8": 8.5, "int4": 5, "int3": 4, "int2": 3, "float8": 8.25, "fit2": 2.25, "fit5": 5.25}


@pytest.mark.parametrize(("form", "bits"), BITS.items())
def test_a_head_of_64_takes_the_stated_bits_for_each_number(form, bits):
    assert bound(form).pack(torch.randn(1, 1, 3, 64)).nbytes * 8 == 3 * 64 * bits


def on_widths(*widths):
    cases = [(e, n) for e, form in FORMATS.items() for n in widths if not n % form.width_multiple]
    return pytest.mark.parametrize(("form", "width"), cases)


@on_widths(1, 7, 16, 32, 33, 80, 96, 192)
def test_any_width_and_size_of_number_comes_back_within_the_format_s_precision(form, width):
    x = torch.randn(1, 2, 40, width) * torch.logspace(-2, 3, 40)[:, None]
    x[0, 0, 0] = 0
    if form == "fp8":  # it has no scale
        x = x.sign() * x.abs().clamp(2**-6, 448)
    packed, size = bound(form).pack(x), FORMATS[form].row_bytes(width)
    assert (packed.dtype, packed.shape) == (torch.uint8, (1, 2, 40, size))
    # Any format keeps at least half of its bits as precision, less two.
    bits = 8 * FORMATS[form].row_bytes(1024) / 1024
    precision = {"int8": 0.01, "int4": 0.14, "float8": 0.0625}.get(form, 2 ** (2 - bits / 2))
    assert ((rounded(x, form) - x).norm(dim=-1) <= precision * x.norm(dim=-1) + 1e-6).all()


def test_wide_heads_are_fitted_on_several_threads():
    threads, x = torch.get_num_threads(), torch.randn(1, 2, 4, 256)
    torch.set_num_threads(2)
    try:
        torch.testing.assert_close(rounded(x, "fit8"), x, atol=0.1, rtol=0)
    finally:
        torch.set_num_threads(threads)


@on_widths(48, 64)
def test_autocast_changes_no_byte_and_no_number(form, width):
    x = torch.randn(3, 2, 5, width).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        packed, numbers = bound(form).pack(x), rounded(x, form)
    assert torch.equal(packed, bound(form).pack(x.float()))
    assert torch.equal(numbers, rounded(x.float(), form))


def test_a_name_is_read_in_any_letter_case_and_an_unknown_one_is_an_error():
    assert format_named("Int8").name == "int8"
    for unknown in ("int5", "fit1", 4, ["int4"]):
        with pytest.raises(InputError, match="is no cache format; choose from int8"):
            format_named(unknown)


def test_a_format_does_not_inherit_its_parent_s_kernels():
    class Changed(type(FORMATS["int8"])):
        name = "changed"

    assert FORMATS["int8"].kernels
    assert not Changed.kernels


def test_the_bytes_of_a_format_are_known_without_torch():
    program = (
        "import sys; from workers.cache.formats import FORMATS; "
        "assert all(each.row_bytes(64) for each in FORMATS.values()); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_int8_is_q8_0():
    x = torch.randn(50, 64)
    ours, expected = rounded(x, "int8"), theirs(x, gguf.GGMLQuantizationType.Q8_0)
    assert (ours == expected).float().mean() > 0.97  # we round with the scale as it is stored
    assert (ours - x).norm() <= (expected - x).norm()


def test_int4_errs_less_than_q4_1_which_has_as_many_bits_and_far_less_beside_an_outlier():
    x = torch.randn(200, 64)
    for most in (1, 0.6):
        expected = theirs(x, gguf.GGMLQuantizationType.Q4_1)
        assert (rounded(x, "int4") - x).norm() < most * (expected - x).norm()
        x[:, [5, 40]] += 15


def test_float8_has_three_bits_of_mantissa():
    x = torch.cat((torch.tensor([448.0]), 1 + 400 * torch.rand(63)))
    step = 2 ** (np.floor(np.log2(x.numpy())) - 3)
    assert rounded(x, "float8").tolist() == (np.round(x.numpy() / step) * step).tolist()

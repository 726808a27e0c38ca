"""The fitted formats and their bit packing, against formulas and a reader in plain Python."""

import itertools
import math

import numpy as np
import pytest
import scipy.fft
import scipy.stats
import torch

from workers.cache.formats import FORMATS, KeyOrder
from workers.cache.formats.bits import pack_bits, unpack_bits
from workers.cache.formats.fitted import ERRORS, allot_bits
from workers.conversion.fitting import fit_axes, moments
from workers.errors import InputError

ROWS = 4000


def fitted(bits, rows, gradients):
    """Return a format that is calibrated on [heads, time, width], and the matrices."""
    parts = fit_axes(*moments(rows, gradients))
    matrices = {f"5.value.{name}": each for name, each in parts.items()}
    return FORMATS[f"fit{bits}"].for_slot("value", KeyOrder()).for_layer(5, matrices), parts


def correlated(width, heads=2):
    """Gaussian rows far from 0, and gradients of one length, whose directions differ in weight."""
    mixing = torch.randn(heads, width, width) / width**0.5 + 2 * torch.eye(width)
    rows = 50 + torch.randn(heads, ROWS, width) @ mixing
    gradients = torch.randn(heads, ROWS, width) * torch.logspace(0, -1.5, width)
    return rows, gradients / gradients.norm(dim=-1, keepdim=True)


def added_kl(form, rows, gradients):
    errors = form.rounded(rows[None])[0] - rows
    return (errors * gradients).sum(-1).square().mean(-1)


def codes_of(row, sizes):
    whole = int.from_bytes(bytes(row), "little")
    starts = itertools.accumulate(sizes, initial=0)
    return [whole >> start & (1 << size) - 1 for start, size in zip(starts, sizes, strict=False)]


@pytest.mark.parametrize("width", [1, 7, 33])
def test_codes_of_any_sizes_are_the_digits_of_one_little_endian_number(width):
    bits = torch.randint(9, (3, 1, width))
    codes = torch.randint(256, (2, 3, 5, width)) % (1 << bits)
    packed = pack_bits(codes, bits, width + 1)
    for head in range(3):
        found = codes_of(packed[1, head, 4].tolist(), bits[head, 0].tolist())
        assert found == codes[1, head, 4].tolist()
    assert torch.equal(unpack_bits(packed, bits), codes)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_small_int_row_is_its_codes_and_then_each_group_s_scale_and_offset(bits):
    form, x = FORMATS[f"int{bits}"], torch.randn(500, 64)
    row = form.encode(x)[0].numpy()
    codes = np.reshape(codes_of(row[: 8 * bits], [bits] * 64), (2, 32))
    scale, offset = row[8 * bits :].view("<f2").reshape(2, 2, 1).astype(float).transpose(1, 0, 2)
    assert form.decode(form.encode(x), 64)[0].tolist() == pytest.approx(
        (codes * scale + offset).flatten(), abs=1e-6
    )
    # Max (1960) gives these errors for the best even levels. Fitting each group beats them.
    assert (form.rounded(x) - x).square().mean() < {2: 0.1188, 3: 0.03744, 4: 0.01154}[bits]


def test_the_axes_make_the_rows_white_and_the_gradients_uncorrelated():
    rows, gradients = correlated(12, heads=1)
    mean, axes, importance = (each[0].numpy() for each in fitted(4, rows, gradients)[1].values())
    z, g = rows[0].double().numpy(), gradients[0].double().numpy()
    assert mean == pytest.approx(z.mean(0), abs=1e-4)
    assert np.cov(((z - mean) @ np.linalg.inv(axes)).T) == pytest.approx(np.eye(12), abs=0.02)
    expected = np.sort(np.linalg.eigvals(np.cov(z.T) @ g.T @ g).real)[::-1]
    assert importance == pytest.approx(expected / expected.mean(), rel=0.05)


def test_no_other_sharing_of_the_bits_errs_less():
    importance = torch.tensor([900.0, 30, 1, 1e-3]).repeat_interleave(8)[None]

    def error(bits):
        return sum(ERRORS[b] * each for b, each in zip(bits, importance[0, ::8], strict=True))

    for mean in 2, 3, 7, 8:
        ways = (each for each in itertools.product(range(9), repeat=4) if sum(each) == 4 * mean)
        assert allot_bits(importance, mean)[0, ::8].tolist() == [*min(ways, key=error)]


def test_a_row_s_bytes_mean_what_the_manual_says():
    rows, gradients = correlated(32)
    form, parts = fitted(3, rows, gradients)
    packed = form.pack(rows[None, :, :1])
    row, (mean, axes, importance) = packed[0, 1, 0].numpy(), (e[1].numpy() for e in parts.values())
    bits = allot_bits(parts["importance"], 3)[1].numpy()
    assert len(set(bits)) > 2
    shares = (np.array(codes_of(row[:-2], bits.tolist())) + 0.5) / 2**bits
    numbers = scipy.stats.norm.ppf(shares) * (3**0.5 - 0.85 * 2 ** (-0.55 * bits))
    for size in set(bits):
        root = importance[bits == size] ** 0.5
        unmixed = scipy.fft.dct(numbers[bits == size], 4, norm="ortho")
        numbers[bits == size] = unmixed * (root.mean() / root) ** 0.5
    expected = mean + float(row[-2:].view("<f2")[0]) * numbers @ axes
    assert form.unpack(packed, 32)[0, 1, 0].numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("bits", "width"), [(2, 64), (4, 64), (6, 48), (3, 36), (5, 33)])
def test_the_added_kl_is_near_the_least_that_scalar_codes_allow(bits, width):
    """Huang and Schultheiss (1963): it is about the geometric mean of Λ times a code's error."""
    rows, gradients = correlated(width)
    found = added_kl(fitted(bits, rows, gradients)[0], rows, gradients)
    for head, (z, g) in enumerate(zip(rows.double(), gradients.double(), strict=True)):
        volume = torch.logdet(z.T.cov()) + torch.logdet(g.T @ g / ROWS)
        best = width * math.exp(volume / width)
        assert best * 4**-bits < found[head] < 1.25 * best * 2.72 * 4**-bits


def test_rows_do_not_shrink():
    rows, gradients = torch.randn(2, 1, ROWS, 64)
    back = fitted(2, rows, gradients)[0].rounded(rows[None])[0]
    assert (back * rows).sum() / rows.square().sum() == pytest.approx(1, abs=0.01)


def test_huge_means_and_scales_of_channels_cost_nothing():
    rows, gradients = correlated(32)
    sizes = torch.logspace(-1, 1, 32).flip(0)
    plain = added_kl(fitted(4, rows, gradients)[0], rows, gradients)
    rows, gradients = rows * sizes + 3000, gradients / sizes
    assert (added_kl(fitted(4, rows, gradients)[0], rows, gradients) < 1.5 * plain).all()


@pytest.mark.parametrize("fault", ["dead channels", "few rows", "no gradient", "constant"])
def test_a_singular_calibration_still_gives_its_rows_back(fault):
    rows, gradients = (each[:, : 5 if fault == "few rows" else 200] for each in correlated(16))
    if fault == "dead channels":
        rows[..., :3], gradients[..., 2:5] = 0, 0
    if fault == "constant":
        rows[:] = 7
    form, _ = fitted(6, rows, 0 * gradients if fault == "no gradient" else gradients)
    assert added_kl(form, rows, gradients).max() < 0.02
    assert form.rounded(100 * torch.randn(1, 2, 9, 16)).isfinite().all()


def test_a_rare_row_that_matters_much_is_kept_well():
    """The first tokens of a text are such rows."""
    rows, gradients = correlated(64)
    rows[:, ::500], gradients[:, ::500] = 50 + 8 * torch.randn(2, 1, 64), 100 * gradients[:, ::500]
    form, _ = fitted(3, rows, gradients)
    unweighted, _ = fitted(3, rows, gradients / gradients.norm(dim=-1, keepdim=True))
    rare = rows[:, ::500], gradients[:, ::500]
    assert (added_kl(form, *rare) < added_kl(unweighted, *rare) / 10).all()


def test_a_format_without_its_matrices_refuses_to_pack():
    with pytest.raises(InputError, match="fit4 needs the matrices of a run"):
        FORMATS["fit4"].for_layer(0, {}).pack(torch.randn(1, 2, 3, 16))

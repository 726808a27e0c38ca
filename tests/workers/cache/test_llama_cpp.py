"""llama.cpp's formats, against `gguf` and against the rules in the engine's source."""

import gguf
import numpy as np
import pytest
import torch
from scipy.linalg import block_diag, hadamard

from workers.cache.formats import FORMATS, KeyOrder

QUANTISED = "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"


def kind(form):
    return gguf.GGMLQuantizationType[form.upper()]


def hard_rows():
    """Rows of many sizes, with zeros, equal numbers, ties of size and codes that end in a half."""
    x = torch.randn(400, 96, generator=torch.Generator().manual_seed(0))
    x *= torch.logspace(-6, 3.5, 400)[:, None]
    x[0], x[1], x[2] = 0, 3.25, torch.tensor([-2.0, 2.0]).repeat(48)
    x[3], x[4] = torch.arange(96) % 32 / 2, torch.arange(96) - 47.5
    x[4, ::32] = 127
    x[5:100] = x[5:100].bfloat16().float()
    x[100:200, 7] *= 50
    return x


def engine_rounds(x, form, rotation):
    """Rotate in blocks, round with `gguf`, and rotate back."""
    matrix = block_diag(*[hadamard(rotation) / rotation**0.5] * (x.shape[-1] // rotation))
    stored = gguf.quantize((x.numpy() @ matrix).astype(np.float32), kind(form))
    return torch.from_numpy(gguf.dequantize(stored, kind(form)) @ matrix).float()


def share_equal(ours, theirs):
    """A rotation's last bit can move a code, and with it the whole row."""
    return torch.isclose(ours, theirs, atol=1e-4).all(-1).float().mean()


@pytest.mark.parametrize("form", ["f16", *QUANTISED])
def test_the_bytes_are_those_of_gguf(form):
    x = hard_rows()
    theirs = gguf.quantize(x.numpy(), kind(form))
    packed = FORMATS[form].encode(x)
    assert packed.numpy().tobytes() == theirs.tobytes()
    assert packed.shape[-1] == FORMATS[form].row_bytes(96)
    assert np.array_equal(FORMATS[form].decode(packed, 96), gguf.dequantize(theirs, kind(form)))


def test_gguf_reads_iq4_nl_whose_codes_are_the_nearest_and_whose_scale_is_the_best():
    x = hard_rows()[200:].view(-1, 32)
    packed = FORMATS["iq4_nl"].encode(x)
    ours = FORMATS["iq4_nl"].decode(packed, 32).numpy()
    assert np.array_equal(ours, gguf.dequantize(packed.numpy(), kind("iq4_nl")))
    table = np.array(gguf.quants.IQ4_NL.kvalues, dtype=float)
    for block, found in zip(x.double().numpy(), ours, strict=True):
        scaled = block * -127 / block[np.abs(block).argmax()]
        levels = table[np.abs(scaled[:, None] - table).argmin(1)]
        [scale], *_ = np.linalg.lstsq((levels * block)[:, None], block * block)
        assert np.allclose(found, scale * levels, rtol=1e-3)


@pytest.mark.parametrize("form", QUANTISED)
@pytest.mark.parametrize(
    ("slot", "width", "rotation"),
    [
        *[("key", 64, 64), ("key", 256, 256), ("key", 192, 64), ("key", 96, 1), ("key", 32, 1)],
        *[("value", 64, 64), ("value", 256, 64), ("value", 96, 1), ("latent", 576, 1)],
    ],
)
def test_a_row_is_rotated_as_the_engine_does_for_its_slot_and_width(form, slot, width, rotation):
    x = torch.randn(200, width, generator=torch.Generator().manual_seed(0))
    ours = FORMATS[form].for_slot(slot, KeyOrder("qwen2")).rounded(x)
    assert share_equal(ours, engine_rounds(x, form, rotation)) > 0.95


@pytest.mark.parametrize(("width", "rotation"), [(64, 64), (96, 1)])
@pytest.mark.parametrize("backend_pairs", [False, True])
@pytest.mark.parametrize(("family", "engine_pairs"), [("llama", True), ("qwen3", False)])
def test_keys_and_queries_are_rounded_in_the_engine_s_order_and_values_in_their_own(
    width, rotation, backend_pairs, family, engine_pairs
):
    x = torch.randn(200, width, generator=torch.Generator().manual_seed(0))

    def arranged(rows, pairs):
        return torch.stack(rows.chunk(2, -1), -1).flatten(-2) if pairs else rows

    order = KeyOrder(family, backend_pairs)
    keys, values = (FORMATS["q4_0"].for_slot(slot, order) for slot in ("key", "value"))
    for ours, form in ((keys.rounded, "q4_0"), (keys.round_query, "q8_0")):
        found = arranged(ours(arranged(x, backend_pairs)), engine_pairs and not backend_pairs)
        theirs = engine_rounds(arranged(x, engine_pairs), form, rotation)
        assert share_equal(found, arranged(theirs, backend_pairs and not engine_pairs)) > 0.95
    assert share_equal(values.rounded(x), engine_rounds(x, "q4_0", rotation)) > 0.95

"""Fitted formats, exact tokens and eviction on the Numba kernels, against plain torch."""

import pytest
import torch

from tests.support import cached_logits, loud_model
from workers.cache.eviction import RULES
from workers.model.decoding import Decoding, prefill

pytestmark = pytest.mark.packed

EXACT = {"recent": 3, "sinks": 2}
BUDGET = {"keep": 12, "every": 4, "sinks": 2, "recent": 3}
LONG = {"keep": 96, "every": 16, "recent": 5, "evict": "h2o"}  # It has whole tiles.
SHAPE = {"heads": 4, "head_dim": 32}


def fitted(model):
    """Axes of such unequal importance get every number of bits, and some get none."""
    for layer, slots in enumerate(model.spec.cache_layout().layers):
        for slot in slots:
            shape = slot.heads, slot.width
            axes = torch.linalg.qr(torch.randn(*shape, slot.width)).Q
            steepness = 1 + 5 * torch.rand(slot.heads, 1)
            importance = 10 ** (-steepness * torch.linspace(0, 1, slot.width))
            parts = {"mean": torch.randn(shape) / 3, "axes": axes, "importance": importance}
            model.matrices |= {f"{layer}.{slot.name}.{name}": x for name, x in parts.items()}
    return model


def assert_steps_agree(variant, kernel="numba", prompt=2, steps=26):
    """Both steps start from the same cache each time, so one flipped code cannot spread."""
    torch.manual_seed(0)
    model, tokens = fitted(loud_model(variant, **SHAPE)), torch.randint(256, (2, prompt + steps))
    fast, plain = (Decoding(model, model.new_cache(*tokens.shape), each) for each in (False, True))
    assert fast.kernel == kernel
    for each in fast, plain:
        prefill(model, each.cache, tokens[:, :prompt])
    errors, agreements = [], []
    for token in tokens[:, prompt:].split(1, 1):
        with torch.inference_mode():
            for ours, theirs in zip(fast.cache.tensors, plain.cache.tensors, strict=True):
                ours.copy_(theirs)
        expected = plain.step(token)
        errors.append(float((fast.step(token) - expected).norm() / expected.norm()))
        agreements.append(same_rows(fast.cache, plain.cache))
    assert torch.tensor(errors).quantile(0.75) < 1e-4
    assert max(errors) < 0.05
    assert torch.tensor(agreements).mean() > 0.98


def same_rows(ours, theirs):
    """Return the least share of equal numbers in the filled rows of any tensor."""
    shares = [1.0]
    for number, held in theirs.tiers.items():
        for name, expected in held.tensors.items():
            rows = held.split(name)[1] if name in held.slots else held.count
            pair = (x[:, :, :rows].float() for x in (ours.tiers[number].tensors[name], expected))
            if (close := torch.isclose(*pair, rtol=2e-3, atol=1e-3)).numel():
                shares.append(float(close.float().mean()))
    return min(shares)


@pytest.mark.parametrize(
    "method",
    [
        {"cache": "int8"} | EXACT,
        {"cache": "int4", "recent": 1},
        {"cache": "int4", "sinks": 3},
        {"cache": "fit4"},
        {"cache": {"keys": "fit6", "values": "fit2"}} | EXACT,
        *(BUDGET | {"evict": name} for name in RULES if name != "echo"),
        *(BUDGET | {"evict": name, "cache": "int8"} for name in RULES if name != "echo"),
        BUDGET | {"evict": "h2o", "cache": "fit3"},
        BUDGET | {"evict": "h2o", "every": 1, "recent": 0, "sinks": 0, "cache": "int8"},
        BUDGET | {"evict": "h2o", "every": 13, "keep": 8, "cache": "int4"},
        BUDGET | {"evict": "h2o", "cache": "q4_0"},
        pytest.param({"cache": {"keys": "fit4", "values": "int4"}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_method_decodes_as_in_plain_torch(method):
    assert_steps_agree({"kv_heads": 2} | method)


@pytest.mark.parametrize("cache", ["int4", "fit3"])
@pytest.mark.parametrize("mixer", [{"kind": "mha"}, {"kind": "q-mqa"}], ids=str)
def test_whole_tiles_give_a_rule_the_same_weights(mixer, cache):
    assert_steps_agree(mixer | LONG | {"cache": cache}, prompt=120, steps=10)


@pytest.mark.parametrize("mixer", [{"kind": "gated-mla"}, {"kind": "gqa-2", "cla": 2}], ids=str)
def test_a_latent_and_borrowed_rows_have_tiers_too(mixer):
    assert_steps_agree(mixer | BUDGET | {"cache": "int8"})


def test_tiers_beside_bfloat16_weights_stay_near_the_float32_pass():
    torch.manual_seed(0)
    model = loud_model({"kv_heads": 2, "cache": "int8"} | EXACT, **SHAPE).bfloat16()
    tokens = torch.randint(256, (2, 60))
    found = cached_logits(model, tokens)[:, -20:].float()
    assert Decoding(model, model.new_cache(2, 60)).kernel == "numba"
    expected = model.float()(tokens)[:, -20:]
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("cache", ["int8", None])
def test_a_rule_that_reads_every_key_in_torch_at_each_step_is_marked(cache):
    assert_steps_agree({"kv_heads": 2, "cache": cache, "evict": "echo"} | BUDGET, "numba+plain")


def test_a_rule_may_branch_on_what_it_observes(monkeypatch):
    def observe(self, rows, queries):
        if queries.positions[-1] % 2:
            rows.row_state[..., 0] += queries.attention.sum(dim=(2, 3))

    monkeypatch.setattr(type(RULES["h2o"]), "observe", observe)
    assert_steps_agree({"kv_heads": 2, "cache": "int8", "evict": "h2o"} | BUDGET)


@pytest.mark.parametrize(
    "variant",
    [
        {"cache": "int8", "window": 9} | EXACT,
        {"cache": {"values": "int8"}} | EXACT,
        {"cache": "int8", "recent": 40},
        {"kind": "low-rank", "cache": "fit4"},
        {"kind": "dsa", "cache": "int8"} | EXACT,
        {"kind": "q-gqa-2", "unrotated_value": True, "cache": "fit4"},
    ],
    ids=str,
)
def test_what_has_no_kernel_is_marked_plain(variant):
    model = fitted(loud_model(variant, **SHAPE))
    assert Decoding(model, model.new_cache(1, 30)).kernel == "plain"


def test_the_fitted_rows_that_a_step_writes_are_those_of_the_format():
    torch.manual_seed(0)
    model = fitted(loud_model({"cache": {"keys": "fit7", "values": "fit2"}}, layers=1, **SHAPE))
    fast, plain = (Decoding(model, model.new_cache(3, 20), each) for each in (False, True))
    for token in torch.randint(256, (20, 3, 1)):
        fast.step(token)
        plain.step(token)
    for ours, theirs in zip(fast.cache.tensors, plain.cache.tensors, strict=True):
        assert (ours == theirs).all(-1).float().mean() > 0.97

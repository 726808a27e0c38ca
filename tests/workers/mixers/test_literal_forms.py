"""Mixers that `transformers` lacks, against their formulas written out slowly."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import cached_logits, loud_model
from tests.workers import oracles

TIME, DIM = 45, 16


def rotation(position, width=DIM):
    matrix = torch.eye(DIM)
    for pair in range(width // 2):
        angle = position * 10_000 ** (-2 * pair / width)
        block = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
        matrix[2 * pair : 2 * pair + 2, 2 * pair : 2 * pair + 2] = torch.tensor(block)
    return matrix


def heads_of(mixer, x):
    """Each projection as [batch, time, 4 heads, dim], shared heads repeated."""
    parts = {name: y.unflatten(-1, (-1, DIM)) for name, y in mixer.project.split(x).items()}
    return {name: y.repeat_interleave(4 // y.shape[2], 2) for name, y in parts.items()}


def assert_model_equals(model, replacement):
    tokens = torch.randint(256, (2, TIME))
    expected = oracles.with_mixers(model, replacement)(tokens)
    for found in (model(tokens), cached_logits(model, tokens)):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"share": "kv"},
        {"share": "kv", "kv_heads": 1},
        {"share": "qk"},
        {"share": "qkv"},
        {"share": "kv", "unrotated_value": True, "window": 9},
        {"share": "qkv", "unrotated_value": True},
        {"kind": "gated", "share": "kv", "kv_heads": 2, "window": 9},
    ],
    ids=str,
)
def test_shared_projections_under_rope(settings):
    """a_ts ∝ exp(q_t·R_(s−t)·k_s/√d), and for K=V o_t = Σ_s a_ts·R_(s−t)·k_s."""
    gated = settings.get("kind") == "gated"
    offsets = torch.arange(TIME) - torch.arange(TIME)[:, None]
    table = torch.stack([rotation(n, DIM // 4 if gated else DIM) for n in range(-TIME, TIME)])
    hidden = (offsets > 0) | (offsets <= -settings.get("window", TIME))

    def replacement(mixer, layer):
        def mix(x):
            heads = heads_of(mixer, x)
            for name, norm in mixer.norms.items():
                size = heads[name].square().mean(-1, keepdim=True).add(1e-6).sqrt()
                heads[name] = (1 + norm.weight) * heads[name] / size
            turned = torch.einsum("tsij,bshj->btshi", table[offsets + TIME], heads["key"])
            scores = torch.einsum("bthi,btshi->bhts", heads.get("query", heads["key"]), turned)
            weights = (scores / DIM**0.5).masked_fill(hidden, -math.inf).softmax(-1)
            if "value" in heads or settings.get("unrotated_value"):
                out = torch.einsum("bhts,bshi->bthi", weights, heads.get("value", heads["key"]))
            else:
                out = torch.einsum("bhts,btshi->bthi", weights, turned)
            return mixer.out((out * heads["gate"].sigmoid() if gated else out).flatten(2))

        return mix

    assert_model_equals(loud_model(settings), replacement)


@pytest.mark.parametrize("settings", [{}, {"share": "qkv"}, {"share": "kv", "decay": 0.9}], ids=str)
def test_linear_attention_equals_its_quadratic_form(settings):
    distance = torch.arange(TIME)[:, None] - torch.arange(TIME)
    decay = (settings.get("decay", 1.0) ** distance.float()).tril()

    def replacement(mixer, layer):
        def mix(x):
            heads = heads_of(mixer, x)
            query, key, value = (heads.get(n, heads["key"]) for n in ("query", "key", "value"))
            weights = torch.einsum("bthi,bshi->bhts", F.elu(query) + 1, F.elu(key) + 1) * decay
            weights = weights / weights.sum(-1, keepdim=True)
            return mixer.out(torch.einsum("bhts,bshi->bthi", weights, value).flatten(2))

        return mix

    assert_model_equals(loud_model({"kind": "linear", **settings}), replacement)


def test_gated_mla_with_its_gate_at_one_half_is_half_of_mla():
    gated, plain = loud_model("gated-mla"), loud_model("mla")
    rows = len(plain.mixers[0].project.weight)
    plain.load_state_dict(
        {n: w[:rows] if "mixer.project" in n else w for n, w in gated.state_dict().items()}
    )
    tokens = torch.randint(256, (2, TIME))
    for with_gate, without in zip(gated.mixers, plain.mixers, strict=True):
        without.out.weight /= 2
        assert not torch.allclose(gated(tokens), plain(tokens), atol=1e-2)
        with_gate.project.weight[rows:] = 0
    torch.testing.assert_close(gated(tokens), plain(tokens))

"""Balancing leaves the logits of any family as they are, and makes its cache round better."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.workers.backends.families import changed, eager, own_layout, tiny_config, tiny_model
from workers.backends.transformers import TransformersBackend
from workers.conversion.factors import folded
from workers.conversion.scales import find_factors
from workers.errors import InputError
from workers.released.layout import short_name
from workers.spec.events import Notice
from workers.spec.method import CacheFormats

TEXT = torch.randint(3, 30, (12, 48), generator=torch.Generator().manual_seed(1))
WINDOWS, TOKENS = TEXT[:4].split(1), TEXT[4:]
CASES = {
    "grouped heads": ("llama", {}),
    "biases under RoPE": ("qwen2", {}),
    "fused by head, with partial RoPE": ("gpt_neox", {}),
    "Conv1D": ("gpt2", {}),
    "fused by part": ("phi3", {}),
    "one key head, fused": ("falcon", {}),
    "fused by group": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "ALiBi": ("bloom", {}),
    "adjacent pairs, partial": ("gptj", {"rotary_dim": 8}),
    "a norm for each head": (
        "cohere",
        {"use_qk_norm": True, "logit_scale": 4.0},
    ),
    "one norm for all heads": ("qwen3", {}),
    "a norm over all heads": ("olmo2", {}),
    "a gain of 1 + w": ("gemma3_text", {}),
    "a norm with a bias": ("phi", {"qk_layernorm": True}),
    "a norm after RoPE": ("hunyuan_v1_dense", {}),
    "learned sinks": ("gpt_oss", {}),
    "a gate among the queries, and recurrent layers": ("qwen3_next", {}),
}


@torch.no_grad()
def plant_outliers(model):
    """Give the outputs of everything in attention very unequal sizes."""
    random = torch.Generator().manual_seed(0)
    for name, attention in model.named_modules():
        if not name.endswith(("attention", ".attn", "self_attn")):
            continue
        parts = {n: e for n, e in attention.named_children() if hasattr(e, "weight")}
        is_normed = any(part.startswith("k_") and "norm" in part for part in parts)
        for part, module in parts.items():
            rows = module.weight.T if type(module).__name__ == "Conv1D" else module.weight
            if "norm" in part:
                rows.copy_((1.5 * torch.randn(rows.shape, generator=random) - 1).exp())
            elif not (is_normed and part in ("q_proj", "k_proj")):
                rows *= (1.5 * torch.randn(len(rows), 1, generator=random) - 1.5).exp()
    return model.requires_grad_(False)


def planted(family, **changes):
    values = tiny_config(family, **changes)
    return values, eager(plant_outliers(tiny_model(values)))


def balanced(model, saved=torch.float32):
    """Return a balanced copy, and the notices."""
    events, notices = find_factors(model, [*WINDOWS], saved), []
    try:
        while True:
            notices += [event for event in [next(events)] if isinstance(event, Notice)]
    except StopIteration as stop:
        other = copy.deepcopy(model)
        for name, weight in other.named_parameters():
            weight.data = folded(weight.data, short_name(name), stop.value, saved)
    return other, notices


def logits_of(model):
    return model(input_ids=TOKENS, use_cache=False).logits


def kl(model, layout, **formats):
    """Return the median token's KL, since a single token can decide a random model's mean."""
    backend = TransformersBackend(model, changed(layout, CacheFormats(**formats)))
    found = backend.logits(backend.read(TOKENS).flatten(0, 1)).unflatten(0, TOKENS.shape)
    logs = (each.double().log_softmax(-1) for each in (found, logits_of(model)))
    return F.kl_div(*logs, log_target=True, reduction="none").sum(-1).median().item()


@pytest.mark.parametrize("case", CASES)
def test_the_logits_stay_and_keys_and_values_round_better(case):
    family, changes = CASES[case]
    values, model = planted(family, **changes)
    (other, notices), layout = balanced(model), own_layout(values, model)
    assert not notices
    torch.testing.assert_close(logits_of(other), logits_of(model), atol=1e-4, rtol=0)
    for formats in {"keys": "int8"}, {"values": "int8"}:
        assert kl(other, layout, **formats) < 0.7 * kl(model, layout, **formats)


def test_the_mean_of_unrotated_keys_goes_into_the_bias():
    """A scale cannot help here, since every channel of the keys has the same large mean."""
    values = tiny_config("gpt2")
    model = eager(tiny_model(values)).requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn.bias.chunk(3)[1].add_(50)
    other, layout = balanced(model)[0], own_layout(values, model)
    assert other.transformer.h[0].attn.c_attn.bias.chunk(3)[1].abs().max() < 5
    assert kl(other, layout, keys="int8") < 0.01 * kl(model, layout, keys="int8")


def test_scales_change_no_bit_of_the_logits_in_bfloat16():
    model = planted("qwen2")[1].bfloat16()
    other = balanced(model, torch.bfloat16)[0]
    assert not other.model.layers[0].self_attn.k_proj.weight.equal(
        model.model.layers[0].self_attn.k_proj.weight
    )
    assert logits_of(other).equal(logits_of(model))


def test_values_that_are_normed_after_attention_are_left_as_they_are():
    model = planted("bitnet")[1]
    other, (notice,) = balanced(model)
    assert "only the keys are balanced" in str(notice)
    torch.testing.assert_close(logits_of(other), logits_of(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("olmo", {"clip_qkv": 0.5}, "moved its logits"),
        ("deepseek_v3", {}, "it caches a latent"),
        ("jetmoe", {}, "the layout of its attention is not understood"),
        ("mamba", {}, "caches no keys or values"),
    ],
)
def test_attention_that_scales_would_change_is_refused(family, changes, words):
    with pytest.raises(InputError, match=words):
        balanced(planted(family, **changes)[1])


def test_weights_that_would_overflow_are_refused_only_in_float16():
    model = eager(tiny_model(tiny_config("llama"))).requires_grad_(False)
    layer = model.model.layers[0]
    layer.input_layernorm.weight[0] = 0  # so that these weights are never felt
    layer.self_attn.v_proj.weight[0] /= 100
    layer.self_attn.v_proj.weight[0, 0] = 60_000
    balanced(model)
    with pytest.raises(InputError, match="would overflow float16"):
        balanced(model, torch.float16)


def test_a_gain_of_one_plus_w_that_bfloat16_cannot_hold_is_refused():
    """Its keys are large where its queries are small, so gains must fall to near zero."""
    config = tiny_config("gemma3_text", query_pre_attn_scalar=1, num_hidden_layers=1)
    model = eager(tiny_model(config)).requires_grad_(False)
    attention = model.model.layers[0].self_attn
    attention.scaling = 1e4
    attention.k_proj.weight[1::2] /= 1e4
    attention.q_proj.weight[::2] /= 1e4
    balanced(model)
    with pytest.raises(InputError, match="rounding the new weights to bfloat16"):
        balanced(model, torch.bfloat16)

"""Tiny random models of any causal family, and the checks that each of them must pass."""

import copy
import dataclasses

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from orchestrator.sizing import from_config
from orchestrator.sizing.architecture import from_layers
from orchestrator.sizing.families import READERS
from tests.orchestrator.sizing.oracle import NEEDED, shrunken, transformers_config
from workers.backends.tracing import find_layers
from workers.backends.transformers import TransformersBackend
from workers.spec.cache import CacheLayout
from workers.spec.method import in_formats
from workers.spec.variants import Catalogue

TOKENS = torch.randint(3, 30, (2, 19), generator=torch.Generator().manual_seed(0))
_SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_INKLING = {"layer_types": ["hybrid_sliding", "hybrid"] * 2}
_LOOP = {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "n_layers_per_attn_res_block": 2}
_OTHER_SIZES = {
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 4,
    "decoder_attention_heads encoder_attention_heads": 4,
    "decoder_ffn_dim encoder_ffn_dim embedding_size input_embedding_size": 64,
    "is_decoder": True,
    "depth": 1,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim indexer_budget ngram_vocab_size_base": 12,
    "indexer_compress_ratio": 2,
    "index_n_heads index_num_heads": 24,  # With few, scores tie at 0, and any of them is chosen.
}
SETTINGS = {
    "bamba": {"mamba_d_head": 32},
    "gemma3_text": {"sliding_window_pattern": 2},
    "gemma3n_text": _SHARING,
    "gemma4_text": _SHARING | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoe": {"logits_scaling": 0.3},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2}
    | {"index_n_heads": 2, "index_block_size": 2, "index_topk_blocks": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bailing_hybrid": {"num_hidden_layers": 6},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_loops": 2},
    "dots3_note_text": {"layer_types": ["indexed_attention", "sliding_attention"] * 2},
    **dict.fromkeys(["inkling_text", "inkling2_text"], _INKLING),
    "inkling2_loop_text": _INKLING | _LOOP,
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_num_heads": 4},
    "moshi": {"sliding_window": 3000},  # as released; without a cache it ignores its window
    "xlm": {"emb_dim": 64, "causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


def tiny_config(family, **changes):
    fields = {field.name for field in dataclasses.fields(CONFIG_MAPPING[family])}
    sizes = {key: e for keys, e in _OTHER_SIZES.items() for key in keys.split() if key in fields}
    values = shrunken(family, **sizes | NEEDED.get(family, {}) | SETTINGS.get(family, {}) | changes)
    for name in CONFIG_MAPPING[family].sub_configs.keys() - values.keys():
        kind = getattr(getattr(CONFIG_MAPPING[family](), name), "model_type", None)
        if kind in CONFIG_MAPPING and kind != family:
            values[name] = tiny_config(kind)
    return values


@torch.no_grad()
def tiny_model(values):
    """Its weights are large enough for attention to matter, and no gain or sink is neutral."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(transformers_config(values)).eval()
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (
            weight.shape[-1] ** -0.5 / 2 if weight.dim() > 1 else 0.1
        )
    return model


def own_layout(values, model):
    if values.get("text_config", values)["model_type"] in READERS:
        return from_config(values).layout
    return from_layers("found", find_layers(model), None, None).layout


def families(quick, slow):
    """Parametrise a test by two lists of families, of which `make test` takes the first."""
    others = [pytest.param(each, marks=pytest.mark.slow) for each in slow.split()]
    return pytest.mark.parametrize("family", [*quick.split(), *others])


def built(family, **changes):
    model = tiny_model(values := tiny_config(family, **changes))
    return model, own_layout(values, model)


def under(layout, **keys):
    """Return the layout with a variant's method."""
    method = Catalogue().design({"name": "variant", **keys}).cache
    return CacheLayout(layers=[in_formats(e, method, n) for n, e in enumerate(layout.layers)])


def changed(layout, cache=None, window=None, sinks=0):
    kept = {"growth": "window", "limit": window, "sinks": sinks} if window else {}
    return CacheLayout(
        layers=[
            in_formats([e if e.growth == "fixed" else e.replace(**kept) for e in slots], cache)
            for slots in layout.layers
        ]
    )


def scored(model, layout, parts=(19,)):
    """Return the logits of `TOKENS`, which are read in these parts, and the cache."""
    backend = TransformersBackend(model, layout)
    cache = backend.new_cache(*TOKENS.shape)
    features = torch.cat([backend.read(each, cache) for each in TOKENS.split(parts, 1)], 1)
    return backend.logits(features.flatten(0, 1)).unflatten(0, TOKENS.shape), cache


def eager(model):
    other = copy.deepcopy(model)
    other.config._attn_implementation = "eager"
    return other


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def check_family(model, layout, windows=True):
    """It scores as released, each method changes that, and the cache has the planned bytes."""
    expected = eager(model)(input_ids=TOKENS, use_cache=False).logits
    assert_close(scored(model, layout)[0], expected)
    assert_close(scored(model, layout, (7, 1, 9, 1, 1))[0], expected)
    if not any(slot.can_be_packed for slot in layout.slots):
        return
    errors = []
    for method in [{"cache": "int8"}, {"cache": "int4"}] + [{"window": 4, "sinks": 1}] * windows:
        logits, cache = scored(model, variant := changed(layout, **method), (9, 10))
        errors.append((logits - expected).abs().mean())
        # A model that reads its text again keeps no state, and a pooled index is an average.
        if cache.text is None and not any(slot.dtype for slot in layout.slots):
            assert cache.measured_bytes() == 2 * variant.stored_bytes(19, element_bytes=4)
    assert 1e-6 < errors[0] < errors[1]
    if windows:
        assert errors[2] > 1e-4
        assert_close(logits[:, :4], expected[:, :4])
        assert_close(scored(model, variant, (1,) * 7 + (12,))[0], logits)

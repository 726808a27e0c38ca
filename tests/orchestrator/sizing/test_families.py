"""Each reader against the cache of a transformers model. QKVBENCH_SWEEP=1 runs every type."""

import json
import os

import pytest
from transformers import CONFIG_MAPPING
from transformers.cache_utils import get_layer_types_and_kwargs

from orchestrator.sizing import Scenario, from_config, other_variants, size_model
from orchestrator.sizing.families import READERS
from orchestrator.sizing.model_types import WRAPPERS
from tests.orchestrator.sizing.oracle import TOKENS, live_bytes, shrunken, transformers_config

SLIDING, FULL = "sliding_attention", "full_attention"
SEVEN = {"num_hidden_layers": 7}
KIMI = {"full_attn_layers": [2, 7], "kda_layers": [1, 3, 4, 5, 6], "num_heads": 2, "head_dim": 8}
SPARSE = {"sparse_attention_freq": [0, 0, 1, 1, 1, 1, 1], "sparse_index_dim": 12}
CASES = [
    *[
        (name, SEVEN)
        for name in """
            llama gemma2 gemma3_text gpt_oss cohere2 llama4_text phi3 jetmoe modernbert-decoder
            mimo_v2_flash deepseek_v2 deepseek_v32 hy_v4 dots3_note_text qwen3_next bailing_hybrid
            olmo_hybrid minimax lfm3 lara_mini inkling_text zaya mamba2 bamba falcon_h1 jamba
            recurrent_gemma mllama_text_model stablelm
        """.split()
    ],
    *[(name, {}) for name in "gpt2 gpt_bigcode gpt_neo dbrx nemotron_h granitemoehybrid".split()],
    ("llama", SEVEN | {"head_dim": ..., "num_key_value_heads": ...}),
    ("opt", SEVEN | {"head_dim": 8, "num_key_value_heads": 8}),
    ("mistral", SEVEN | {"sliding_window": ...}),
    ("qwen2", SEVEN | {"max_window_layers": 3}),
    ("qwen2", SEVEN | {"max_window_layers": 3, "use_sliding_window": True}),
    ("qwen2_moe", SEVEN | {"max_window_layers": 4, "use_sliding_window": True}),
    ("qwen3_moe", SEVEN | {"use_sliding_window": True}),
    ("smollm3", SEVEN | {"use_sliding_window": True}),
    ("llama4_text", {"num_hidden_layers": 3, "no_rope_layers": [0, 1, 0]}),
    ("falcon", SEVEN),
    ("falcon", SEVEN | {"new_decoder_architecture": True}),
    ("cohere2_moe", SEVEN | {"first_k_dense_replace": 2}),
    ("gemma3n_text", {"num_hidden_layers": 10, "num_kv_shared_layers": 4}),
    ("gemma4_text", SEVEN | {"num_global_key_value_heads": 1}),
    ("gemma4_text", SEVEN | {"num_global_key_value_heads": 1, "attention_k_eq_v": True}),
    ("gemma4_text", {"num_hidden_layers": 12, "num_kv_shared_layers": 5}),
    (
        "step3p5",
        {
            "num_hidden_layers": 2,
            "num_nextn_predict_layers": 1,
            "layer_types": [FULL, SLIDING, SLIDING],
        },
    ),
    ("kolibri1_1", {"num_hidden_layers": 20}),
    ("dory", SEVEN | {"n_input_layers": 1, "n_output_layers": 2, "n_recurrent_loops": 3}),
    ("inkling2_loop_text", {"loop_config": {"core_end": 12, "num_passes": 2}}),
    ("hrm_text", {"num_hidden_layers": 2}),
    ("minimax_m3_vl_text", SEVEN | {"sparse_attention_config": SPARSE}),
    ("longcat_flash", {"num_layers": 2}),
    ("glm_moe_dsa", SEVEN | {"index_topk_freq": 4}),
    ("glm_moe_dsa", SEVEN | {"index_topk_pattern": "FSSFSFS"}),
    (
        "mistral_large4_text",
        SEVEN | {"kv_source_layers": [0, 1, 1, 3, 4, 4, 4], "index_topk_pattern": "FFSFFSF"},
    ),
    ("kimi_linear", SEVEN | {"linear_attn_config": KIMI}),
    ("lfm2", SEVEN | {"full_attn_idxs": [2, 5]}),
    ("falcon_mamba", SEVEN | {"expand": 16, "intermediate_size": 128}),
    ("zamba", {"num_hidden_layers": 9}),
    ("zamba", {"num_hidden_layers": 9, "num_attention_heads": 32, "num_key_value_heads": ...}),
    ("zamba2", {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}),
]
if os.environ.get("QKVBENCH_SWEEP"):
    CASES += [(name, {}) for name in READERS]


def sized(config, context):
    sizing = size_model(from_config(config), Scenario(context=context))
    return sizing.attention_bytes, sizing.state_bytes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model_type", "changes"), CASES, ids=[name for name, _ in CASES])
def test_the_size_is_that_of_the_live_cache_before_and_after_saving(model_type, changes):
    values = shrunken(model_type, **changes)
    config = transformers_config(values)
    saved, live = config.to_json_string(), live_bytes(config)
    assert sized(values, TOKENS) == live
    assert sized(saved, TOKENS) == live


def test_each_type_implies_the_windows_and_the_sizes_that_transformers_spells_out():
    # These need a list of layers, or keep caches that transformers does not list by layer.
    others = "lfm2_moe nemotron_h dory inkling2_loop_text gpt_neo mllama_text_model".split()
    for name in READERS.keys() - set(others):
        config = CONFIG_MAPPING[name]()
        bare = from_config({"model_type": name})
        assert bare.layers == from_config(config.to_json_string()).layers, name
        windows = [layer.window for layer in bare.layers]
        _, settings = get_layer_types_and_kwargs(config)
        assert windows == [each.get("sliding_window") for each in settings], name


def test_each_wrapper_is_sized_as_the_decoder_that_transformers_finds_in_it():
    for name in WRAPPERS:
        config = CONFIG_MAPPING[name]()
        saved = json.loads(config.to_json_string())
        decoder = config.get_text_config().to_dict()
        assert from_config(saved).layout == from_config(decoder).layout, name


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "llava", "text_config": {"num_hidden_layers": 3}},
        {"model_type": "llava", "text_config": {"model_type": "qwen3", "hidden_size": 1024}},
        {"model_type": "voxtral", "text_config": {"num_hidden_layers": 3}},
        {"model_type": "kimi_k25", "text_config": {"model_type": "kimi_k2", "kv_lora_rank": 96}},
        {"model_type": "qwen2_5_vl", "num_hidden_layers": 3, "num_key_value_heads": 2},
        {"model_type": "qwen2_5_omni", "thinker_config": {"text_config": {"num_hidden_layers": 3}}},
    ],
    ids=lambda values: values["model_type"],
)
def test_a_terse_or_flat_wrapper_is_filled_in_as_transformers_does(values):
    decoder = transformers_config(values).get_text_config().to_dict()
    assert from_config(values).layout == from_config(decoder).layout


def test_a_variant_has_the_cache_of_the_model_that_transformers_builds_with_that_change():
    values = shrunken("qwen3_next", **SEVEN)
    (changed,) = other_variants(from_config(values), ["mqa"])
    sizing = size_model(changed, Scenario(context=TOKENS))
    live = live_bytes(transformers_config(values | {"num_key_value_heads": 1}))
    assert (sizing.attention_bytes, sizing.state_bytes) == live

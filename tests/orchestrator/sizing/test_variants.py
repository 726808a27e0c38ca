"""A variant of a released model changes only what it names. Sizes count numbers, not bytes."""

import pytest

from orchestrator.sizing import (
    VARIANTS,
    Scenario,
    from_config,
    from_preset,
    other_variants,
    size_model,
)
from workers.errors import InputError

CONTEXT = 32_768
LLAMA = {"model_type": "llama", "num_key_value_heads": 8}  # 32 layers, with 32 heads of 128
LLAMA_70B = LLAMA | {"num_attention_heads": 64, "hidden_size": 8192}
MISTRAL = {"model_type": "mistral"}  # The same as LLAMA, with a window of 4096
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 12, "sliding_window": 1024}  # 4 × 256
GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 24}  # 8 × 64; every other window is 128
DEEPSEEK = {"model_type": "deepseek_v3"}  # 61 layers, with a latent of 512 + 64
SPARSE = {"model_type": "deepseek_v32"}
QWEN = {"model_type": "qwen3_next"}  # 12 of 48 layers have attention, with 2 KV heads of 256
MIMO = {"model_type": "mimo_v2_flash", "num_hidden_layers": 1}  # 4 × (192 + 128)


def sized(config, variant=None):
    model = from_config(config)
    model = other_variants(model, [variant])[0] if variant else model
    return size_model(model, Scenario(context=CONTEXT, dtype="int8"))


@pytest.mark.parametrize(
    ("config", "variant", "numbers"),
    [
        (LLAMA, "q-k=v", 32 * 8 * 128 * CONTEXT),
        (LLAMA, {"name": "x", "share": "kv"}, 32 * 8 * 128 * CONTEXT),
        (LLAMA, "mha", 32 * 2 * 32 * 128 * CONTEXT),
        (LLAMA, "gqa-16", 32 * 2 * 16 * 128 * CONTEXT),
        (LLAMA, "q-mqa", 32 * 128 * CONTEXT),
        (LLAMA, {"name": "x", "window": 256}, 32 * 2 * 8 * 128 * 256),
        (LLAMA, "local-global", 2 * 8 * 128 * (24 * 4096 + 8 * CONTEXT)),
        (LLAMA, "hybrid-deltanet", 8 * 2 * 8 * 128 * CONTEXT),
        (LLAMA, {"name": "x", "layers": ["mqa", "k=v"]}, 16 * (2 + 8) * 128 * CONTEXT),
        (LLAMA, "mla", 32 * (1024 + 64) * CONTEXT),
        (MISTRAL, "mqa", 32 * 2 * 128 * 4096),
        (MISTRAL, "mla", 32 * (1024 + 64) * 4096),
        (MISTRAL, {"name": "x", "window": None}, 32 * 2 * 8 * 128 * 4096),
        (MISTRAL, {"name": "x", "window": 8192}, 32 * 2 * 8 * 128 * 4096),
        (MISTRAL, "gta-2", 32 * (2 * 128 + 64) * 4096),
        (MISTRAL, {"name": "local-global", "window": 64}, 2 * 8 * 128 * (24 * 64 + 8 * 4096)),
        (GEMMA, {"name": "x", "window": 2048}, 2 * 4 * 256 * (10 * 1024 + 2 * 2048)),
        (GEMMA, "cla-2", 2 * 4 * 256 * (5 * 1024 + CONTEXT)),
        (GPT_OSS, "cla-2", 385.5 * 2**20 / 2),
        (GPT_OSS, "cla-3", 2 * 8 * 64 * 4 * (128 + CONTEXT)),
        (LLAMA, {"name": "local-global", "cla": 2}, 2 * 8 * 128 * (12 * 4096 + 4 * CONTEXT)),
        (DEEPSEEK, {"name": "low-rank", "rank": 256}, 61 * 256 * CONTEXT),
        (SPARSE, {"name": "low-rank", "rank": 256}, 61 * (256 + 128) * CONTEXT),
        (MIMO, "low-rank", 4 * (192 + 128) // 2 * CONTEXT),
        (GEMMA, "q-k=v", 4 * 256 * (10 * 1024 + 2 * CONTEXT)),
        (GEMMA, "swa", 12 * 2 * 4 * 256 * 1024),
        (GEMMA, {"name": "local-global", "window": 64}, 2 * 4 * 256 * (10 * 64 + 2 * CONTEXT)),
        (
            GEMMA,
            {"name": "local-global", "ratio": 1, "window": 8},
            2048 * (48 + 4096 + 2 * CONTEXT),
        ),
        (DEEPSEEK, {"name": "mla", "latent": 256}, 61 * (256 + 64) * CONTEXT),
        (DEEPSEEK, "swa", 61 * 576 * 4096),
        (DEEPSEEK, "mqa", 61 * 2 * 128 * CONTEXT),
        (SPARSE, "mla", 61 * 576 * CONTEXT),
        (SPARSE, {"name": "dsa", "index_dim": 64}, 61 * (576 + 64) * CONTEXT),
        (QWEN, "mqa", 12 * 2 * 256 * CONTEXT),
        (MIMO, "mqa", (192 + 128) * CONTEXT),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_variant_keeps_the_sizes_that_it_does_not_name(config, variant, numbers):
    assert sized(config, variant).attention_bytes == numbers


@pytest.mark.parametrize(
    ("config", "variants"),
    [
        (LLAMA_70B, ["gqa", "gated"]),
        (MISTRAL, ["swa"]),
        (GEMMA, ["local-global"]),
        (DEEPSEEK, ["mla", "q-k=v", "low-rank"]),
        ({"model_type": "falcon"}, ["gqa"]),
        (SPARSE, ["dsa"]),
        ({"model_type": "glm_moe_dsa", "index_topk_freq": 4}, ["dsa"]),
        ({"model_type": "mistral_large4_text"}, ["dsa"]),
        (QWEN, ["hybrid-deltanet"]),
        ({"model_type": "kimi_linear"}, ["mla", "hybrid-kda"]),
        ({"model_type": "bamba", "attn_layer_indices": [9, 18, 27]}, ["hybrid-mamba2"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_variant_that_names_what_the_model_already_has_is_the_model(config, variants):
    for variant in variants:
        assert sized(config, variant) == sized(config)


@pytest.mark.parametrize(
    "model_type", ["qwen3_next", "falcon_h1", "zamba2", "lfm3", "inkling_text"]
)
@pytest.mark.parametrize("variant", ["q-k=v", "swa", "mla", "local-global"])
def test_a_variant_of_attention_leaves_the_recurrent_state(model_type, variant):
    config = {"model_type": model_type}
    assert sized(config, variant).state_bytes == sized(config).state_bytes > 0


def test_a_recurrent_variant_takes_its_other_sizes_from_the_model_s_own_layers():
    assert sized(QWEN, "gated-deltanet").cache_bytes * 36 == sized(QWEN).state_bytes * 48
    bamba = {"model_type": "bamba", "attn_layer_indices": [9]}
    smaller = sized(bamba, {"name": "hybrid-mamba2", "state_dim": 64})
    assert smaller == sized(bamba | {"mamba_d_state": 64})


def test_layers_that_share_a_cache_still_share_it():
    gemma = {"model_type": "gemma3n_text", "num_kv_shared_layers": 15}
    assert sized(gemma, "mqa") == sized(gemma | {"num_key_value_heads": 1})


def test_a_layer_that_reuses_a_cache_follows_it_when_cla_shares_it_further():
    gemma = {
        "model_type": "gemma3n_text",
        "num_kv_shared_layers": 15,
    }
    own, shared = sized(gemma), sized(gemma, "cla-2")
    assert (2 * shared.cache_bytes, shared.cache_read_bytes) == (
        own.cache_bytes,
        own.cache_read_bytes,
    )


@pytest.mark.parametrize(
    "model_type",
    "mistral gemma2 gemma3n_text gemma4_text gpt_oss deepseek_v32 mimo_v2_flash falcon".split(),
)
def test_no_variant_lets_a_layer_see_further_and_sharing_keeps_what_each_layer_sees(model_type):
    def reach(model):
        return [(each.token_slots + each.borrowed)[0].rows(CONTEXT) for each in model.layers]

    model = from_config({"model_type": model_type})
    names = "gqa mqa q-k=v swa local-global low-rank gta mla dsa".split()
    wider = {"name": "x", "window": 9000, "sinks": 4}, {"name": "local-global", "ratio": 1}
    for each in other_variants(model, [*names, *wider]):
        assert all(a <= b for a, b in zip(reach(each), reach(model), strict=True)), each.name
    for each in other_variants(model, ["cla-2", "cla-3"]):
        assert reach(each) == reach(model)
    for each in other_variants(model, ["q-k=v", "swa", "low-rank", "cla-2", "local-global"]):
        assert each.layout.stored_bytes(CONTEXT) <= model.layout.stored_bytes(CONTEXT)


def test_a_rank_above_the_width_of_the_model_s_latent_is_refused():
    with pytest.raises(InputError, match="only 576 numbers"):
        sized(DEEPSEEK, {"name": "low-rank", "rank": 577})


def test_layers_with_their_own_number_of_query_heads_keep_it():
    config = {"model_type": "laguna", "num_hidden_layers": 2, "head_dim": 128}
    config |= {"num_attention_heads_per_layer": [48, 64]}
    assert sized(config, "mha").attention_bytes == 2 * (48 + 64) * 128 * CONTEXT


def test_a_query_that_is_also_the_key_cannot_keep_grouped_heads():
    with pytest.raises(InputError, match="the model has 8; add kv_heads: 32"):
        sized(LLAMA, "q=k=v")
    assert sized(LLAMA, {"name": "q=k=v", "kv_heads": 32}).attention_bytes == 32 * 4096 * CONTEXT


def test_a_released_model_with_plain_attention_has_the_variants_of_a_scale_of_its_shape():
    preset = from_preset("paper-300m")
    shape = preset.spec.shape
    config = {"model_type": "gpt2", "n_layer": shape.layers, "n_head": shape.heads}
    config |= {"n_embd": shape.width, "n_positions": shape.context}
    ours, theirs = other_variants(preset), other_variants(from_config(config))
    scenario = Scenario(context=CONTEXT)
    assert [each.name for each in theirs] == list(VARIANTS)
    assert [size_model(x, scenario) for x in theirs] == [size_model(x, scenario) for x in ours]


def test_variants_that_do_not_fit_are_left_out_unless_asked_for():
    falcon = from_config({"model_type": "falcon"})  # It has 71 heads.
    assert "q-gqa-2" not in [each.name for each in other_variants(falcon)]
    with pytest.raises(InputError, match="does not divide 71"):
        other_variants(falcon, ["q-gqa-2"])
    assert other_variants(from_config({"model_type": "mamba"})) == []


def test_a_latent_that_is_too_wide_is_bad_input():
    for model in (from_preset("paper-300m"), from_config(LLAMA)):
        with pytest.raises(InputError):
            other_variants(model, [{"name": "mla", "latent": 2**24}])

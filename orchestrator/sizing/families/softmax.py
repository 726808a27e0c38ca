"""Model types whose layers cache keys and values, with or without a window."""

from collections.abc import Callable
from dataclasses import replace

from orchestrator.sizing.config import Config, whole
from orchestrator.sizing.families.stacks import (
    FULL,
    INDEXED,
    MAX_LOOPS,
    SLIDING,
    Reader,
    flagged,
    kinds,
    named,
    shared,
    stack,
)
from orchestrator.sizing.layers import attention, index
from workers.spec.layer_plan import LayerPlan

Heads = Callable[[Config], tuple[int, int]]
"""Returns the number of KV heads and their width."""


def _split_width(config: Config) -> int:
    width = config.size("hidden_size")
    return width // config.size("num_attention_heads", most=width)


def head_dim(config: Config) -> int:
    config = config.with_synonyms("head_dim", "kv_channels", "attention_head_dim")
    return config.optional_size("head_dim") or _split_width(config)


def _kv_heads(config: Config, key: str = "num_key_value_heads") -> int:
    heads = config.size("num_attention_heads")
    # These are the names in Megatron, in the first Falcon releases and in Meta's own code.
    config = config.with_synonyms(key, "num_query_groups", "n_head_kv", "n_kv_heads")
    if heads % (groups := config.size(key, heads)):
        raise config.error(
            key, f"{groups} does not divide {heads} attention heads; state both as released"
        )
    return groups


def grouped(config: Config) -> tuple[int, int]:
    return _kv_heads(config), head_dim(config)


def _grouped_split(config: Config) -> tuple[int, int]:
    """Return the heads of a model type that ignores `head_dim`."""
    return _kv_heads(config), _split_width(config)


def _multi_head(config: Config) -> tuple[int, int]:
    single = "multi_query" in config.own and config.flag("multi_query")
    return 1 if single else config.size("num_attention_heads"), _split_width(config)


def _falcon_heads(config: Config) -> tuple[int, int]:
    single = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    return 1 if single else _kv_heads(config, "num_kv_heads"), _split_width(config)


def _dbrx_heads(config: Config) -> tuple[int, int]:
    return config.section("attn_config").size("kv_n_heads"), _split_width(config)


def _mpt_heads(config: Config) -> tuple[int, int]:
    settings = config.section("attn_config")
    settings.choice("attn_type", settings.get("attn_type"), ["multihead_attention"])
    if settings.get("sliding_window_size") not in (None, -1):
        raise settings.error("sliding_window_size", "a window is not known for mpt; remove it")
    return _multi_head(config)


def full(config: Config) -> LayerPlan:
    return attention(*grouped(config))


def window(config: Config, heads: Heads = grouped) -> LayerPlan:
    if not config.get("sliding_window"):
        raise config.error("sliding_window", "some layers need one, but no window is set; add it")
    return attention(*heads(config), config.size("sliding_window"))


def _plain(heads: Heads) -> Reader:
    """Return the reader of most types: full layers, window layers, or a listed mix of both."""

    def read(config: Config) -> list[LayerPlan]:
        builders = {FULL: lambda own: attention(*heads(own))}
        if "sliding_window" in config.own and "layer_types" in config.own:
            builders[SLIDING] = lambda own: window(own, heads)
        elif "sliding_window" in config.own and config.get("sliding_window") is not None:
            builders = {SLIDING: lambda own: window(own, heads)}
        return stack(builders)(config)

    return read


def _chunked(config: Config) -> LayerPlan:
    return attention(*grouped(config), config.size("attention_chunk_size"))


def _gemma4_full(config: Config) -> LayerPlan:
    return attention(*grouped(config), key_is_value=config.flag("attention_k_eq_v"))


def _last_layers_share(reader: Reader) -> Reader:
    """Each of the last layers attends to the latest cache of its own kind."""

    def read(config: Config) -> list[LayerPlan]:
        layers, pattern = reader(config), kinds(config, [FULL, SLIDING])
        key = "num_kv_shared_layers"
        own = max(0, len(layers) - config.size(key, least=0))
        latest = dict(zip(pattern[:own], layers, strict=False))
        if set(latest) != set(pattern):
            raise config.error(key, "it leaves some layers no cache to reuse; lower it")
        return layers[:own] + [latest[kind].reused() for kind in pattern[own:]]

    return read


def _mimo_full(config: Config) -> LayerPlan:
    return attention(*grouped(config), value_dim=config.size("v_head_dim"))


def _mimo_window(config: Config) -> LayerPlan:
    heads, width = grouped(config)
    return attention(
        config.size("swa_num_key_value_heads", 2 * heads),
        config.size("swa_head_dim", width),
        config.size("sliding_window"),
        value_dim=config.size("swa_v_head_dim", config.size("v_head_dim")),
    )


def _step3p5(config: Config) -> list[LayerPlan]:
    other = replace(config, filled=config.values).section("attention_other_setting")
    for key, size in zip(("num_attention_groups", "head_dim"), grouped(config), strict=True):
        if other.size(key, size) != size:
            raise other.error(key, f"only {size}, as in the full layers, is known for step3p5")
    return stack({FULL: full, SLIDING: window}, ["num_attention_heads"])(config)


def _gpt_neo(config: Config) -> list[LayerPlan]:
    note = "A window layer is counted with min(context, window) tokens; transformers keeps all."
    local = replace(attention(*_multi_head(config), config.size("window_size")), notes=(note,))
    layers = {"global": attention(*_multi_head(config)), "local": local}
    return [layers[kind] for kind in config.choices("attention_layers", layers)]


def _mllama(config: Config) -> list[LayerPlan]:
    cross, key = config.get("cross_attention_layers"), "cross_attention_layers"
    if not isinstance(cross, list):
        raise config.error(key, "write a list of layer numbers")
    cross = [whole(config.prefix + key, number, least=0) for number in cross]
    note = "Cross-attention layers cache only images, which are not counted."
    images = LayerPlan("cross-attention", notes=(note,))
    return [images if i in cross else full(config) for i in range(config.depth())]


def _minimax_sparse(config: Config) -> LayerPlan:
    reads = config.size("index_topk_blocks") * config.size("index_block_size")
    return attention(*grouped(config), reads=reads) + index(config.size("index_head_dim"))


def _kolibri1_1(config: Config) -> list[LayerPlan]:
    """This model's indexer scores the cached keys themselves, so it stores nothing."""
    sparse = attention(*grouped(config), reads=config.size("index_topk"))
    return shared(config, stack({INDEXED: lambda _: sparse, SLIDING: window})(config))


def _dory(config: Config) -> list[LayerPlan]:
    """The middle layers run in a loop."""
    layers, first = _plain(grouped)(config), config.size("n_input_layers", least=0)
    loop, key = layers[first : first + config.size("n_recurrent_layers")], "recurrent_kv_cache_mode"
    if config.choice(key, config.get(key), ["per_loop", "last_loop"]) == "last_loop":
        loop = [layer.reused() for layer in loop]
    return layers + loop * (config.size("n_recurrent_loops", most=MAX_LOOPS) - 1)


_GROUPED = """
    afmoe apertus apertus1p5_text arcee aria_text beam bitnet cohere cohere2 cohere2_moe
    cohere_compass_text cosmos3_edge_text cwm diffllama doge dots1 emu3_text_model ernie4_5
    ernie4_5_moe ernie4_5_vl_moe_text exaone exaone4 exaone_moe flex_olmo flint gemma gemma2
    gemma3_text glm glm4 glm4_moe glm4v_moe_text glm_ocr_text gpt_oss granite granite4_vision_text
    granite_docling_text granite_swa granitemoe granitemoe_swa granitemoeshared helium
    hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text hy_v3 hyperclovax internlm3 iquestcoder jais2
    jetmoe kolibri1 laguna llama mellum minicpm5_moe minimax_m2 ministral ministral3 mistral mixtral
    molmo2_text molmo3_text muse_glimmer_text muse_spark_text nanochat nemotron olmo olmo2 olmo3
    olmoe paddleocr_vl_text param2moe phi phi3 phi4_multimodal phimoe qwen2 qwen2_5_omni_text
    qwen2_moe qwen3 qwen3_moe qwen3_omni_moe_text qwen3_vl_text sarvam_moe seed_oss smollm3
    solar_open starcoder2 vaultgemma
"""
_SPLIT = "chameleon deepseek_ocr2_text ergo glm4v_text qwen2_5_vl_text qwen2_vl_text stablelm"
_MULTI_HEAD = """
    biogpt bloom codegen ctrl gpt2 gpt_bigcode gpt_neox gpt_neox_japanese gptj modernbert-decoder
    opt persimmon xglm
"""
_GEMMA4 = stack({FULL: _gemma4_full, SLIDING: window}, ["head_dim", "num_key_value_heads"])
_MIMO = stack({FULL: _mimo_full, SLIDING: _mimo_window})

READERS: dict[str, Reader] = {
    **named(_GROUPED, _plain(grouped)),
    **named(_SPLIT, _plain(_grouped_split)),
    **named(_MULTI_HEAD, _plain(_multi_head)),
    **named("gemma4_text gemma4_unified_text", _last_layers_share(_GEMMA4)),
    "dbrx": _plain(_dbrx_heads),
    "dory": _dory,
    "falcon": _plain(_falcon_heads),
    "gemma3n_text": _last_layers_share(_plain(grouped)),
    "gpt_neo": _gpt_neo,
    "hrm_text": _plain(lambda own: (own.size("num_attention_heads"), own.size("head_dim"))),
    "kolibri1_1": _kolibri1_1,
    "llama4_text": stack({FULL: full, "chunked_attention": _chunked}),
    "mimo_v2_flash": flagged("hybrid_layer_pattern", (FULL, SLIDING), _MIMO),
    "minimax_m3_vl_text": stack({FULL: full, INDEXED: _minimax_sparse}),
    "mllama_text_model": _mllama,
    "mpt": _plain(_mpt_heads),
    "qwen3_vl_moe_text": stack({FULL: full}),
    "step3p5": _step3p5,
}

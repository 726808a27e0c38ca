"""Finds the config of the text decoder in a config.json, or says why it cannot be sized."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from orchestrator.sizing.auto_config import fill_in
from orchestrator.sizing.config import MAX_LAYERS, Config, shown
from orchestrator.sizing.families import READERS
from workers.errors import InputError

# Multimodal models that feed images or sound to a text decoder as tokens, and have no other cache.
WRAPPERS = """
    apertus1p5 aria aya_vision blip-2 cohere2_vision cohere_compass cosmos3_edge cosmos3_omni
    deepseek_ocr2 deepseek_vl deepseek_vl_hybrid dots3_note emu3 ernie4_5_vl_moe exaone4_5 fast_vlm
    fun_asr_nano fuyu gemma3 gemma3n gemma4 gemma4_unified glm46v glm4v glm4v_moe glm_ocr glmasr
    glmga got_ocr2 granite4_vision granite_docling granite_speech granite_speech_plus hunyuan_vl
    hy_v4_vl hyperclovax_vision_v2 idefics2 idefics3 inkling2 inkling2_loop inkling_mm_model
    instructblip instructblipvideo internvl janus kimi_k25 lfm2_vl lfm3_vl lighton_ocr llama4 llava
    llava_next llava_next_video llava_onevision llava_onevision1_5 minicpm_ocr minicpmv4_6
    minicpmv4_7 minimax_m3_vl mistral3 mistral_large4 mllama molmo2 molmo3 moss_transcribe_diarize
    muse_glimmer muse_spark nemotron_h_omni omniasr ovis2 ovis2_5 paddleocr_vl paligemma
    perception_lm qianfan_ocr qwen2_5_omni_thinker qwen2_5_vl qwen2_audio qwen2_vl qwen3_5
    qwen3_5_moe qwen3_asr qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe shieldgemma2 smolvlm step3p7
    vibevoice_asr video_llama_3 video_llava vipllava voxtral
""".split()
# The wrappers that were released with the decoder's keys at the top level.
_FLAT = "dots3_note fuyu glm4v hunyuan_vl paddleocr_vl qwen2_5_vl qwen2_vl".split()
_THINKERS = {name: f"{name}_thinker" for name in ("qwen2_5_omni", "qwen3_omni_moe")}
_OTHER_NAMES = {"gpt-sw3": "gpt2", "kimi_k2": "deepseek_v3", "exaone4_5_text": "exaone4"}
_REASONS = {
    "pools several tokens into one cache entry": """
        deepseek_v4 glm5_next glm5_next_text qwen4 qwen4_text qwen4_exp qwen4_exp_text qwen4_moe
        qwen4_moe_text
    """,
    "has a kind of recurrent state that is not described here": "rwkv xlstm",
    "attends to another model's cache": "gemma4_assistant gemma4_unified_assistant",
    "is an encoder, which keeps no cache": "albert bert distilbert modernbert roberta xlm-roberta",
    "is an encoder-decoder, whose cache depends on the source too": """
        bart marian mbart mt5 pegasus t5 t5gemma t5gemma2 whisper
    """,
}
# Keys that need no reader: transformers derives others from them, or the model ignores them.
_ACCOUNTED_FOR = {
    "falcon": ["num_kv_heads"],
    "mimo_v2_flash": ["sliding_window_size", "attention_chunk_size"],
    "modernbert-decoder": ["global_attn_every_n_layers"],
    "glm_moe_dsa": ["index_topk_pattern", "index_topk_freq"],
    "mistral_large4_text": ["index_topk_pattern", "index_topk_freq"],
    "zamba": ["kv_channels", "num_query_groups"],
    "zamba2": ["kv_channels", "num_query_groups"],
}
_DEPTH_KEYS = "num_hidden_layers", "num_layers", "n_layer", "n_layers"
# These keys say nothing of the cache, and a config class may stumble over them.
_WITHHELD = re.compile(r"_.*|.*label.*|.*dtype|quantization_config|attribute_map|model_type")


def _refusal(config: Config, name: str) -> InputError:
    reason = next((why for why, names in _REASONS.items() if name in names.split()), None)
    if reason:
        return config.error("model_type", f"{shown(name)} {reason}, so it cannot be sized")
    way_out = "docs/sizing.md lists the known ones"
    if "text_config" in config.values:
        way_out = "to size only its decoder, give its text_config as a file of its own"
    elif near := get_close_matches(name[:100].lower(), [*READERS, *WRAPPERS], n=1, cutoff=0.8):
        way_out += f', such as "{near[0]}"'
    return config.error(
        "model_type", f"{shown(name)} is not known, so its cache cannot be sized; {way_out}"
    )


def _model_type(config: Config) -> str:
    name = config.get("model_type")
    if not isinstance(name, str) or not name:
        problem = f"found {shown(name)}" if name else "this key is missing or empty"
        raise config.error(
            "model_type", f"{problem}; give a config.json in the format of transformers"
        )
    return _OTHER_NAMES.get(name, name)


def _for_transformers(config: Config) -> dict[str, object]:
    """Check the sizes that a config class computes with, and return the keys to give it."""
    for key in _DEPTH_KEYS:
        config.size(key, 1, most=MAX_LAYERS)
    for key in ("hidden_size", "num_attention_heads"):
        config.optional_size(key)
    keys = {key: value for key, value in config.values.items() if not _WITHHELD.fullmatch(str(key))}
    if config.values.get("model_type") in ("exaone4", "exaone4_5_text", "exaone_moe"):
        # transformers cannot read EXAONE's pattern as letters, nor without a window.
        if keys.get("sliding_window", 1) is None:
            keys |= {"sliding_window": 1, "sliding_window_pattern": 1}
        elif re.fullmatch("L*G", letters := str(keys.get("sliding_window_pattern"))):
            keys["sliding_window_pattern"] = len(letters)
    return keys


def _decoder(config: Config, wrapper: str | None) -> Config:
    """Have transformers fill in a decoder's config, alone or as the text config of `wrapper`."""
    keys = _for_transformers(config)
    name = _model_type(config) if config.get("model_type") or not wrapper else None
    if name == "mistral" and keys.get("layer_types"):
        name = "ministral"  # as `AutoConfig.from_pretrained` decides
    if wrapper:
        answer = fill_in(wrapper, keys | ({"model_type": name} if name else {}), True)
    elif name in READERS:
        answer = fill_in(name, keys, False)
    else:
        raise _refusal(config, str(name))
    name = answer.get("model_type", name)
    if name and name not in READERS and ("error" not in answer or "model_type" in answer["keys"]):
        raise _refusal(config, name)
    if "error" in answer:
        raise config.error(
            ", ".join(answer["keys"]) or "model_type",
            f"transformers cannot read this config ({answer['error']}); give it as it was released",
        )
    read = set(_ACCOUNTED_FOR.get(answer["model_type"], ()))
    answer["own"] += read
    return Config(values=config.values, prefix=config.prefix, read=read, **answer)


def decoder_config(values: Mapping[str, object]) -> tuple[str, Config]:
    """Return the model's own type, and the config of its text decoder."""
    config = Config("", values, values)
    name = wrapper = _model_type(config)
    if "thinker_config" in values and (name in _THINKERS or name == "qwen3_asr"):
        config, wrapper = config.section("thinker_config"), _THINKERS.get(name, name)
    if wrapper not in WRAPPERS:
        return name, _decoder(config, None)
    key = next((key for key in ("text_config", "llm_config") if config.get(key) is not None), None)
    if key:
        return name, _decoder(config.section(key), wrapper)
    if wrapper not in _FLAT:
        raise config.error("text_config", f"{name} describes its decoder under this key; add it")
    return name, _decoder(config.overridden({"model_type": None}), wrapper)

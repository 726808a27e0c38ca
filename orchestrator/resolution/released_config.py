"""Turns a released model's config.json into the spec of our model that computes the same.

`sizing` reads the layers and their caches. This adds what else the computation depends on, and
refuses what we do not implement, since ignoring it would give a plausible but wrong number.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrator.sizing.config import Config, shown
from orchestrator.sizing.released import read_architecture
from workers.errors import InputError
from workers.kernels.rope import BASE
from workers.spec.attention import AttentionSpec
from workers.spec.model import ModelSpec
from workers.spec.rope import Rope
from workers.spec.shape import LAYER_NORM_EPSILON, RMS_EPSILON, BiasedLayers, Shape

FAMILIES = "llama", "mistral", "ministral", "qwen2", "qwen3", "gpt2"
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "partial_rotary_factor": (1, None),
}
# These keys concern training, generation, another head or rounding, and not the logits.
_HARMLESS = re.compile(
    r"_.*|.*(_token_id|_token_ids|dropout|_pdrop|_version)|summary_.*|output_.*|architectures"
    r"|model_type|(torch_)?dtype|use_cache|initializer_range|pretraining_tp|is_llama_config|n_ctx"
    r"|id2label|label2id|task_specific_params|reorder_and_upcast_attn|attn_implementation"
    r"|max_window_layers|tokenizer_class|return_dict|gradient_checkpointing|is_decoder|is_causal"
)
_COMPUTATION = re.compile(
    "rope|rotary|alibi|cap|scal|multiplier|factor|norm|bias|act|att|expert|moe|clip|window|logit"
    "|emb|resid|mlp|ffn|head|layer|parallel|bits|quant"
)


@dataclass(frozen=True)
class ReleasedConfig:
    model: ModelSpec
    own_context: int
    """The longest context that the model was made for."""
    end_tokens: tuple[int, ...]
    notes: tuple[str, ...]


def _number(config: Config, key: str, otherwise: float | None = None) -> float:
    value = config.get(key)
    value = otherwise if value is None else value
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise config.error(key, f"found {shown(value)}; write a number above 0")
    return float(value)


def _not_implemented(config: Config, key: str, value: object) -> InputError:
    return config.error(
        key,
        f"{shown(value)} would change what the model computes, and is not implemented; "
        "remove the key only if the model does not use it",
    )


def _yarn(keys: Config, factor: float) -> dict[str, object]:
    def magnitude(scale: float) -> float:
        return 0.1 * scale * math.log(max(factor, 1)) + 1

    scales = [_number(keys, key) for key in ("mscale", "mscale_all_dim") if keys.get(key)]
    usual = magnitude(scales[0]) / magnitude(scales[1]) if len(scales) == 2 else magnitude(1)
    return {
        "slow_turns": _number(keys, "beta_slow", 1),
        "fast_turns": _number(keys, "beta_fast", 32),
        "truncate": keys.flag("truncate", True),
        "attention_factor": _number(keys, "attention_factor", usual),
    }


def _rope(config: Config, own_context: int) -> tuple[Rope, int]:
    """Return the settings of RoPE, and the context that its scaling reaches."""
    older, newer = config.values.get("rope_scaling"), config.values.get("rope_parameters")
    if older and newer and older != newer:
        raise config.error("rope_scaling", "it differs from rope_parameters; keep one of them")
    config.read.update(["rope_scaling", "rope_theta"])  # transformers moves them to this section.
    prefix = "rope_scaling." if older else "rope_parameters."
    keys = replace(config.section("rope_parameters"), prefix=prefix, synonyms={"type": "rope_type"})
    base = _number(keys, "rope_theta", BASE)
    fields: dict[str, object] = {"base": None if base == BASE else base}
    kind, key = keys.get("rope_type") or "default", "original_max_position_embeddings"
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise keys.error(
            "rope_type", f"{shown(kind)} is not implemented; only linear, llama3 and yarn are"
        )
    original = config.size(key, keys.size(key, own_context))
    if kind != "default":
        factor = _number(keys, "factor", own_context / original if kind == "yarn" else None)
        fields |= {
            "scaling": kind,
            "factor": factor,
            "original_context": 0 if kind == "linear" else original,
        }
    if kind == "llama3":
        slow, fast = _number(keys, "low_freq_factor"), _number(keys, "high_freq_factor")
        if slow >= fast:
            raise keys.error("high_freq_factor", "it must be above low_freq_factor; fix it")
        fields |= {"slow_turns": slow, "fast_turns": fast}
    if kind == "yarn":
        fields |= _yarn(keys, factor)
        own_context = max(own_context, round(factor * original))
    for name, value in keys.values.items():
        if name not in keys.read and value not in _IMPLEMENTED.get(name, (None,)):
            raise _not_implemented(keys, name, value)
    return Rope.parse(fields), own_context


def _biases(config: Config) -> tuple[BiasedLayers, ...]:
    if config.model_type == "qwen2":
        return ("qkv",)
    attention = config.model_type in ("llama", "qwen3") and config.flag("attention_bias")
    ffn = config.model_type == "llama" and config.flag("mlp_bias")
    biases: tuple[BiasedLayers, ...] = ("qkv", "out") if attention else ()
    return (*biases, "ffn") if ffn else biases


def _unread_keys(config: Config) -> list[str]:
    """Refuse an unread key that could change the computation, and return the other unknown ones."""
    unknown = []
    for key, value in config.values.items():
        if key in _IMPLEMENTED:
            if value not in _IMPLEMENTED[key]:
                raise _not_implemented(config, key, value)
        elif value and key not in config.read and not _HARMLESS.fullmatch(key):
            if _COMPUTATION.search(key):
                raise _not_implemented(config, key, value)
            unknown.append(key)
    return unknown


def _require_supported(values: Mapping[str, object]) -> None:
    if values.get("auto_map"):
        raise InputError("auto_map: it names remote code, which is never run; name another model")
    if values.get("quantization_config") or values.get("quantization"):
        raise InputError("its weights are quantised; name the model that it was made from")
    if not isinstance(name := values.get("model_type"), str) or name not in FAMILIES:
        raise InputError(
            f"model_type: {shown(name)} cannot be loaded, but {', '.join(FAMILIES)} can; "
            "`qkvbench size` knows many more"
        )


def read_config(values: Mapping[str, object], context: int) -> ReleasedConfig:
    """Describe the model of a parsed config.json, as it is scored at `context`."""
    _require_supported(values)
    sized, config = read_architecture(values, allow_bare=False)
    assert sized.dimensions
    own_context, is_gpt2 = config.size("max_position_embeddings"), config.model_type == "gpt2"
    usual_epsilon = LAYER_NORM_EPSILON if is_gpt2 else RMS_EPSILON
    epsilon = _number(config, "layer_norm_epsilon" if is_gpt2 else "rms_norm_eps", usual_epsilon)
    width = sized.dimensions.width
    fields = {
        **vars(sized.dimensions),
        "context": context,
        "vocab": config.size("vocab_size"),
        "ffn": config.size("n_inner", 4 * width) if is_gpt2 else config.size("intermediate_size"),
        "style": "gpt2" if is_gpt2 else "llama",
        "norm_epsilon": None if epsilon == usual_epsilon else epsilon,
        "tied": config.flag("tie_word_embeddings", is_gpt2),
        "biases": _biases(config),
    }
    if is_gpt2:
        fields["table_rows"] = own_context
    else:
        fields["rope"], own_context = _rope(config, own_context)
    unknown = _unread_keys(config)
    note = f"these keys of config.json are not known, and are ignored: {shown(unknown)}"
    qk_norm = config.model_type == "qwen3"
    mixers = [
        AttentionSpec(kv_heads=layer.slots[0].heads, window=layer.window, qk_norm=qk_norm)
        for layer in sized.layers
    ]
    ends = values.get("eos_token_id")
    return ReleasedConfig(
        ModelSpec.of(Shape.parse(fields), mixers),
        own_context,
        tuple(each for each in (ends if isinstance(ends, list) else [ends]) if type(each) is int),
        (note,) if unknown else (),
    )

"""Turns a released model's config.json into its spec, and chooses the backend that runs it.

`sizing` reads the layers and their caches. For our own backend, this adds what else the computation
depends on. Nothing that we do not implement is ignored, which would give a plausible wrong number.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrator.resolution.released_hosted import hosted_spec
from orchestrator.sizing.config import Config, shown
from orchestrator.sizing.families import READERS
from orchestrator.sizing.model_types import WRAPPERS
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
# These say where the file came from, or would have transformers read other files or fetch code.
_NOT_PASSED_ON = re.compile(r"_.*|(torch_)?dtype|transformers_.*|.*_implementation|auto_map")
_DEQUANTISED = "mxfp4", "fp8"


class NotNativeError(InputError):
    """`transformers` implements something in the model, and our own backend does not."""


@dataclass(frozen=True)
class ReleasedConfig:
    model: ModelSpec
    text: str
    """The config.json that `transformers` is given."""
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
    problem = f"{config.prefix}{key}: {shown(value)} would change what the model computes"
    if key in config.own and key != "partial_rotary_factor":  # which these families ignore there
        return NotNativeError(problem)
    return InputError(
        f"{problem}, and neither backend implements it; remove the key only if the model does not "
        "use it"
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
        raise NotNativeError(f"{prefix}rope_type: {shown(kind)} is not linear, llama3 or yarn")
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


def _native(values: Mapping[str, object], context: int) -> tuple[ModelSpec, int, list[str]]:
    """Return the spec of our own model that computes the same, its longest context, and notes."""
    if (name := values.get("model_type")) not in FAMILIES:
        raise NotNativeError(f"model_type: {shown(name)} is none of {', '.join(FAMILIES)}")
    for key in ("auto_map", "quantization_config"):
        if values.get(key):
            raise NotNativeError(f"it has the key {key}")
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
    return ModelSpec.of(Shape.parse(fields), mixers), own_context, [note] if unknown else []


def _for_transformers(values: Mapping[str, object]) -> str:
    keys = {key: value for key, value in values.items() if not _NOT_PASSED_ON.fullmatch(key)}
    if packing := keys.pop("quantization_config", None) or keys.get("quantization"):
        if not isinstance(packing, dict) or packing.get("quant_method") not in _DEQUANTISED:
            raise InputError("its weights are quantised; name the model that it was made from")
        keys["quantization_config"] = packing | {"dequantize": True}
    return json.dumps(keys, sort_keys=True)


def read_config(
    values: Mapping[str, object], context: int, backend: str = "auto"
) -> ReleasedConfig:
    """Describe the model of a parsed config.json, as it is scored at `context`."""
    text, found = _for_transformers(values), None
    try:
        found = None if backend == "transformers" else _native(values, context)
    except NotNativeError as error:
        if backend == "native":
            raise InputError(
                f"{error}, so the native backend cannot run it; drop `backend: native`"
            ) from None
    if found is None:
        is_sized = values.get("model_type") in (*READERS, *WRAPPERS)
        sized = read_architecture(values, allow_bare=False)[0] if is_sized else None
        found = hosted_spec(sized, text, values.get("auto_map"), context)
    (model, own_context, notes), section = found, values.get("text_config")
    ends = ((section if isinstance(section, dict) else {}) | dict(values)).get("eos_token_id")
    listed = ends if isinstance(ends, list) else [ends]
    end_tokens = tuple(each for each in listed if type(each) is int)
    return ReleasedConfig(model, text, own_context, end_tokens, tuple(notes))

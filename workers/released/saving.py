"""Writes a folder that `transformers` loads, also of our own models if it knows their design."""

import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from workers.data.model_tokenizer import ModelTokenizer
from workers.data.tokens import CONFIG_FILES, TOKENIZER_FILE
from workers.errors import InputError
from workers.kernels.rope import BASE
from workers.mixers.attention import Attention
from workers.model.decoder import Decoder
from workers.released.layout import links, short_name
from workers.released.pretrained import CONFIG_FILE, quietly, without_weights
from workers.spec.attention import AttentionSpec
from workers.spec.data import BYTES_VOCAB
from workers.spec.mixer import MixerSpec
from workers.spec.model import ModelSpec
from workers.spec.plugin import PluginSpec
from workers.spec.rope import Rope
from workers.spec.shape import STYLE_POSITIONS, Shape

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Json = dict[str, Any]


def _inexpressible_mixer(mixer: MixerSpec, shape: Shape) -> str | None:
    if not isinstance(mixer, AttentionSpec):
        return f"the mixer {mixer.name if isinstance(mixer, PluginSpec) else mixer.kind}"
    if mixer.key_is_value and shape.rotary and not mixer.unrotated_value:
        return (
            "K=V under RoPE, whose values are rotated too (K=V can be saved if it is trained with "
            "`unrotated_value: true`, or in `style: gpt2`)"
        )
    features = {
        "an output gate": mixer.gate,
        "sinks": mixer.sinks,
        "low-rank attention": mixer.rank,
        "cross-layer sharing": mixer.layers_back,
        "RoPE on a part of each head": shape.rotary and mixer.rope_width(shape) < shape.head_dim,
        "a QK-norm that applies to the values too": mixer.qk_norm and mixer.key_is_value,
        "a window in style gpt2": mixer.window and shape.style == "gpt2",
        "a QK-norm in style gpt2": mixer.qk_norm and shape.style == "gpt2",
    }
    return next((name for name, present in features.items() if present), None)


def _inexpressible(spec: ModelSpec) -> str | None:
    """Name a part of the design that no supported architecture of `transformers` has."""
    shape = spec.shape
    if part := next(
        filter(None, (_inexpressible_mixer(each, shape) for each in spec.pattern)), None
    ):
        return part
    mixers = _attention_layers(spec)
    features = {
        "style original": shape.style == "original",
        f"{shape.position_code} positions in style {shape.style}": (
            shape.position_code != STYLE_POSITIONS[shape.style]
        ),
        "a convolution before each mixer": shape.convolution,
        "heads that do not add up to the width in style gpt2": (
            shape.style == "gpt2" and shape.heads * shape.head_dim != shape.width
        ),
        "windows of several sizes": len({each.window for each in mixers} - {None}) > 1,
        "a QK-norm in only some layers": len({each.qk_norm for each in mixers}) > 1,
        "a window in a Llama model with biases": (
            any(each.window for each in mixers) and _model_type(spec) == "llama"
        ),
    }
    return next((name for name, present in features.items() if present), None)


def _attention_layers(spec: ModelSpec) -> list[AttentionSpec]:
    return [mixer for mixer in spec.mixers if isinstance(mixer, AttentionSpec)]


def _model_type(spec: ModelSpec) -> str:
    shape, mixers = spec.shape, _attention_layers(spec)
    windows = {each.window for each in mixers}
    if shape.style == "gpt2":
        return "gpt2"
    if mixers[0].qk_norm:
        return "qwen3"
    if shape.biases == ("qkv",):
        return "qwen2"
    if shape.biases or (windows == {None} and not shape.width % shape.heads):
        return "llama"
    return "mistral" if len(windows) == 1 else "ministral"


def expressed(spec: ModelSpec) -> ModelSpec:
    """Return the model with separate Q, K and V that computes the same, or refuse the design."""
    if part := _inexpressible(spec):
        raise InputError(
            f"transformers cannot express {part}; `qkvbench.load` and `generate` can run it"
        )
    shape, mixers = spec.shape, _attention_layers(spec)
    kv_heads = math.lcm(*(each.kv_heads or shape.heads for each in mixers))
    plain = {"share": None, "unrotated_value": False}
    plain_heads = {"kv_heads": shape.heads if shape.style == "gpt2" else kv_heads}
    return ModelSpec.of(shape, [each.replace(**plain, **plain_heads) for each in mixers])


def _expressed_weights(model: Decoder, target: ModelSpec) -> dict[str, Tensor]:
    """Write shared projections out as equal matrices, and shared heads as equal heads."""
    weights, shape = model.state_dict(), target.shape
    for layer, (mixer, wanted) in enumerate(
        zip(model.mixers, _attention_layers(target), strict=True)
    ):
        assert isinstance(mixer, Attention)
        prefix, kv_heads = f"blocks.{layer}.mixer", wanted.kv_heads or shape.heads
        for name, joined in mixer.project.state_dict().items():
            own, parts = mixer.project.named(joined), []
            for role, count in (("query", shape.heads), ("key", kv_heads), ("value", kv_heads)):
                heads = own.get(role, own["key"]).unflatten(0, (-1, shape.head_dim))
                parts.append(heads.repeat_interleave(count // len(heads), 0).flatten(0, 1))
            weights[f"{prefix}.project.{name}"] = torch.cat(parts)
        if wanted.qk_norm:
            weights.setdefault(
                f"{prefix}.norms.query.weight", weights[f"{prefix}.norms.key.weight"]
            )
    return weights


def _rope_scaling(rope: Rope) -> Json | None:
    keys: Json = {"rope_type": rope.scaling, "factor": rope.factor}
    if rope.scaling == "llama3":
        keys |= {"low_freq_factor": rope.slow_turns, "high_freq_factor": rope.fast_turns}
    if rope.scaling == "yarn":
        keys |= {"beta_slow": rope.slow_turns, "beta_fast": rope.fast_turns}
        keys |= {"attention_factor": rope.attention_factor, "truncate": rope.truncate}
    if rope.original_context:
        keys["original_max_position_embeddings"] = rope.original_context
    return keys if rope.scaling else None


def _config(spec: ModelSpec, tokenizer: ModelTokenizer, dtype: torch.dtype) -> Json:
    shape, mixers, model_type = spec.shape, _attention_layers(spec), _model_type(spec)
    keys: Json = {
        "model_type": model_type,
        "dtype": str(dtype).removeprefix("torch."),
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
        "bos_token_id": tokenizer.start,
        "eos_token_id": [tokenizer.separator, *tokenizer.stops]
        if tokenizer.stops
        else tokenizer.separator,
    }
    if model_type == "gpt2":
        return keys | {
            "architectures": ["GPT2LMHeadModel"],
            "n_layer": shape.layers,
            "n_embd": shape.width,
            "n_head": shape.heads,
            "n_inner": shape.ffn,
            "n_positions": shape.table_rows or shape.context,
            "layer_norm_epsilon": shape.epsilon,
        }
    keys |= {
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": mixers[0].kv_heads or shape.heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": max(
            shape.context, int(shape.rope.factor * shape.rope.original_context)
        ),
        "rms_norm_eps": shape.epsilon,
        "rope_theta": shape.rope.base or BASE,
        "rope_scaling": _rope_scaling(shape.rope),
    }
    window = next(filter(None, (each.window for each in mixers)), None)
    if model_type in ("llama", "qwen3"):
        keys["attention_bias"] = shape.has_bias("out")
    if model_type == "llama":
        return keys | {"mlp_bias": shape.has_bias("ffn")}
    if model_type != "mistral":
        keys["layer_types"] = [f"{'sliding' if m.window else 'full'}_attention" for m in mixers]
    if model_type.startswith("qwen"):
        keys["use_sliding_window"] = bool(window)
    return keys | {"sliding_window": window}


def _file(keys: Json) -> bytes:
    return f"{json.dumps(keys, indent=2)}\n".encode()


def tokenizer_files(ours: ModelTokenizer) -> dict[str, bytes]:
    import tokenizers

    if ours.description:
        tokenizer = tokenizers.Tokenizer.from_str(ours.description)
        tokenizer.no_truncation()
        tokenizer.no_padding()
    else:  # with no other tokens, every character falls back to its bytes
        vocab = {f"<0x{byte:02X}>": byte for byte in range(BYTES_VOCAB)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
        tokenizer.decoder = tokenizers.decoders.ByteFallback()
    if tokenizer.id_to_token(ours.separator) is None:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config["eos_token"] = tokenizer.id_to_token(ours.separator)
    if ours.special_tokens:
        config["bos_token"] = tokenizer.id_to_token(ours.start)
    else:
        tokenizer.post_processor, config["split_special_tokens"] = None, True
    if ours.chat:
        config |= dict(ours.chat.special_tokens)
        config["chat_template"] = [{"name": n, "template": t} for n, t in ours.chat.templates]
    return {TOKENIZER_FILE: tokenizer.to_str().encode(), CONFIG_FILES[0]: _file(config)}


def require_new_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; name a new one")


def _write(model: "PreTrainedModel", files: Mapping[str, bytes], folder: Path) -> None:
    """Write a model into a new or empty folder, in which config.json appears last.

    `files` replace those of the library, whose newest keys the engines' converters do not read.
    """
    with quietly():
        try:
            require_new_folder(folder)
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".save", dir=folder) as scratch:
                model.save_pretrained(scratch)
                config = Path(scratch, CONFIG_FILE)
                for name, content in files.items():
                    Path(scratch, name).write_bytes(content)
                for file in sorted(Path(scratch).iterdir(), key=config.__eq__):
                    file.chmod(config.stat().st_mode)  # safetensors makes its files private
                    file.rename(folder / file.name)
        except (OSError, SafetensorError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"{folder}: {reason}; name another folder") from None


def save_released(
    model: "PreTrainedModel", config: Json, tokenizer: Mapping[str, bytes], folder: Path
) -> None:
    """Write a released model with its own config, unless it is only the text part of that model."""
    dtype = str(model.dtype).removeprefix("torch.")
    config = config | {"dtype": dtype, "torch_dtype": dtype}
    config.pop("quantization_config", None)  # Its weights were unpacked when it was read.
    is_whole = config.get("model_type") == model.config.model_type
    _write(model, {**tokenizer, CONFIG_FILE: _file(config)} if is_whole else tokenizer, folder)


@torch.no_grad()
def save_model(model: Decoder, tokenizer: ModelTokenizer, folder: Path) -> None:
    target, dtype = expressed(model.spec), model.embedding.weight.dtype
    weights, config = _expressed_weights(model, target), _file(_config(target, tokenizer, dtype))
    theirs = without_weights(config.decode())
    names = {short_name(name): name for name in theirs.state_dict()}
    tensors = {names[e.theirs]: e.to_theirs(weights[e.ours]).to(dtype) for e in links(target)}
    theirs.load_state_dict(tensors, strict=False, assign=True)
    theirs.tie_weights()
    _write(theirs, tokenizer_files(tokenizer) | {CONFIG_FILE: config}, folder)

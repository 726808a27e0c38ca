"""The cache of a released model, from its config.json. No file is read and no code is run."""

import json
from collections.abc import Mapping

from orchestrator.sizing.architecture import Architecture, Dimensions, in_words
from orchestrator.sizing.config import Config, shown
from orchestrator.sizing.families import READERS
from orchestrator.sizing.layers import NO_CACHE, Layer
from orchestrator.sizing.model_types import decoder_config
from workers.errors import InputError
from workers.spec.cache import CacheLayout

MAX_CONFIG_BYTES = 4 * 2**20

# Keys that change the cache of the models that have them. Where a model type's reader has no use
# for one that is set, the file describes something else than the reader knows.
_SHAPING_KEYS = """
    add_cross_attention attention_chunk_size attention_k_eq_v block_configs compress_ratios
    cross_attention_layers full_attention_interval hybrid_override_pattern index_topk
    index_topk_freq index_topk_pattern indexer_types is_encoder_decoder kv_lora_rank
    kv_sharing_modes kv_source_layers layer_types linear_attn_config num_key_value_heads_per_layer
    num_kv_shared_layers per_layer_config sliding_window use_cla use_mla
""".split()
# A default must not stand in for a size that the file gives under another family's name.
_OTHER_SPELLINGS = {
    "num_hidden_layers": "n_layer n_layers num_layers",
    "hidden_size": "n_embd n_embed d_model dim",
    "num_attention_heads": "n_head n_heads num_heads",
    "num_key_value_heads": "n_kv_heads n_head_kv num_kv_heads num_query_groups multi_query",
    "num_kv_heads": "n_head_kv",
}
_PREDICTION_KEYS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"
_CONTEXT_KEYS = "max_position_embeddings", "max_seq_len"


def parse_config(text: str | bytes) -> Mapping[str, object]:
    if len(text) > MAX_CONFIG_BYTES:
        raise InputError(
            f"it is over {MAX_CONFIG_BYTES // 2**20} MiB; give the model's config.json"
        )
    try:
        values = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {error.lineno}, column {error.colno}: this is not JSON ({error.msg}); "
            "give the model's config.json as it was released"
        ) from None
    except (ValueError, RecursionError):
        raise InputError("this is not JSON text; give the model's config.json") from None
    if not isinstance(values, dict):
        raise InputError(f"found {shown(values)}; a config.json holds one object with a model_type")
    return values


def _refuse_unread(config: Config) -> None:
    ignored = set(config.read)
    if config.values.get("use_sliding_window") is False:
        ignored.add("sliding_window")
    if config.values.get("use_mla") is False:
        ignored.add("kv_lora_rank")
    if config.values.get("layer_types") is not None:
        ignored.add("full_attention_interval")
    for key in _SHAPING_KEYS:
        if key not in ignored and config.values.get(key):
            raise config.error(
                key,
                f"found {shown(config.values[key])}, but what this does to the cache of "
                f"{config.model_type} is not known; remove the key if the model ignores it",
            )


def _refuse_other_spellings(config: Config) -> None:
    for key, spellings in _OTHER_SPELLINGS.items():
        if key in config.read and not any(name in config.values for name in config.names(key)):
            for name in spellings.split():
                if config.values.get(name) and name not in config.read:
                    own = config.names(key)[0]
                    raise config.error(name, f"{config.model_type} does not read this; give {own}")


def _refuse_encoders(config: Config) -> None:
    key = "use_bidirectional_attention"
    value = config.values.get(key)
    if value == "all" or (value is True and config.model_type == "gemma3_text"):
        raise config.error(key, f"{shown(value)} makes an encoder, which keeps no cache")
    if config.values.get("is_causal") is False:
        raise config.error("is_causal", "false makes an encoder, which keeps no cache")


def _stated_context(config: Config) -> int | None:
    names = [name for key in _CONTEXT_KEYS for name in config.names(key)]
    stated = [value for name in names if type(value := config.values.get(name)) is int]
    return next((value for value in stated if value > 0), None)


def _dimensions(config: Config, layers: list[Layer]) -> Dimensions | None:
    head_dim = next((layer.head_dim for layer in layers if layer.head_dim), None)
    heads = config.optional_size("num_attention_heads")
    if not head_dim or not heads:
        return None
    depth = sum(layer != NO_CACHE for layer in layers)
    return Dimensions(depth, config.size("hidden_size"), heads, head_dim)


def _notes(config: Config, name: str, layers: list[Layer]) -> list[str]:
    notes = list(dict.fromkeys(note for layer in layers for note in layer.notes))
    if config.assumed:
        assumed = ", ".join(f"{key} {value}" for key, value in config.assumed.items())
        notes.insert(
            0, f"Not in the config, so as {config.model_type} has them by default: {assumed}."
        )
    if name != config.model_type and config.prefix:
        notes.append("Only the text decoder counts. Images and sound take tokens of its context.")
    if any(config.values.get(key) for key in _PREDICTION_KEYS):
        notes.append(
            "Multi-token prediction layers are left out; an engine that uses them keeps more."
        )
    if "auto_map" in config.values:
        notes.append(
            f"The config names code of its own, which was not run: this is {config.model_type} "
            "as transformers defines it."
        )
    return notes


def from_config(config: str | bytes | Mapping[str, object]) -> Architecture:
    """From the content of a config.json, as text or parsed. Text is never taken as a path."""
    name, decoder = decoder_config(config if isinstance(config, Mapping) else parse_config(config))
    _refuse_encoders(decoder)
    layers = READERS[decoder.model_type](decoder)
    _refuse_unread(decoder)
    _refuse_other_spellings(decoder)
    notes = _notes(decoder, name, layers)
    return Architecture(
        name=name,
        layout=CacheLayout(layers=tuple(layer.slots for layer in layers)),
        pattern=in_words(layer.label for layer in layers),
        borrowed=CacheLayout(layers=tuple(layer.borrowed for layer in layers)),
        stated_context=_stated_context(decoder),
        dimensions=_dimensions(decoder, layers),
        notes=tuple(notes),
    )

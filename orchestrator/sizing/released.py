"""Describes a released model from the text of its config.json, without running any of its code."""

import json
from collections.abc import Mapping
from dataclasses import replace

from orchestrator.sizing.architecture import Architecture, Dimensions, from_layers
from orchestrator.sizing.config import Config, shown, whole
from orchestrator.sizing.families import READERS
from orchestrator.sizing.layers import NO_CACHE
from orchestrator.sizing.model_types import decoder_config
from orchestrator.sizing.unread_keys import misspelt_keys, refuse_unread_keys, unknown_cache_keys
from workers.errors import InputError
from workers.spec.layer_plan import LayerPlan

MAX_CONFIG_BYTES = 4 * 2**20

_PREDICTION_KEYS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"
_QUANTISED_CACHE_KEYS = "kv_cache_scheme", "kv_cache_quant_algo"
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


def _states_a_size(config: Config) -> bool:
    """Return whether the reader found anything but switches, which give no size."""
    return any(not isinstance(config.values.get(key), bool | None) for key in config.read)


def _refuse_only_defaults(config: Config, allow_bare: bool) -> None:
    """Refuse a config in which the reader found none of the sizes."""
    has_other_keys = bool(set(config.values) - config.read - {"model_type"})
    # transformers omits the defaults when it saves a text_config, as it did for LLaVA 1.5.
    is_terse_section = config.prefix and (
        has_other_keys or bool in map(type, config.values.values())
    )
    is_bare = not config.prefix and not has_other_keys
    if _states_a_size(config) or is_terse_section or (is_bare and allow_bare):
        return
    raise config.error(
        config.names("num_hidden_layers")[0],
        f"this key is missing, and so is every other size of {config.model_type}; give the "
        "model's config.json as it was released, in the format of transformers",
    )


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


def _dimensions(config: Config, layers: list[LayerPlan]) -> Dimensions | None:
    head_dim = next((layer.head_dim for layer in layers if layer.head_dim), None)
    heads = config.optional_size("num_attention_heads")
    if not head_dim or not heads:
        return None
    depth = sum(layer != NO_CACHE for layer in layers)
    return Dimensions(depth, config.size("hidden_size"), heads, head_dim)


def _with_query_heads(config: Config, layers: list[LayerPlan]) -> list[LayerPlan]:
    """Record the query heads of layers that have their own number. Only variants need them."""
    key = "num_attention_heads_per_layer"
    if isinstance(listed := config.get(key), list) and len(listed) >= len(layers):
        pairs = zip(layers, listed, strict=False)
        return [replace(layer, heads=whole(config.prefix + key, heads)) for layer, heads in pairs]
    heads = config.optional_size("swa_num_attention_heads")
    return [replace(layer, heads=heads) if heads and layer.window else layer for layer in layers]


def _notes(config: Config, name: str, layers: list[LayerPlan]) -> list[str]:
    notes = list(dict.fromkeys(note for layer in layers for note in layer.notes))
    if config.assumed:
        assumed = ", ".join(f"{key} {value}" for key, value in config.assumed.items())
        which = "These sizes are not in the config, so they are"
        if not _states_a_size(config):
            which = "The config states no size, so every size is one of"
        notes.insert(0, f"{which} the defaults of {config.model_type}: {assumed}.")
    misspelt = misspelt_keys(config)
    notes += [
        f"Warning: {shown(key)} is not read. If it means {meant}, correct it, since the figures "
        "are for a model without that key."
        for key, meant in misspelt.items()
    ]
    if unknown := [key for key in unknown_cache_keys(config) if key not in misspelt]:
        notes.append(f"These keys are not known, and might change the cache: {shown(unknown)}.")
    quantisation = config.values.get("quantization_config")
    if isinstance(quantisation, Mapping) and any(map(quantisation.get, _QUANTISED_CACHE_KEYS)):
        notes.append("The config asks for a quantised cache; choose its dtype to count that.")
    if name != config.model_type and config.prefix:
        notes.append(
            "Only the text decoder is counted. Images and sound use tokens of its context."
        )
    if any(config.values.get(key) for key in _PREDICTION_KEYS):
        notes.append(
            "Multi-token prediction layers are left out; an engine that uses them keeps more."
        )
    if "auto_map" in config.values:
        notes.append(
            "The config names custom code, which was not run. The figures are for "
            f"{config.model_type} as transformers defines it."
        )
    return notes


def read_architecture(
    values: Mapping[str, object], allow_bare: bool
) -> tuple[Architecture, Config]:
    """Describe a model, and return the config of its decoder too."""
    name, decoder = decoder_config(values)
    _refuse_encoders(decoder)
    layers = _with_query_heads(decoder, READERS[decoder.model_type](decoder))
    dimensions = _dimensions(decoder, layers)
    refuse_unread_keys(decoder, values, layers)
    _refuse_only_defaults(decoder, allow_bare)
    notes = _notes(decoder, name, layers)
    model = from_layers(name, layers, _stated_context(decoder), dimensions, notes)
    return replace(model, model_type=decoder.model_type), decoder


def from_config(
    config: str | bytes | Mapping[str, object], *, allow_bare: bool = True
) -> Architecture:
    """Describe a model from the content of its config.json. Text is never taken as a path.

    With `allow_bare`, a config that holds only a `model_type` stands for that type's defaults.
    """
    values = config if isinstance(config, Mapping) else parse_config(config)
    return read_architecture(values, allow_bare)[0]

"""Checks the keys that a reader did not use, so that none that changes the size is ignored."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches

from orchestrator.sizing.config import Config, shown
from workers.errors import InputError
from workers.spec.layer_plan import LayerPlan

# Each size, and the other names that model families and inference engines give it.
_SPELLINGS = {
    "num_hidden_layers": "n_layer num_layers layers num_blocks block_count decoder_layers depth",
    "hidden_size": "n_embd n_embed d_model dim model_dim embed_dim embedding_length width",
    "num_attention_heads": "n_head num_heads heads attention_heads num_query_heads head_count",
    "num_key_value_heads": """
        n_kv_heads num_kv_heads kv_heads kv_n_heads n_head_kv head_count_kv key_value_heads
        num_query_groups num_attention_groups num_kv_groups multi_query_group_num n_local_heads
        num_key_value_attention_heads num_key_heads num_value_heads num_k_heads num_v_heads
    """,
    "head_dim": """
        kv_channels attention_head_dim head_size attention_head_size d_head dim_head d_kv
        size_per_head hidden_size_per_head qk_head_dim k_head_dim key_head_dim kv_head_dim
        key_length
    """,
    "v_head_dim": "value_head_dim value_length",
    "sliding_window": """
        sliding_window_size window_size window attention_window attention_window_size
        local_attention_window interleaved_sliding_window
    """,
    "state_size": "d_state ssm_state_size mamba_d_state mamba_state_dim",
    "conv_kernel": "d_conv conv_kernel_size mamba_d_conv linear_conv_kernel_dim",
    "n_groups": "ngroups mamba_n_groups mamba_num_groups",
}
# These keys say which layers are of which kind, so `layer_types` makes them redundant.
_PATTERN_KEYS = """
    attention_layers attention_types attn_layer_indices attn_layer_period attn_type_list
    block_types full_attention_interval full_attn_idxs global_attn_every_n_layers global_attn_idx
    hybrid_layer_pattern hybrid_override_pattern layers_block_type sliding_window_pattern
""".split()
_LATENT_KEYS = "kv_lora_rank qk_nope_head_dim qk_rope_head_dim".split()
_STATE_DTYPE_KEYS = "mamba_ssm_cache_dtype", "mamba_ssm_dtype"
# These change the cache without leaving a trace in any other key.
_DIRECT_KEYS = {"add_cross_attention", "is_encoder_decoder", "per_layer_config", *_STATE_DTYPE_KEYS}
# These keys change the structure of the cache in the model types that have them.
_STRUCTURE_KEYS = """
    add_cross_attention attention_chunk_size attention_k_eq_v block_configs cla_share_factor
    compress_ratios cross_attention_layers global_head_dim index_head_dim index_topk index_topk_freq
    index_topk_pattern indexer_types is_encoder_decoder kv_reuse_group kv_sharing_modes
    kv_source_layers layer_types linear_attn_config loop_num n_recurrent_loops
    num_global_key_value_heads num_key_value_heads_per_layer num_kv_shared_layers num_loops
    num_memory_tokens per_layer_config sparse_attention_config swa_head_dim swa_num_key_value_heads
    swa_v_head_dim total_ut_steps use_cla use_mla
""".split()
# When one of these switches is false, the keys beside it have no effect.
_SWITCHES = {
    "use_sliding_window": ["sliding_window", "sliding_window_size", *_PATTERN_KEYS],
    "use_mla": [*_LATENT_KEYS, "v_head_dim"],
    "use_cla": ["cla_share_factor"],
    "multi_query_attention": ["multi_query_group_num"],
}
# A section with such a name describes another part than the text decoder.
_OTHER_PART = re.compile("vis|image|video|audio|speech|vq|encoder|draft|mtp|project|quant|ffn|moe")
_MAY_CHANGE_CACHE = re.compile(
    r"(?!.*(bias|rope|nope|norm|scale))(.*_)?(kv|key_value|sliding|swa|mla)(_|$)"
)
_MAX_NESTING = 8


def _normalised(key: object) -> str:
    """Return the key without letter case, separators, a plural or a prefix such as `llama.`."""
    return re.sub(r"[\W_]|(?<=head)s|(?<=layer)s", "", str(key).rpartition(".")[2].lower())


_SIZE_OF = {
    _normalised(name): size for size, names in _SPELLINGS.items() for name in [size, *names.split()]
}


def _unread(config: Config) -> dict[str, object]:
    """Return the keys that are set, that the reader did not use, and that no switch turns off."""
    skipped = set(config.read)
    for switch, keys in _SWITCHES.items():
        if config.values.get(switch) is False:
            skipped.update(keys)
    if any(config.values.get(name) is not None for name in config.names("layer_types")):
        skipped.update(_PATTERN_KEYS)
    return {key: value for key, value in config.values.items() if value and key not in skipped}


def _nested(values: Mapping[str, object], path: str) -> Iterator[tuple[str, object]]:
    """Yield every value that is set inside the sections of `values`, with its path."""
    for key, section in values.items():
        if _OTHER_PART.search(str(key)) or path.count(".") + path.count("[") > _MAX_NESTING:
            continue
        if isinstance(section, list):
            yield from _nested({f"{key}[{i}]": item for i, item in enumerate(section)}, path)
        elif isinstance(section, Mapping):
            yield from ((f"{path}{key}.{name}", value) for name, value in section.items() if value)
            yield from _nested(section, f"{path}{key}.")


def _sizes_used(config: Config, layers: Sequence[LayerPlan]) -> dict[str, list[object]]:
    """Return the values that were used for each size. A size that plays no part is left out."""
    used: dict[str, list[object]] = {}
    for key in sorted(config.read):
        if (size := _SIZE_OF.get(_normalised(key))) and (value := config.get(key)):
            used.setdefault(size, []).append(value)
    used.setdefault("num_hidden_layers", []).append(len(layers))
    slots = [slot for layer in layers for slot in layer.slots]
    if keys := [slot for slot in slots if slot.name == "key"]:
        used["num_key_value_heads"] = [slot.heads for slot in keys]
        used["head_dim"] = [slot.width for slot in keys]
        used["v_head_dim"] = [slot.width for slot in slots if slot.name == "value"]
    else:
        used.pop("head_dim", None)
    used.setdefault("sliding_window", []).extend(s.limit for s in slots if s.growth == "window")
    return used


def _refuse_other_sizes(
    config: Config, outer: Mapping[str, object], layers: Sequence[LayerPlan]
) -> None:
    """Refuse a size under another name or in another section, unless it is the one we used."""
    unread, used = _unread(config), _sizes_used(config, layers)
    stated = {_SIZE_OF.get(_normalised(key)) for key in config.read if config.values.get(key)}
    elsewhere = list(_nested(unread, config.prefix))
    if config.prefix:
        # A window outside the decoder's section is that of an encoder for sound or images.
        elsewhere += [(k, v) for k, v in outer.items() if type(v) is int and "window" not in k]
    candidates = [(f"{config.prefix}{key}", value) for key, value in unread.items()]
    # Another section may describe another part, so it counts only for sizes that are not stated.
    candidates += [pair for pair in elsewhere if _SIZE_OF.get(_normalised(pair[0])) not in stated]
    for path, value in candidates:
        size = _SIZE_OF.get(_normalised(path))
        if size not in used or value in used[size] or isinstance(value, Mapping):
            continue
        if size == "sliding_window" and value == -1:  # Several engines write this for no window.
            continue
        own = config.prefix + config.names(size)[0]
        way_out = f"write it as {own}, or remove it" if size in config.read else "remove it"
        assumed = f"{size} {shown(used[size][0])}" if used[size] else f"no {size}"
        raise InputError(
            f"{path}: found {shown(value)}, but {config.model_type} does not read this key and "
            f"would be sized with {assumed}; {way_out} if the model ignores it"
        )


def _refuse_other_structure(config: Config, layers: Sequence[LayerPlan]) -> None:
    unread, slots = _unread(config), [slot for layer in layers for slot in layer.slots]
    refused = [*_STRUCTURE_KEYS, *_PATTERN_KEYS]
    if all(slot.name != "latent" for slot in slots):
        refused += _LATENT_KEYS
    if any(slot.name == "key" and slot.heads > 1 for slot in slots):
        refused.append("multi_query")
        if not config.values.get("multi_query_group_num"):
            refused.append("multi_query_attention")
    flags = unread.get("attn_type_list")
    if isinstance(flags, list) and all(flag == 1 for flag in flags):  # A 1 marks full attention.
        refused.remove("attn_type_list")
    if type(period := unread.get("sliding_window_pattern")) is int and all(
        bool(layer.window) == bool(n % period) for n, layer in enumerate(layers, 1)
    ):
        refused.remove("sliding_window_pattern")
    # Recurrent state is counted in float32.
    refused += [key for key in _STATE_DTYPE_KEYS if unread.get(key) != "float32"]
    if config.values.get("use_sliding_window") is False and "use_sliding_window" not in config.read:
        unread |= {"use_sliding_window": False}
        refused += ["use_sliding_window" for slot in slots if slot.growth == "window"]
    for key in refused:
        # A reader skips a key of its own type only where it has no effect.
        if key in unread and (key not in config.own or key in _DIRECT_KEYS):
            raise config.error(
                key,
                f"found {shown(unread[key])}, but what this does to the cache of "
                f"{config.model_type} is not known; remove the key if the model ignores it",
            )


def refuse_unread_keys(
    config: Config, outer: Mapping[str, object], layers: Sequence[LayerPlan]
) -> None:
    """Raise `InputError` if the decoder's `config` describes another cache than `layers`.

    `outer` is the whole file, which in a multimodal model holds the decoder's config as a section.
    """
    # These have had their effect on the keys that transformers derived from them.
    derived_from = {*_STRUCTURE_KEYS, *_PATTERN_KEYS, *_SWITCHES} - _DIRECT_KEYS
    config.read.update(derived_from.intersection(config.own))
    _refuse_other_structure(config, layers)
    _refuse_other_sizes(config, outer, layers)


def unknown_cache_keys(config: Config) -> list[str]:
    """Return the unread keys that we have never seen, but whose names suggest the cache."""
    known = {*_STRUCTURE_KEYS, *_PATTERN_KEYS, *_LATENT_KEYS, *_SWITCHES, *config.own}
    return [
        key
        for key in map(str, _unread(config))
        if _MAY_CHANGE_CACHE.match(key)
        and key.lstrip("_") not in known
        and _normalised(key) not in _SIZE_OF
    ]


def misspelt_keys(config: Config) -> dict[str, str]:
    """Map each unknown key that is spelt nearly as a missing one to that key."""
    stated = {_SIZE_OF.get(name, name) for name in map(_normalised, config.read & {*config.values})}
    meant = {_normalised(key): key for key in sorted(config.read)} | _SIZE_OF
    known = {*config.read, *_STRUCTURE_KEYS, *_PATTERN_KEYS, *_LATENT_KEYS, *_SWITCHES, *config.own}
    missing = [n for n in meant if _SIZE_OF.get(n, n) not in stated and meant[n] in config.read]
    found = {}
    for key in config.values:
        if key not in known and (name := _normalised(key)) not in _SIZE_OF:
            as_long = [each for each in missing if abs(len(each) - len(name)) <= 2]
            for near in get_close_matches(name, as_long, n=1, cutoff=0.85):
                found[str(key)] = config.names(meant[near])[0]
    return found

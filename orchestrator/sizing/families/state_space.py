"""Mamba, Mamba-2 and Griffin's recurrence, alone or among attention layers."""

from orchestrator.sizing.config import Config
from orchestrator.sizing.families.softmax import full, window
from orchestrator.sizing.families.stacks import (
    FULL,
    HYBRID,
    LINEAR,
    SLIDING,
    Builder,
    Reader,
    named,
    require_kept,
    stack,
)
from orchestrator.sizing.layers import NO_CACHE, convolution, mamba2, recurrent
from workers.spec.layer_plan import LayerPlan


def _expanded(config: Config, key: str = "mamba_expand") -> int:
    return config.size(key) * config.size("hidden_size")


def _mamba(channels: int, state_dim: int, kernel: int) -> LayerPlan:
    return recurrent("mamba", 1, state_dim, channels, convolution(channels, kernel))


def _pure_mamba(config: Config) -> LayerPlan:
    """Prefer a stated `intermediate_size`, because in Falcon Mamba `expand` does not match it."""
    stated = config.values.get("intermediate_size")
    channels = config.size("intermediate_size") if stated else _expanded(config, "expand")
    return _mamba(channels, config.size("state_size"), config.size("conv_kernel"))


def _jamba(config: Config) -> LayerPlan:
    return _mamba(_expanded(config), config.size("mamba_d_state"), config.size("mamba_d_conv"))


def _mamba2(config: Config, keys: str, channels: int | None = None) -> LayerPlan:
    """`keys` names the heads, their width, the groups, the state's size and the kernel's."""
    heads, width, *others = map(config.size, keys.split())
    if channels not in (None, heads * width):
        raise config.error(
            keys.split()[1],
            f"the heads have {heads * width} channels, but the layer {channels}; make them agree",
        )
    return mamba2(heads, width, *others)


def _pure_mamba2(config: Config) -> LayerPlan:
    keys = "num_heads head_dim n_groups state_size conv_kernel"
    return _mamba2(config, keys, _expanded(config, "expand"))


def _bamba(config: Config) -> LayerPlan:
    channels = config.optional_size("mamba_d_ssm") if "mamba_d_ssm" in config.own else None
    keys = "mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state mamba_d_conv"
    return _mamba2(config, keys, channels or _expanded(config))


def _zamba2(config: Config) -> LayerPlan:
    keys = "n_mamba_heads mamba_headdim mamba_ngroups mamba_d_state mamba_d_conv"
    return _mamba2(config, keys, _expanded(config))


def _beside_attention(mixer: Builder) -> Reader:
    return stack({LINEAR: mixer, HYBRID: lambda own: full(own) + mixer(own)})


def _nemotron_h(config: Config) -> list[LayerPlan]:
    """The pattern gives the depth, and a feed-forward block is a layer of its own."""
    if not any(map(config.values.get, ["hybrid_override_pattern", *config.names("layer_types")])):
        raise config.error("hybrid_override_pattern", "give it, or layers_block_type")
    require_kept(config, "num_hidden_layers")
    keys = "mamba_num_heads mamba_head_dim n_groups ssm_state_size conv_kernel"
    empty = dict.fromkeys(["moe", "mlp"], lambda _: NO_CACHE)
    return stack({FULL: full, LINEAR: lambda own: _mamba2(own, keys), **empty})(config)


def _rg_lru(config: Config) -> LayerPlan:
    width = config.size("lru_width")
    return recurrent("rg-lru", 1, 1, width, convolution(width, config.size("conv1d_width")))


def _recurrent_gemma(config: Config) -> list[LayerPlan]:
    blocks = config.get("block_types")
    for block in blocks if isinstance(blocks, list) else [blocks]:
        config.choice("block_types", block, ["recurrent", "attention"])
    return stack({SLIDING: window, LINEAR: _rg_lru})(config)


READERS: dict[str, Reader] = {
    **named("mamba falcon_mamba", stack({LINEAR: _pure_mamba})),
    **named("bamba granitemoehybrid", stack({FULL: full, LINEAR: _bamba})),
    "falcon_h1": _beside_attention(_bamba),
    "jamba": stack({FULL: full, LINEAR: _jamba}),
    "mamba2": stack({LINEAR: _pure_mamba2}),
    "nemotron_h": _nemotron_h,
    "recurrent_gemma": _recurrent_gemma,
    "zamba": _beside_attention(_jamba),
    "zamba2": _beside_attention(_zamba2),
}

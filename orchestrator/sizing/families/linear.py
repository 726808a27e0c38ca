"""Hybrids of attention with DeltaNet, KDA, lightning attention or short convolutions."""

from orchestrator.sizing.config import Config
from orchestrator.sizing.families.latent import mla
from orchestrator.sizing.families.softmax import full, grouped, head_dim, window
from orchestrator.sizing.families.stacks import (
    FULL,
    HYBRID,
    HYBRID_SLIDING,
    LINEAR,
    MAX_LOOPS,
    SLIDING,
    Reader,
    flagged,
    named,
    stack,
)
from orchestrator.sizing.layers import attention, convolution, recurrent
from workers.spec.layer_plan import LayerPlan


def _deltanet(config: Config) -> LayerPlan:
    key_heads, key_dim = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    heads, value_dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    channels = 2 * key_heads * key_dim + heads * value_dim
    conv = convolution(channels, config.size("linear_conv_kernel_dim"))
    return recurrent("gated-deltanet", heads, key_dim, value_dim, conv)


def _kda(config: Config) -> LayerPlan:
    heads, width = config.size("linear_num_heads"), config.size("linear_head_dim")
    conv = convolution(3 * heads * width, config.size("linear_conv_kernel_dim"))
    return recurrent("kda", heads, width, width, conv)


def _kimi(config: Config) -> list[LayerPlan]:
    """Kimi's lists count the layers from 1. transformers overlooks some mistakes in them."""
    settings, depth = config.section("linear_attn_config"), config.depth()
    lists = [settings.get(key) for key in ("full_attn_layers", "kda_layers")]
    numbers = [str(number) for each in lists if isinstance(each, list) for number in each]
    is_whole = None not in lists and sorted(numbers) == sorted(map(str, range(1, depth + 1)))
    if any(lists) and not is_whole:
        raise settings.error(
            "kda_layers", f"with full_attn_layers, it must name each layer from 1 to {depth} once"
        )
    return stack({FULL: mla, LINEAR: _kda})(config)


def _bailing(config: Config) -> list[LayerPlan]:
    if config.get("group_norm_size") and "short_conv_kernel_size" not in config.values:
        raise config.error(
            "group_norm_size",
            "without short_conv_kernel_size this marks lightning attention, but bailing_hybrid "
            "is known only with KDA layers",
        )
    return stack({FULL: mla, LINEAR: _kda})(config)


def _lightning(config: Config) -> LayerPlan:
    width = head_dim(config)
    return recurrent("lightning", config.size("num_attention_heads"), width, width)


def _short_conv(config: Config) -> LayerPlan:
    return convolution(config.size("hidden_size"), config.size("conv_L_cache"))


def _inkling(config: Config) -> list[LayerPlan]:
    """Every layer convolves its keys, its values, and the outputs of its two blocks."""

    def layer(heads: int, width: int, window: int | None = None) -> LayerPlan:
        channels = 2 * heads * width + 2 * config.size("hidden_size")
        conv = convolution(channels, config.size("conv_kernel_size"))
        return attention(heads, width, window) + conv

    local = layer(*map(config.size, ("swa_num_key_value_heads", "swa_head_dim", "sliding_window")))
    return stack({HYBRID: lambda own: layer(*grouped(own)), HYBRID_SLIDING: lambda _: local})(
        config
    )


def _inkling_loop(config: Config) -> list[LayerPlan]:
    """Each pass through the middle layers has its own cache."""
    layers = _inkling(config)
    end = config.size("loop_layer_index_end", most=len(layers))
    start = config.size("loop_layer_index_start", least=0, most=end - 1)
    return layers + layers[start:end] * (config.size("loop_num_passes", most=MAX_LOOPS) - 1)


def _zaya(config: Config) -> list[LayerPlan]:
    """Zaya convolves queries and keys twice, and delays half of each value by one token."""
    heads, width = grouped(config)
    channels = (config.size("num_attention_heads") + heads) * width
    conv = convolution(channels, config.size("cca_time0") + config.size("cca_time1") - 1)
    state = LayerPlan("conv", conv.slots + convolution(heads * width // 2, 2).slots)
    return [layer + state for layer in stack({HYBRID: full, HYBRID_SLIDING: window})(config)]


_DELTANET = "olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next"

READERS: dict[str, Reader] = {
    **named(_DELTANET, stack({FULL: full, LINEAR: _deltanet})),
    **named("inkling_text inkling2_text", _inkling),
    **named("lfm2 lfm2_moe", stack({FULL: full, "conv": _short_conv})),
    "bailing_hybrid": _bailing,
    "inkling2_loop_text": _inkling_loop,
    "kimi_linear": _kimi,
    "lara_mini": stack({FULL: full, SLIDING: window, LINEAR: _deltanet}),
    "lfm3": stack({FULL: full, SLIDING: window, "conv": _short_conv}),
    "minimax": flagged("attn_type_list", (LINEAR, FULL), stack({FULL: full, LINEAR: _lightning})),
    "zaya": _zaya,
}

"""Model types with latent attention (MLA) in every layer, dense or sparse."""

from orchestrator.sizing.config import Config
from orchestrator.sizing.families.stacks import (
    FULL,
    INDEXED,
    SLIDING,
    Reader,
    named,
    require_kept,
    shared,
    stack,
)
from orchestrator.sizing.layers import index, latent
from workers.spec.layer_plan import LayerPlan


def mla(config: Config, window: int | None = None, reads: int | None = None) -> LayerPlan:
    if not config.flag("use_mla", True):
        raise config.error("use_mla", f"{config.model_type} is known only with latent attention")
    rank, rope_dim = config.size("kv_lora_rank"), config.size("qk_rope_head_dim", least=0)
    return latent(rank, rope_dim, config.size("qk_nope_head_dim"), window, reads)


def _selected(config: Config) -> LayerPlan:
    return mla(config, reads=config.size("index_topk"))


def _indexed(config: Config) -> LayerPlan:
    return _selected(config) + index(config.size("index_head_dim"))


def _longcat(config: Config) -> list[LayerPlan]:
    """In LongCat, each of the `num_layers` blocks has two attention layers."""
    require_kept(config, "num_layers")
    require_kept(config, "num_hidden_layers")
    return stack({FULL: mla})(config)


def _mistral_selected(config: Config) -> list[LayerPlan]:
    """Layers without RoPE have no rotary key. In `no_rope_layers`, a 1 marks a layer with RoPE."""
    layers = stack({INDEXED: _selected})(config)
    bare = _selected(config.overridden({"qk_rope_head_dim": 0}))
    pairs = zip(layers, config.numbers("no_rope_layers", 1), strict=True)
    return shared(config, [layer if has_rope else bare for layer, has_rope in pairs])


def _sharing_indexers(latents: Reader) -> Reader:
    """Only some layers have an indexer, and the others reuse its selection."""

    def read(config: Config) -> list[LayerPlan]:
        keys = index(config.size("index_head_dim"))
        pairs = zip(
            latents(config), config.choices("indexer_types", ["full", "shared"]), strict=True
        )
        return [layer + keys if kind == "full" else layer for layer, kind in pairs]

    return read


_DENSE = "axk1 deepseek_v2 deepseek_v3 glm4_moe_lite minicpm3 mistral4 sarvam_mla youtu"
_DOTS3_VARYING = """
    head_dim kv_lora_rank num_attention_heads num_key_value_heads q_lora_rank qk_nope_head_dim
    qk_rope_head_dim v_head_dim
"""

READERS: dict[str, Reader] = {
    **named(_DENSE, stack({FULL: mla})),
    **named("axk2 deepseek_v32", stack({INDEXED: _indexed})),
    **named("glm_moe_dsa hy_v4 hy_v4_vl_text", _sharing_indexers(stack({INDEXED: _selected}))),
    "dots3_note_text": stack(
        {FULL: mla, INDEXED: _indexed, SLIDING: lambda own: mla(own, own.size("sliding_window"))},
        _DOTS3_VARYING.split(),
    ),
    "longcat_flash": _longcat,
    "mistral_large4_text": _sharing_indexers(_mistral_selected),
}

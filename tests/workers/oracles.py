"""Our weights in `transformers`' modules. Each function returns one from tokens to logits."""

import copy

import torch
import transformers
from torch import nn


class _Logits:
    def __init__(self, module):
        self.module = module

    def __call__(self, tokens):
        return self.module(tokens, use_cache=False).logits


def _parts(projections):
    return projections.named(projections.weight)


def _halves(rows, head_dim, rotated=None):
    """We rotate adjacent pairs; Llama pairs dimension i with i + half. Reorder each head's rows."""
    rotated = head_dim if rotated is None else rotated
    order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, head_dim)]
    return rows.unflatten(0, (-1, head_dim))[:, order].flatten(0, 1)


def _by_head(heads, *matrices):
    """Rows that `transformers` keeps side by side within each head."""
    return torch.cat([m.unflatten(0, (heads, -1)) for m in matrices], dim=1).flatten(0, 1)


def _llama_like(model, config_class, model_class, mixer_weights, norm_offset=0, **config):
    shape = model.spec.shape
    config = config_class(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=shape.ffn,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        rms_norm_eps=1e-6,
        attn_implementation="eager",
        **config,
    )
    weights = {
        "model.embed_tokens.weight": model.embedding.weight,
        "lm_head.weight": model.embedding.weight,
        "model.norm.weight": model.norm.weight - norm_offset,
    }
    for index, block in enumerate(model.blocks):
        layer = mixer_weights(block.mixer) | {
            "input_layernorm.weight": block.mixer_norm.weight - norm_offset,
            "post_attention_layernorm.weight": block.ffn_norm.weight - norm_offset,
            "mlp.gate_proj.weight": _parts(block.ffn.project)["gate"],
            "mlp.up_proj.weight": _parts(block.ffn.project)["up"],
            "mlp.down_proj.weight": block.ffn.down.weight,
        }
        weights |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    oracle = model_class(config).eval()
    oracle.load_state_dict(weights)
    return _Logits(oracle)


def _softmax_weights(mixer):
    parts = _parts(mixer.project)
    return {
        "self_attn.q_proj.weight": _halves(parts["query"], mixer.head_dim, mixer.rope_width),
        "self_attn.k_proj.weight": _halves(parts["key"], mixer.head_dim, mixer.rope_width),
        "self_attn.v_proj.weight": parts["value"],
        "self_attn.o_proj.weight": mixer.out.weight,
    }


def _heads(model):
    shape, last = model.spec.shape, model.spec.mixers[-1]
    kv_heads = getattr(last, "kv_heads", None) or shape.heads
    return {"num_key_value_heads": kv_heads, "head_dim": shape.head_dim}


def llama(model):
    classes = transformers.LlamaConfig, transformers.LlamaForCausalLM
    return _llama_like(model, *classes, _softmax_weights, **_heads(model))


def ministral(model):
    types = ["sliding_attention" if m.window else "full_attention" for m in model.spec.mixers]
    classes = transformers.MinistralConfig, transformers.MinistralForCausalLM
    window = model.spec.mixers[0].window
    return _llama_like(
        model, *classes, _softmax_weights, layer_types=types, sliding_window=window, **_heads(model)
    )


def qwen3_5(model):
    shape = model.spec.shape

    def weights(mixer):
        parts = _parts(mixer.project)
        if "qkv" in parts:
            own = {
                "in_proj_qkv.weight": parts["qkv"],
                "in_proj_z.weight": parts["gate"],
                "in_proj_a.weight": parts["decay"],
                "in_proj_b.weight": parts["beta"],
                "conv1d.weight": mixer.conv.weight.T[:, None],
                "dt_bias": mixer.decay.bias,
                "A_log": mixer.decay.log_rate,
                "norm.weight": mixer.norm.weight,
                "out_proj.weight": mixer.out.weight,
            }
            return {f"linear_attn.{name}": value for name, value in own.items()}
        own, quarter = _softmax_weights(mixer), shape.head_dim // 4
        return own | {
            "self_attn.q_proj.weight": _by_head(
                shape.heads, own["self_attn.q_proj.weight"], parts["gate"]
            ),
            "self_attn.q_norm.weight": _halves(
                mixer.norms["query"].weight, shape.head_dim, quarter
            ),
            "self_attn.k_norm.weight": _halves(mixer.norms["key"].weight, shape.head_dim, quarter),
        }

    return _llama_like(
        model,
        transformers.Qwen3_5TextConfig,
        transformers.Qwen3_5ForCausalLM,
        weights,
        norm_offset=1,
        layer_types=[
            "full_attention" if m.kind == "attention" else "linear_attention"
            for m in model.spec.mixers
        ],
        linear_key_head_dim=shape.head_dim,
        linear_value_head_dim=shape.head_dim,
        linear_num_key_heads=shape.heads,
        linear_num_value_heads=shape.heads,
        **_heads(model),
    )


def deepseek(model):
    shape, spec = model.spec.shape, model.spec.mixers[0]

    def weights(mixer):
        parts, up = _parts(mixer.project), _parts(mixer.up)
        queries = _parts(mixer.query_up) if spec.query_rank else parts
        query = _by_head(shape.heads, queries["query"], queries["query_rope"])
        own = {
            "q_b_proj.weight" if spec.query_rank else "q_proj.weight": query,
            "kv_a_proj_with_mqa.weight": torch.cat((parts["latent"], parts["key_rope"])),
            "kv_a_layernorm.weight": mixer.latent_norm.weight,
            "kv_b_proj.weight": _by_head(shape.heads, up["key"], up["value"]),
            "o_proj.weight": mixer.out.weight,
        }
        if spec.query_rank:
            own["q_a_proj.weight"] = parts["query_latent"]
            own["q_a_layernorm.weight"] = mixer.query_norm.weight
        if spec.kind == "dsa":
            indexer, sizes = mixer.indexer, (spec.index_dim, spec.rope_dim)
            own["indexer.wq_b.weight"] = _halves(indexer.query.weight, *sizes)
            own["indexer.wk.weight"] = _halves(_parts(indexer.project)["key"], *sizes)
            own["indexer.k_norm.weight"] = _halves(indexer.norm.weight, *sizes)
            own["indexer.k_norm.bias"] = _halves(indexer.norm.bias, *sizes)
            own["indexer.weights_proj.weight"] = _parts(indexer.project)["weights"]
        return {f"self_attn.{name}": value for name, value in own.items()}

    classes, index = (transformers.DeepseekV3Config, transformers.DeepseekV3ForCausalLM), {}
    if spec.kind == "dsa":
        classes = transformers.DeepseekV32Config, transformers.DeepseekV32ForCausalLM
        index = {
            "index_topk": spec.top_k,
            "index_head_dim": spec.index_dim,
            "index_n_heads": spec.index_heads,
        }
    return _llama_like(
        model,
        *classes,
        weights,
        num_key_value_heads=shape.heads,
        kv_lora_rank=spec.latent,
        q_lora_rank=spec.query_rank,
        qk_rope_head_dim=spec.rope_dim,
        qk_nope_head_dim=shape.head_dim,
        v_head_dim=shape.head_dim,
        first_k_dense_replace=shape.layers,
        **index,
    )


def gpt2(model):
    """A shared projection is copied into each of its roles, and shared heads are repeated."""
    shape = model.spec.shape

    def joined(project, tensor):
        parts = project.named(tensor)
        roles = (parts.get(name, parts["key"]) for name in ("query", "key", "value"))
        heads = (x.unflatten(0, (-1, shape.head_dim)) for x in roles)
        return torch.cat([x.repeat_interleave(shape.heads // len(x), 0) for x in heads]).flatten(
            0, 1
        )

    config = transformers.GPT2Config(
        vocab_size=shape.vocab,
        n_positions=shape.context,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        n_inner=shape.ffn,
        bos_token_id=0,
        eos_token_id=0,
    )
    weights = {"wte.weight": model.embedding.weight, "wpe.weight": model.position_table.weight}
    weights |= {"ln_f.weight": model.norm.weight, "ln_f.bias": model.norm.bias}
    for index, block in enumerate(model.blocks):
        project = block.mixer.project
        weights[f"h.{index}.attn.c_attn.weight"] = joined(project, project.weight).T
        weights[f"h.{index}.attn.c_attn.bias"] = joined(project, project.bias)
        modules = {"ln_1": block.mixer_norm, "ln_2": block.ffn_norm, "attn.c_proj": block.mixer.out}
        for name, module in (
            modules | {"mlp.c_fc": block.ffn.project, "mlp.c_proj": block.ffn.down}
        ).items():
            weights[f"h.{index}.{name}.weight"] = module.weight.t()
            weights[f"h.{index}.{name}.bias"] = module.bias
    oracle = transformers.GPT2LMHeadModel(config).eval()
    oracle.transformer.load_state_dict(weights)
    return _Logits(oracle)


class _Borrowed(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, step):
        return self.function(x)


def with_mixers(model, replacement):
    """Our model, with `replacement(mixer, layer)`, a function of x, in each mixer's place."""
    twin = copy.deepcopy(model)
    for layer, block in enumerate(twin.blocks):
        block.mixer = _Borrowed(replacement(block.mixer, layer))
    return twin


def _loaded(module, weights, **arguments):
    module.load_state_dict(weights, strict=False)
    assert set(weights) == set(dict(module.named_parameters()))

    def call(x):
        out = module.eval()(x, **arguments)
        return out[0] if isinstance(out, tuple) else out

    return call


def kimi_linear(model):
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

    shape = model.spec.shape
    config = transformers.KimiLinearConfig(
        hidden_size=shape.width,
        linear_head_dim=shape.head_dim,
        linear_num_heads=shape.heads,
        rms_norm_eps=1e-6,
    )

    def replacement(mixer, layer):
        parts = _parts(mixer.project)
        weights = {f"{n}_proj.weight": w for n, w in zip("qkv", parts["qkv"].chunk(3), strict=True)}
        weights |= {
            "conv1d.weight": mixer.conv.weight.T[:, None],
            "forget_gate.f_a_proj.weight": parts["decay"],
            "forget_gate.f_b_proj.weight": mixer.decay_up.weight,
            "forget_gate.dt_bias": mixer.decay.bias,
            "forget_gate.A_log": mixer.decay.log_rate.view(1, 1, -1, 1),
            "b_proj.weight": parts["beta"],
            "g_a_proj.weight": parts["gate"],
            "g_b_proj.weight": mixer.gate_up.weight,
            "o_norm.weight": mixer.norm.weight,
            "o_proj.weight": mixer.out.weight,
        }
        return _loaded(KimiLinearDeltaAttention(config, layer), weights)

    return with_mixers(model, replacement)


def minimax(model):
    from transformers.models.minimax.modeling_minimax import MiniMaxLightningAttention

    shape = model.spec.shape
    config = transformers.MiniMaxConfig(
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        head_dim=shape.head_dim,
        block_size=24,
    )

    def replacement(mixer, layer):
        parts = _parts(mixer.project)
        weights = {
            "qkv_proj.weight": _by_head(shape.heads, parts["query"], parts["key"], parts["value"]),
            "output_gate.weight": parts["gate"],
            "norm.weight": mixer.norm.weight,
            "out_proj.weight": mixer.out.weight,
        }
        module = MiniMaxLightningAttention(config, layer)
        return _loaded(module, weights, position_embeddings=None, attention_mask=None)

    return with_mixers(model, replacement)


def nemotron_h(model):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer

    shape, spec = model.spec.shape, model.spec.mixers[0]
    config = transformers.NemotronHConfig(
        hidden_size=shape.width,
        mamba_num_heads=shape.heads * spec.expand,
        mamba_head_dim=shape.head_dim,
        ssm_state_size=spec.state_dim,
        n_groups=spec.groups,
        chunk_size=24,
        layer_norm_epsilon=1e-6,
    )

    def replacement(mixer, layer):
        weights = {
            "in_proj.weight": mixer.project.weight,
            "conv1d.weight": mixer.conv.weight.T[:, None],
            "conv1d.bias": mixer.conv.bias,
            "dt_bias": mixer.decay.bias,
            "A_log": mixer.decay.log_rate,
            "D": mixer.skip,
            "norm.weight": mixer.gain,
            "out_proj.weight": mixer.out.weight,
        }
        return _loaded(NemotronHMamba2Mixer(config, layer), weights)

    return with_mixers(model, replacement)

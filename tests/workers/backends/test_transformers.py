"""Any causal model of `transformers` scores as released, and under every format and window."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from orchestrator.sizing import from_config
from tests.released_models import make_model
from tests.workers.backends.families import (
    TOKENS,
    assert_close,
    built,
    changed,
    check_family,
    eager,
    scored,
    tiny_config,
    tiny_model,
    under,
)
from tests.workers.released.test_loading import opened
from workers.backends.loading import released_backend
from workers.backends.tracing import find_layers
from workers.backends.transformers import PASS_TOKENS, TransformersBackend
from workers.cache.formats import format_named
from workers.errors import InputError
from workers.kernels.torch_internals import TorchDispatchMode

FAMILIES = """
    gpt_neox granitemoe gemma3_text gpt_oss qwen3_moe qwen3_next lfm2 deepseek_v3 deepseek_v32
    gemma2 gemma4_text llama4_text bloom mpt gpt_neo gpt2 falcon_h1 jamba
""".split()
WIDER = {"sliding_window": 99, "window_size": 99}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", [*FAMILIES, "mamba2", "rwkv", "recurrent_gemma", "bert"])
def test_it_scores_as_released_and_holds_the_bytes_that_were_sized(family):
    check_family(*built(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_window_with_sinks_equals_a_mask_on_every_softmax(family, monkeypatch):
    """The reference has no window of its own, since a sink stays in sight beyond it."""
    model, layout = built(family)
    sinks = 0 if family == "llama4_text" else 1  # whose chunks stay
    found = scored(model, changed(layout, window=4, sinks=sinks), (6, 1, 12))[0]
    seen = torch.tensor([[j < sinks or i - j < 4 - sinks for j in range(20)] for i in range(19)])

    def masked(function):
        def call(scores, *args, **kwargs):
            if scores.dim() > 2 and scores.shape[-2:] in ((19, 19), (19, 20)):  # 20: a learned sink
                scores = scores.masked_fill(~seen[:, : scores.shape[-1]], -torch.inf)
            return function(scores, *args, **kwargs)

        return call

    wider = {key: size for key, size in WIDER.items() if key in tiny_config(family)}
    reference, code = eager(built(family, **wider)[0]), sys.modules[type(model).__module__]
    monkeypatch.setattr(F, "softmax", masked(F.softmax))
    if family == "deepseek_v32":
        monkeypatch.setattr(code, "select_topk_indices", masked(code.select_topk_indices))
    assert_close(found, reference(input_ids=TOKENS, use_cache=False).logits)


@pytest.mark.parametrize("family", ["gpt_neox", "gemma3_text", "bloom", "deepseek_v3"])
def test_a_format_equals_rounding_what_enters_an_ordinary_cache(family):
    model, layout = built(family)

    class Rounding(DynamicCache):
        def update(self, *rows, **kwargs):
            keys, values, layer = rows
            rounded = format_named("int4").rounded
            if family == "deepseek_v3":
                both = rounded(torch.cat((keys, values), -1)).split([14, 4], -1)
                return super().update(*both, layer)
            return super().update(rounded(keys), rounded(values), layer)

    expected = model(TOKENS, cache=Rounding(config=model.config)).logits
    assert_close(scored(model, changed(layout, "int4"))[0], expected)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("cache", ["int4", "q4_0", "fp8"])
def test_both_backends_round_the_same_rows(tmp_path, family, cache):
    sizes = {"n_embd": 128, "n_head": 2} if family == "gpt2" else {"head_dim": 64}
    model, tokens = make_model(tmp_path, family, **sizes), TOKENS[:1, :8]
    spec, files = (released := opened(tmp_path)).config.model, released.files
    ours = released_backend(spec := spec.replace(cache=cache), files, "cpu", "float32")
    expected = ours.logits(ours.read(tokens)[0])
    cost = (expected - model(tokens).logits[0]).abs().mean()
    for attention in model, eager(model):
        theirs = TransformersBackend(attention, spec.cache_layout())
        assert (theirs.logits(theirs.read(tokens)[0]) - expected).abs().median() < cost / 100


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [5.0] * 6}
        | {"original_max_position_embeddings": 14},
    ],
    ids=["dynamic", "longrope"],
)
def test_a_text_in_parts_has_the_frequencies_of_the_whole(rope):
    rope = {"rope_theta": 100.0} | rope
    model, layout = built("llama", rope_parameters=rope, max_position_embeddings=14)
    expected = eager(model)(TOKENS).logits
    model(TOKENS.repeat(1, 3))  # A longer text must leave nothing behind.
    assert_close(scored(model, layout, (7, 12))[0], expected)


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4_text", "jamba", "recurrent_gemma"])
def test_a_copy_of_a_cache_goes_on_by_itself(family):
    model, layout = built(family)
    backend = TransformersBackend(model, changed(layout, "float16", window=6))
    backend.read(TOKENS[:, :11], cache := backend.new_cache(2, 19))
    backend.read(TOKENS[:, :8], copy.deepcopy(cache))
    found = backend.read(TOKENS[:, 11:], cache)
    torch.testing.assert_close(found, backend.read(TOKENS)[:, 11:], atol=1e-2, rtol=0)


def test_a_state_that_matters_less_than_rounding_is_still_carried_on():
    """Mamba starts from an empty state whenever it is given several tokens."""
    model, layout = built("jamba")
    for name, weight in model.named_parameters():
        weight *= 0.01 if name.endswith("mamba.out_proj.weight") else 1
    backend = TransformersBackend(model.bfloat16(), layout)
    states = []
    for parts in (11, 8), (11, *[1] * 8):
        cache = backend.new_cache(2, 19)
        for part in TOKENS.split(parts, 1):
            backend.read(part, cache)
        states.append(cache.layers[0].recurrent_states[0])
    torch.testing.assert_close(*states)


def test_no_tensor_grows_with_the_square_of_the_context():
    context, largest = 4 * PASS_TOKENS, 0

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            nonlocal largest
            result = function(*args, **(kwargs or {}))
            sizes = [e.shape[-2:].numel() for e in tree_leaves(result) if torch.is_tensor(e)]
            largest = max([largest, *sizes])
            return result

    model, layout = built("gemma2", num_hidden_layers=2, num_attention_heads=2)
    backend = TransformersBackend(model, changed(layout, window=4, sinks=1))
    with Watching():
        backend.read(torch.ones(1, context, dtype=torch.int64))
    assert largest == PASS_TOKENS * context


@pytest.mark.parametrize("family", ["granitemoe", "gemma2", "qwen3_next"])
def test_a_model_in_bfloat16_computes_its_logits_in_float32(family):
    model, layout = built(family)
    backend = TransformersBackend(model.bfloat16(), changed(layout, "int8", window=4))
    features = backend.read(TOKENS)[0]
    expected = features.float() @ model.lm_head.weight.float().T
    if family == "gemma2":
        expected = 1.5 * (expected / 1.5).tanh()
    assert_close(backend.logits(features), expected / getattr(model.config, "logits_scaling", 1))


@pytest.mark.parametrize("family", ["gemma4_text", "lfm2"])
def test_a_model_may_be_spread_by_accelerate(family, tmp_path):
    from accelerate import dispatch_model

    model, layout = built(family, tie_word_embeddings=False)
    layout = changed(layout, "int8", window=4, sinks=1)
    expected = scored(model, layout, (9, 10))[0]
    places = {f"model.{name}": "cpu" for name, _ in model.model.named_children()}
    del places["model.layers"]
    places |= {f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(4)}
    dispatch_model(model, places | {"lm_head": "disk"}, offload_dir=tmp_path)
    assert model.lm_head.weight.is_meta
    assert_close(scored(model, layout, (9, 10))[0], expected)


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v32", "qwen3_next", "falcon_h1"])
def test_the_layers_that_a_pass_shows_have_the_bytes_that_were_sized(family):
    model, layout = built(family)
    found = layout.replace(layers=[each.slots for each in find_layers(model)])
    for context in 3, 1000:
        assert found.stored_bytes(context) == layout.stored_bytes(context)
        assert found.read_bytes(context) == layout.read_bytes(context)


def test_a_layer_that_ignores_what_its_cache_returns_is_refused():
    model, layout = built("llama")

    def bypass(_, args, kwargs):
        if (cache := kwargs["cache"]) is None:
            return None

        class Bypass:
            def update(self, keys, values, layer, **_):
                shapes = [each.shape[2] for each in cache.update(keys, values, layer)]
                return (F.pad(e, (0, 0, shapes[0] - e.shape[2], 0)) for e in (keys, values))

        return args, kwargs | {"cache": Bypass()}

    model.model.layers[2].self_attn.register_forward_pre_hook(bypass, with_kwargs=True)
    assert_close(scored(model, layout)[0], model(TOKENS, use_cache=False).logits)
    with pytest.raises(InputError, match=r"llama cannot be .* has no effect on layer 2"):
        TransformersBackend(model, changed(layout, "int8"))


def test_a_layer_that_ignores_its_mask_is_refused_a_window():
    model, layout = built("llama")
    attention = model.model.layers[1].self_attn
    forward = attention.forward

    def with_its_own_mask(hidden_states, attention_mask, cache, **kwargs):
        new, old = hidden_states.shape[1], 0 if cache is None else cache.get_seq_length(1)
        mask = torch.ones(1, 1, new, old + new, dtype=torch.bool).tril(old)
        return forward(hidden_states, attention_mask=mask, cache=cache, **kwargs)

    attention.forward = with_its_own_mask
    TransformersBackend(model, changed(layout, "int8"))
    with pytest.raises(InputError, match="some of its layers see the tokens that the method hides"):
        TransformersBackend(model, changed(layout, window=1000))


def test_a_model_that_sees_later_tokens_is_refused():
    values = tiny_config("llama")
    with pytest.raises(InputError, match="it is not causal"):
        TransformersBackend(tiny_model(values | {"is_causal": False}), from_config(values).layout)


def test_a_layout_that_the_model_does_not_have_is_refused():
    model, layout = built("llama")
    with pytest.raises(InputError, match=r"layer 0 caches a key of shape \[2, 12\]"):
        TransformersBackend(model, built("llama", num_key_value_heads=1)[1])
    with pytest.raises(InputError, match="layer 3 does not use its cache as was planned"):
        TransformersBackend(model, layout.replace(layers=layout.layers[:3]))


NOT_BUILT = """
    blt dots3_note gemma3n gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody
    reformer
""".split()
REFUSED = "cpmant deepseek_v4 openai-gpt prophetnet xlm xlnet".split()
WITHOUT_WINDOWS = """
    minimax_m3_vl_text qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text
""".split()


WITHOUT_EVICTION = (
    WITHOUT_WINDOWS
    + """
    axk2 deepseek_v32 diffllama dots3_note_text glm_moe_dsa hy_v4 jetmoe mvp trocr xglm
""".split()
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - NOT_BUILT))
def test_every_causal_family_is_scored_or_refused(family):
    if family in REFUSED:
        with pytest.raises(InputError, match="cannot be scored"):
            TransformersBackend(*built(family))
        return
    model, layout = built(family)
    check_family(model, layout, windows=family not in WITHOUT_WINDOWS)
    if family in WITHOUT_WINDOWS:
        with pytest.raises(InputError, match="a window cannot reach"):
            TransformersBackend(model, changed(layout, window=4))
    if not any(slot.can_be_packed for slot in layout.slots):
        return
    method = {"cache": "int8", "recent": 3, "sinks": 1}
    evicting = method | {"keep": 7, "every": 2, "evict": "h2o"}
    if family in WITHOUT_EVICTION:
        with pytest.raises(InputError, match="cannot be scored"):
            TransformersBackend(model, under(layout, **evicting))
    keys = method if family in WITHOUT_EVICTION else evicting
    backend = TransformersBackend(model, under(layout, **keys))
    cache, whole = backend.new_cache(*TOKENS.shape), backend.read(TOKENS)
    steps = torch.cat([backend.read(each, cache) for each in TOKENS.split(1, 1)], 1)
    assert (steps - whole)[:, -8:].abs().median() < 1e-3 * whole.abs().median()

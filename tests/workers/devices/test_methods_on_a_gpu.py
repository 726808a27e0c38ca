"""Every format, rule and backend gives on a GPU what it gives on the CPU."""

import copy

import pytest
import torch

import qkvbench
from tests.support import cached_logits, loud_model, model_spec
from tests.workers.backends.families import TOKENS, under
from tests.workers.backends.test_methods import small
from tests.workers.conversion.test_balance import balanced, planted
from tests.workers.conversion.test_fitting import fit, in_format
from workers.backends.transformers import TransformersBackend
from workers.cache.eviction import RULES
from workers.cache.formats import FORMATS, PLACEHOLDERS
from workers.model.decoding import Decoding
from workers.tasks.language import divergence

pytestmark = pytest.mark.gpu

GPU = "cuda"
RECENT = {"cache": "int3", "recent": 3, "sinks": 2}
EVICTING = {"keep": 8, "every": 3, "evict": "h2o"}
METHODS = [
    *({"cache": name} for name in ("int2", "q4_0", "iq4_nl", "fp8", "int4_per_token_head")),
    RECENT,
    *(EVICTING | {"evict": name} for name in RULES),
    RECENT | EVICTING | {"keep": 12, "window": 16},
]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def assert_same_effect(found, expected, exact):
    """A last bit may round one number, or evict one row, the other way. Most tokens must agree."""
    error, effect = ((each.cpu() - expected).norm(dim=-1).median() for each in (found, exact))
    assert error < 0.2 * effect


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_packs_and_unpacks_as_on_the_cpu(name, dtype):
    form, rows = FORMATS[name].for_layer(0, PLACEHOLDERS), torch.randn(2, 3, 50, 128).to(dtype)
    packed = form.pack(rows)
    # CUDA divides by a number through its reciprocal, so a few codes may differ.
    assert (form.pack(rows.to(GPU)).cpu() != packed).float().mean() < 0.02
    found = form.unpack(packed.to(GPU), 128).cpu()
    torch.testing.assert_close(found, form.unpack(packed, 128), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_our_backend_scores_and_decodes_as_on_the_cpu(method):
    model = loud_model({"kv_heads": 2, **method}, head_dim=64)
    exact, tokens = loud_model("gqa-2", head_dim=64), torch.randint(256, (2, 40))
    exact.load_state_dict(model.state_dict())
    expected, moved = model(tokens), copy.deepcopy(model).to(GPU)
    for found in moved(tokens.to(GPU)), cached_logits(moved, tokens.to(GPU)):
        assert_same_effect(found, expected, exact(tokens))
    assert cached_logits(moved.bfloat16(), tokens.to(GPU)).isfinite().all()


def logits(model, layout, matrices=None):
    backend = TransformersBackend(model, layout, matrices)
    return backend.logits(backend.read(TOKENS).flatten(0, 1)).cpu()


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("llama", method) for method in METHODS),
        *((e, RECENT | EVICTING) for e in ("gemma2", "gpt_oss", "deepseek_v3", "bloom")),
        ("qwen3_next", RECENT),
    ],
    ids=str,
)
def test_the_transformers_backend_scores_as_on_the_cpu(family, method):
    model, own = small(family, **{"head_dim": 64} if family == "llama" else {})
    layout, moved = under(own, **method), copy.deepcopy(model).to(GPU)
    assert_same_effect(logits(moved, layout), logits(model, layout), logits(model, own))
    assert logits(moved.bfloat16(), layout).isfinite().all()  # after its proofs have passed


def test_both_backends_calibrate_a_fitted_format_as_well_as_on_the_cpu(monkeypatch):
    ours, (theirs, own), tokens = loud_model("gqa-2"), small("llama"), torch.randint(3, 30, (8, 40))

    def losses(device):
        model = copy.deepcopy(ours).to(device)
        fitted = in_format(ours, "fit4", fit(model, model.spec)).to(device)
        yield divergence(fitted(tokens.to(device)).cpu(), ours(tokens)).mean()
        model, spec = copy.deepcopy(theirs).to(device), model_spec(context=32)
        with monkeypatch.context() as patch:
            patch.setattr(type(spec), "cache_layout", lambda _: own)
            matrices = fit(TransformersBackend(model, own), spec)
        found = logits(model, under(own, cache="fit4"), matrices)
        yield divergence(found, logits(theirs, own)).mean()

    torch.testing.assert_close([*losses(GPU)], [*losses("cpu")], atol=0, rtol=0.5)


def test_balancing_finds_the_weights_that_it_finds_on_the_cpu():
    _, model = planted("qwen2")
    (found, _), (expected, _) = balanced(copy.deepcopy(model).to(GPU)), balanced(model)
    for name, weight in found.state_dict().items():
        assert (weight.cpu() - expected.state_dict()[name]).abs().median() < 1e-4


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_takes_a_padded_batch_through_our_cache_as_on_the_cpu(beams):
    model, mask = small("llama")[0], torch.ones_like(TOKENS)
    mask[0, :4] = 0

    def scores(device):
        moved = copy.deepcopy(model).to(device)
        output = moved.generate(
            TOKENS.to(device), attention_mask=mask.to(device), num_beams=beams, max_new_tokens=3,
            past_key_values=qkvbench.Cache(moved, RECENT | EVICTING | {"cache": "int8"}),
            output_logits=True, return_dict_in_generate=True, eos_token_id=None, pad_token_id=0,
        )  # fmt: skip
        return torch.stack(output.logits).cpu()

    assert (scores(GPU) - scores("cpu")).abs().median() < 1e-3


def test_a_model_whose_attention_fits_no_tiling_is_marked_plain(monkeypatch):
    monkeypatch.setattr("triton.compiler.compiler.max_shared_mem", lambda _: 1024)
    model = loud_model("gqa-2", head_dim=112).to(GPU)  # a width that no other test has loaded
    tokens = torch.randint(256, (2, 40)).to(GPU)
    assert Decoding(model, model.new_cache(2, 40)).kernel == "plain"
    torch.testing.assert_close(cached_logits(model, tokens), model(tokens), atol=1e-3, rtol=0)

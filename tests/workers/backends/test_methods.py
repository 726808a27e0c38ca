"""Exact recent tokens and eviction reach a `transformers` model of any family."""

import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache

from tests.released_models import make_model
from tests.workers.backends.families import (
    TOKENS,
    assert_close,
    built,
    eager,
    families,
    scored,
    tiny_config,
    under,
)
from tests.workers.released.test_loading import opened
from workers.backends.loading import released_backend
from workers.backends.transformers import TransformersBackend
from workers.cache.eviction import RULES
from workers.cache.formats import format_named
from workers.errors import InputError
from workers.spec.variants import Catalogue

RECENT = {"cache": "int4", "recent": 3, "sinks": 2}
EVICTING = {"keep": 8, "every": 3, "evict": "h2o"}
METHODS = [RECENT, RECENT | {"cache": "q4_0"}, RECENT | EVICTING, {"cache": "int3"}]
# Among fewer rows, echo's standardised scores tie, and the last bit decides.
METHODS += [EVICTING | {"keep": 12, "evict": rule} for rule in RULES]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def small(family, **changes):
    """Return a model of two layers, unless its pattern needs more, with those keys that it has."""
    if family not in ("gemma4_text", "qwen3_next"):
        changes |= dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers"], 2)
    return built(family, **{key: changes[key] for key in changes.keys() & tiny_config(family)})


def assert_typically_close(found, expected):
    """A difference in the last bit may round a single number the other way."""
    assert (found - expected).abs().median() < 1e-5
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


@families("gpt_neox deepseek_v3", slow="llama gpt2 gemma2 gemma4_text gpt_oss qwen3_next bloom")
def test_scoring_equals_decoding_in_the_planned_bytes(family):
    model, own = small(family)
    released = model(TOKENS).logits
    for method in RECENT, RECENT | EVICTING:
        backend = TransformersBackend(model, layout := under(own, **method))
        cache = backend.new_cache(*TOKENS.shape)
        steps = torch.cat([backend.read(each, cache) for each in TOKENS.split(1, 1)], 1)
        assert_typically_close(steps, backend.read(TOKENS))
        assert cache.measured_bytes() == 2 * layout.stored_bytes(19, element_bytes=4)
        change = (backend.logits(steps[0]) - released[0]).abs().amax(-1)
        assert change[:5].max() < change[5:].mean() / 10  # The first five tokens are all exact.


@families("gemma2 mpt", slow="gpt_neox gpt_oss deepseek_v3")
def test_recent_tokens_equal_an_ordinary_cache_that_rounds_the_others(family):
    model, own = small(family, sliding_window=99)

    def tiered(rows):
        rows = rows.half().float()
        rows[:, :, 2:-3] = format_named("int4").rounded(rows)[:, :, 2:-3]
        return rows

    class Rounding(DynamicCache):
        def update(self, keys, values, layer, *_, **__):
            keys, values = super().update(keys, values, layer)
            if family == "deepseek_v3":
                return tiered(torch.cat((keys, values), -1)).split([14, 4], -1)
            return tiered(keys), tiered(values)

    cache = Rounding(config=model.config)
    expected = torch.cat([model(each, cache=cache).logits for each in TOKENS.split(1, 1)], 1)
    assert_typically_close(scored(model, under(own, **RECENT))[0], expected)


@families("llama gpt_oss bloom", slow="gemma2 deepseek_v3")
def test_eviction_equals_h2o_written_into_the_models_own_softmax(family, monkeypatch):
    """So its scores have the model's scaling, soft cap, learned sinks and ALiBi."""
    model, own = small(family, sliding_window=99)
    found = scored(model, under(own, **EVICTING, sinks=1, recent=2))[0]
    heads, softmax = own.slots[0].heads, F.softmax

    def evicting(scores, *args, **kwargs):
        if scores.dim() < 4:
            return softmax(scores, *args, **kwargs)
        scores, weights = scores.unflatten(1, (heads, -1)), []
        totals = torch.zeros(2, heads, scores.shape[-1])
        dropped = torch.zeros_like(totals, dtype=torch.bool)
        for t in range(19):
            if t % 3 == 0 and t > 5:
                ranks = totals.masked_fill(dropped, -1)[..., 1 : t - 2].argsort(descending=True)
                dropped.scatter_(2, 1 + ranks[..., 2:], True)
            weights.append(softmax(scores[..., t, :].masked_fill(dropped[:, :, None], -1e9), -1))
            totals += weights[-1].sum(2)
        return torch.stack(weights, 3).flatten(1, 2)

    reference = eager(model)
    monkeypatch.setattr(F, "softmax", evicting)
    assert_close(found, reference(input_ids=TOKENS, use_cache=False).logits)


@pytest.mark.parametrize(
    ("family", "methods"),
    [
        ("llama", [RECENT | EVICTING | {"cache": "q4_0"}]),
        *(pytest.param(each, METHODS, marks=pytest.mark.slow) for each in ("llama", "gpt2")),
    ],
)
def test_both_backends_agree(tmp_path, family, methods):
    sizes = {"n_embd": 128, "n_head": 2} if family == "gpt2" else {"head_dim": 64}
    model, tokens = make_model(tmp_path, family, **sizes), TOKENS[:1]
    spec, files = (released := opened(tmp_path)).config.model, released.files
    for method in methods:
        variant = spec.replace(cache=Catalogue().design({"name": "x", **method}).cache)
        ours = released_backend(variant, files, "cpu", "float32")
        expected = ours.logits(ours.read(tokens)[0])
        cost = (expected - model(tokens).logits[0])[-6:].abs().mean()
        for attention in model, eager(model):
            theirs = TransformersBackend(attention, variant.cache_layout())
            found = theirs.logits(theirs.read(tokens)[0])
            assert (found - expected)[-6:].abs().median() < cost / 20, method


@pytest.mark.parametrize(("family", "aligns"), [("llama", False), ("mpt", True), ("gpt_neo", True)])
def test_only_a_model_that_counts_its_columns_gets_one_for_each_position(family, aligns):
    model, own = built(family)
    backend = TransformersBackend(model.bfloat16(), under(own, keep=8, every=1))
    backend.read(TOKENS[:, :-1], cache := backend.new_cache(*TOKENS.shape))
    columns = []
    cache.watch = lambda _layer, _slot, rows: columns.append(rows.shape[2]) or rows
    backend.read(TOKENS[:, -1:], cache)
    assert max(columns) == (19 if aligns else 8)


def test_a_model_whose_weights_cannot_be_reached_is_refused_a_rule_that_needs_them(monkeypatch):
    model, own = built("llama")

    def fused(module, query, keys, values, mask, scaling, **_):
        keys, values = (each.repeat_interleave(4, 1) for each in (keys, values))
        scores = (query @ keys.mT * scaling + mask).exp()
        return (scores / scores.sum(-1, keepdim=True) @ values).transpose(1, 2), None

    monkeypatch.setattr(sys.modules[type(model).__module__], "eager_attention_forward", fused)
    TransformersBackend(eager(model), under(own, **EVICTING | {"evict": "keydiff"}))
    with pytest.raises(InputError, match=r"llama cannot be scored: .* attention weights"):
        TransformersBackend(eager(model), under(own, **EVICTING))


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("recurrent_gemma", {"attention_window_size": 99}, "needs passes that go on from a cache"),
        ("deepseek_v32", {}, "eviction cannot reach an indexer"),
        ("diffllama", {}, "see the tokens that the method hides"),  # It mixes its heads' values.
    ],
)
def test_a_family_that_eviction_cannot_reach_is_refused(family, changes, words):
    model, own = built(family, **changes)
    with pytest.raises(InputError, match=words):
        TransformersBackend(model, under(own, **EVICTING))

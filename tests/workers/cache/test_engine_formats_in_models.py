"""The engines' formats in models, against `transformers` with `gguf` in its attention."""

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import qkvbench
from tests.released_models import make_model, released_keys
from tests.suites import run_here, select
from tests.support import cached_logits, loud_model, model_spec
from tests.workers.cache.test_llama_cpp import engine_rounds
from workers.cache.formats import FORMATS
from workers.errors import InputError
from workers.model.decoding import Decoding
from workers.spec.model import ModelSpec

OF_ENGINES = [name for name, form in FORMATS.items() if form.engine]


def formats_of(variant, name="key", **changes):
    layers = model_spec(variant, head_dim=32, **changes).cache_layout().layers
    return [slot.format for layer in layers for slot in layer if slot.name == name]


@pytest.mark.parametrize(
    "variant",
    [
        *({"cache": name, "window": 30, "sinks": 2} for name in OF_ENGINES),
        {"kind": "mla", "latent": 48, "rope_dim": 16, "cache": "q4_0"},
        {"kind": "cla-2", "cache": {"keys": "q4_0", "values": "int8"}},
        {"kind": "q-gqa-2", "cache": "fp8"},
        {"cache": ["none", "q4_0"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("plain", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_decoding_sees_what_scoring_sees(variant, plain):
    model = loud_model(variant, head_dim=64)
    exact = loud_model(variant | {"cache": None}, head_dim=64)
    exact.load_state_dict(model.state_dict())
    tokens = torch.randint(256, (2, 40))
    effect = (exact(tokens) - model(tokens)).abs().mean()
    assert (cached_logits(model, tokens, plain) - model(tokens)).abs().mean() < 0.1 * effect
    cache = model.new_cache(1, 40)
    assert cache.measured_bytes() == model.spec.cache_layout().stored_bytes(40, 4)
    assert Decoding(model, cache, plain).kernel == ("plain" if plain else "numba")


def as_in_llama_cpp(pairs):
    def attend(module, query, key, value, *more, **named):
        if pairs:
            query, key = (torch.stack(x.chunk(2, -1), -1).flatten(-2) for x in (query, key))
        query, key = engine_rounds(query, "q8_0", 64), engine_rounds(key, "q5_0", 64)
        value = engine_rounds(value, "q8_0", 64)
        return sdpa_attention_forward(module, query, key, value, *more, **named)

    return attend


@pytest.mark.parametrize(
    ("family", "backend", "pairs"),
    [
        *[("llama", "native", True), ("qwen2", "native", False), ("qwen3", "native", False)],
        *[("llama", "transformers", True), ("qwen3", "transformers", False)],
        *[("granite", "transformers", True), ("olmo2", "transformers", False)],
    ],
)
def test_a_released_model_is_rounded_in_the_order_of_its_family(tmp_path, family, backend, pairs):
    theirs = make_model(tmp_path / "model", family, head_dim=64)
    variants = "[{name: mixed, cache: {keys: q5_0, values: q8_0}}]"
    scales = f"{{s: {{model: model, context: 64, backend: {backend}}}}}"
    done = run_here(tmp_path, **released_keys(tmp_path, variants=variants, scales=scales))
    assert done.status == 0, done.err
    query = "SELECT run_id, cache_format FROM results WHERE variant = 'mixed'"
    ((run_id, described),) = select(tmp_path, query)
    assert described == "q5_0 keys, q8_0 values"
    tokens = torch.arange(40)[None]
    with torch.no_grad():
        exact = theirs(tokens).logits
        transformers.AttentionInterface.register("rounded", as_in_llama_cpp(pairs))
        theirs.set_attn_implementation("rounded")
        expected = theirs(tokens).logits
    found = qkvbench.load(run_id, db=tmp_path / "r.db", device="cpu")(tokens)
    assert (found - expected).abs().mean() < 0.02 * (exact - expected).abs().mean()


def test_a_list_repeats_over_all_layers_and_a_borrowed_cache_has_its_source_s_format():
    assert formats_of({"cache": ["none", "FP8"]}, layers=5) == [None, "fp8", None, "fp8", None]
    apart = {"cache": {"keys": ["q8_0", "q4_0"], "values": "q5_1"}}
    assert (formats_of(apart), formats_of(apart, "value")) == (["q8_0", "q4_0"], ["q5_1"] * 2)
    shared = {"kind": "cla-2", "cache": ["q8_0", "q5_0", "q4_0"]}
    assert formats_of(shared, layers=4) == ["q8_0", "q8_0", "q4_0", "q4_0"]
    hybrid = {"layers": ["kda", "mha"], "cache": ["q8_0", "q5_0", "q4_0"]}
    assert formats_of(hybrid, layers=4) == ["q5_0", "q8_0"]


def test_a_spec_with_a_list_is_stored_and_described():
    spec = model_spec({"cache": ["none", "fp8", "fp8", None]}, layers=4)
    assert ModelSpec.model_validate_json(spec.model_dump_json()) == spec
    assert ModelSpec.model_validate(spec.model_dump(mode="json")) == spec
    assert str(spec.cache) == "[none, 2×fp8, none] by layer"


@pytest.mark.parametrize(
    "variant",
    [
        "Q4_0",
        {"name": "q4_0"},
        {"kind": "q4_0"},
        {"name": "q8_0", "cache": "q4_0"},
        {"cache": ["q4_0", "q4_0"]},
        {"cache": {"keys": ["q4_0"], "values": "Q4_0"}},
    ],
    ids=str,
)
def test_every_way_to_ask_for_one_format_gives_the_same_spec(variant):
    assert model_spec(variant, head_dim=32) == model_spec(head_dim=32).replace(cache="q4_0")


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("q4_0", "q4_0 needs rows of a multiple of 32 numbers, but each key has 16"),
        ("q4_2", "q4_"),
        ({"cache": []}, "the list is empty"),
        ({"cache": ["fp8", "fp9"]}, '"fp9" is no cache format'),
        ({"cache": [["fp8"]]}, "is no cache format"),
        ({"cache": ["fp8", "none", "fp8"]}, "longer than the model's 2 layers"),
        ({"kind": "cla-2", "cache": ["none", "fp8"]}, "no layer that the list gives a format"),
        ({"layers": ["mha", "fp8"]}, "fp8 is a format; write it under"),
    ],
    ids=str,
)
def test_a_format_that_cannot_apply_is_refused(variant, words):
    with pytest.raises(InputError, match=words):
        model_spec(variant)

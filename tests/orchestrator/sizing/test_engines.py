"""What the engines run and refuse, as their sources have it, and the sizes of their formats."""

import json

import pytest

from orchestrator.sizing import Scenario, from_config, other_variants, size_model, variant_notes
from orchestrator.sizing.engines import LLAMA_CPP, VLLM
from tests.suites import cli

SIZES = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
LLAMA = SIZES | {"model_type": "llama", "num_key_value_heads": 8}


def layout(cache, config=LLAMA, **keys):
    return other_variants(from_config(config), [{"name": "x", "cache": cache, **keys}])[0].layout


def test_a_format_s_name_alone_is_a_row_with_the_engine_s_own_bytes(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    # Llama 3 8B has 1,024 MiB at 16 bits, and the formats have 8.5, 4.5, 8 and 4 + 32 / 128 bits.
    expected = {"f16": 1024, "q8_0": 544, "Q4_0": 288, "fp8": 512, "int4_per_token_head": 272}
    flags = [word for name in expected for word in ("--variant", name)]
    rows = cli("size", tmp_path, "--context", 8192, *flags, "--format", "json").rows()
    assert {row["model"]: row["cache_bytes"] / 2**20 for row in rows[1:]} == expected


def test_the_usual_formats_are_compared_unless_their_engine_would_refuse_them():
    def compared(config):
        return {each.name for each in other_variants(from_config(config))}

    assert {"q8_0", "q4_0", "fp8", "int4"} <= compared(LLAMA)
    for config in (LLAMA | {"head_dim": 80}, {"model_type": "opt"}):
        assert compared(config) & {"q8_0", "q4_0", "fp8", "int4"} == {"fp8", "int4"}


def test_a_row_that_its_engine_would_refuse_gets_a_warning():
    model, scenario = from_config({"model_type": "opt"}), Scenario(context=1024)
    (asked,) = other_variants(model, ["q4_0"])
    assert size_model(asked, scenario).cache_bytes == 1024 * 12 * 2 * 768 * 4.5 / 8
    assert "does not know the model type opt" in variant_notes(model, [(asked, scenario)])[0]


def test_llama_cpp_offers_every_pair_and_vllm_only_equal_ones():
    model = from_config(LLAMA)
    assert len(LLAMA_CPP.offers(model.layout, "llama")) == 7 * 7
    assert list(VLLM.offers(model.layout)) == VLLM.formats
    assert LLAMA_CPP.offers(model.layout)["q4_0"] == layout("q4_0")
    assert list(LLAMA_CPP.offers(from_config(LLAMA | {"head_dim": 80}).layout)) == ["f16"]


def test_a_latent_has_one_type_which_llama_cpp_wants_for_keys_and_values():
    latent = from_config({"model_type": "deepseek_v3"})
    offers = LLAMA_CPP.offers(latent.layout, latent.model_type)
    assert list(offers) == LLAMA_CPP.formats
    assert LLAMA_CPP.flags(offers["q8_0"]) == "-fa on -ctk q8_0 -ctv q8_0"
    assert list(VLLM.offers(latent.layout)) == ["fp8"]


def test_a_model_with_no_rows_to_pack_gets_no_offer():
    assert LLAMA_CPP.offers(from_config({"model_type": "mamba"}).layout) == {}


@pytest.mark.parametrize(
    ("engine", "cache", "flags", "slow"),
    [
        (LLAMA_CPP, None, "", False),
        (LLAMA_CPP, "q4_0", "-fa on -ctk q4_0 -ctv q4_0", False),
        (LLAMA_CPP, "q5_0", "-fa on -ctk q5_0 -ctv q5_0", True),
        (LLAMA_CPP, "iq4_nl", "-fa on -ctk iq4_nl -ctv iq4_nl", True),
        (LLAMA_CPP, {"keys": "q8_0", "values": "q4_0"}, "-fa on -ctk q8_0 -ctv q4_0", True),
        (LLAMA_CPP, {"keys": "q8_0"}, "-fa on -ctk q8_0 -ctv f16", True),
        (LLAMA_CPP, {"values": "q8_0"}, "-fa on -ctk f16 -ctv q8_0", True),
        (VLLM, None, "", False),
        (VLLM, "int4_per_token_head", "--kv-cache-dtype int4_per_token_head", True),
        (
            VLLM,
            ["none", *["fp8"] * 30, "none"],
            "--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 0 31",
            False,
        ),
    ],
)
def test_flags_and_warnings_of_speed(engine, cache, flags, slow):
    packed = layout(cache)
    assert engine.runs(packed, "llama")
    assert (engine.flags(packed), bool(engine.slowdown(packed))) == (flags, slow)


def test_vllm_skips_a_hybrid_s_layers_by_their_numbers_in_the_model():
    config = {"model_type": "qwen3_next", "num_hidden_layers": 8}  # Layers 3 and 7 attend.
    assert VLLM.flags(layout([*["fp8"] * 7, "none"], config)).endswith("skip-layers 7")


@pytest.mark.parametrize(
    ("engine", "cache", "keys", "words"),
    [
        (LLAMA_CPP, "int8", {}, "no format int8"),
        (LLAMA_CPP, {"keys": "q8_0", "values": "fp8"}, {}, "no format fp8"),
        (LLAMA_CPP, ["none", "q8_0"], {}, "one type for the keys of all layers"),
        (LLAMA_CPP, "q8_0", {"window": 64, "sinks": 4}, "does not store"),
        (LLAMA_CPP, "q8_0", {"share": "kv"}, "does not store"),
        (VLLM, {"keys": "fp8"}, {}, "one dtype"),
        (VLLM, ["fp8", "int8_per_token_head"], {}, "one dtype"),
    ],
)
def test_what_an_engine_refuses(engine, cache, keys, words):
    assert words in engine.refusal(layout(cache, **keys))


def test_ollama_has_three_types_and_one_for_keys_and_values():
    assert LLAMA_CPP.ollama(layout("q8_0")).endswith("OLLAMA_KV_CACHE_TYPE=q8_0")
    assert LLAMA_CPP.ollama(layout("q5_0")) is None
    assert LLAMA_CPP.ollama(layout({"keys": "q8_0", "values": "q4_0"})) is None

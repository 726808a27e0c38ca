import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.sizing import (
    Scenario,
    from_config,
    from_preset,
    other_variants,
    size_model,
    sizing_notes,
    variant_notes,
)
from workers.errors import InputError

GIB = 2**30
LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 131_072}


def test_what_fits_beside_the_weights_and_the_ceiling_follow_from_128_kib_a_token():
    device = {"memory": "80 GiB", "weights": "15GiB", "bandwidth": "2300GiB/s", "batch": 2}
    sizing = size_model(from_config(LLAMA), Scenario.parse({"context": 32_768} | device))
    assert sizing.sequences_that_fit == 16
    assert sizing.longest_context == 65 * 8192 // 2
    assert sizing.ceiling_tokens_per_second == pytest.approx(2 * 2300 / (15 + 2 * 4))


def test_only_the_active_weights_bound_the_ceiling():
    scenario = Scenario(context=8192, weights=60 * GIB, active_weights=GIB, bandwidth=10 * GIB)
    assert size_model(from_config(LLAMA), scenario).ceiling_tokens_per_second == 5


@given(st.sampled_from(["gemma3_text", "mistral", "lara_mini", "mamba"]), st.integers(10, 32))
def test_the_longest_context_fits_and_one_more_token_does_not(name, bits):
    model, memory = from_config({"model_type": name}), 2**bits + 12_345
    longest = size_model(model, Scenario(context=1, memory=memory)).longest_context
    assert longest == 0 or model.layout.stored_bytes(min(longest, 10**12)) <= memory
    assert longest == math.inf or model.layout.stored_bytes(longest + 1) > memory


def test_weights_are_never_guessed_and_may_leave_no_room():
    model, bare = from_config(LLAMA), Scenario(context=8192, memory=8 * GIB)
    assert size_model(model, bare).sequences_that_fit == 8
    assert "not counted" in sizing_notes(model, bare)[-1]
    full = size_model(model, bare.replace(weights=9 * GIB))
    assert (full.sequences_that_fit, full.longest_context) == (0, 0)


def test_the_dtype_applies_to_all_but_the_recurrent_matrices():
    sizing = size_model(
        from_config({"model_type": "qwen3_next"}), Scenario(context=10, dtype="float8")
    )
    assert sizing.attention_bytes == 12 * 2 * 2 * 256 * 10
    assert sizing.state_bytes == 36 * (4 * 32 * 128 * 128 + 3 * 8192)


@pytest.mark.parametrize(("batch", "fits"), [(16, True), (17, False)])
def test_a_ceiling_for_a_batch_that_does_not_fit_comes_with_a_warning(batch, fits):
    device = {"memory": "80GiB", "weights": "16GiB", "bandwidth": "3TB/s", "batch": batch}
    model, scenario = from_config(LLAMA), Scenario.parse({"context": 32_768} | device)
    assert size_model(model, scenario).batch_fits is fits
    warning = "Warning: a batch of 17 at this context does not fit; the memory has room for 16 "
    assert sizing_notes(model, scenario)[0].startswith(warning) is not fits
    variants = [(each, scenario) for each in other_variants(model, ["mha", "mqa"])]
    assert variant_notes(model, variants)[0].endswith("does not fit in the memory with mha.")


@pytest.mark.parametrize("key", ["weights", "active_weights"])
def test_weights_beyond_the_memory_come_with_a_warning(key):
    scenario = Scenario.parse({"context": 1, "memory": "80GB", "bandwidth": "1TB/s", key: "90GB"})
    first = sizing_notes(from_config(LLAMA), scenario)[0]
    assert "the weights alone fill the memory" in first
    assert "ceiling cannot be reached" in first


def test_the_active_weights_are_a_part_of_the_weights():
    assert Scenario.parse({"context": 1, "weights": "16GB", "active_weights": "16GB"})
    with pytest.raises(InputError, match=r"^active_weights: .* more than all the weights"):
        Scenario.parse({"context": 1, "weights": "16GB", "active_weights": "16GiB"})


def test_counts_and_amounts_may_have_their_thousands_separated():
    typed = {"context": "32,768", "batch": "1 024", "bandwidth": "3,350 GB/s", "memory": "1e9B"}
    expected = Scenario(context=32_768, batch=1024, bandwidth=335 * 10**10, memory=10**9)
    assert Scenario.parse(typed) == expected


@pytest.mark.parametrize(
    ("key", "text", "words"),
    [
        ("weights", "8B", "8,000,000,000 parameters take 16GB"),
        ("weights", "1.5 b", "1,500,000,000 parameters take 3GB"),
        ("weights", "70 billion", "take 140GB"),
        ("weights", "135M", "take 0.27GB"),
        ("active_weights", "37B", "take 74GB"),
        ("weights", "16", "such as 16GB"),
        ("memory", "80B", "such as 80GB"),
        ("memory", "80G", "such as 80GB"),
        ("memory", "3TB/s", "such as 80GB"),
        ("bandwidth", "3B/s", "such as 3.35TB/s"),
        ("bandwidth", "400Gb/s", "means bits"),
        ("context", "1e99", "too large"),
        ("context", "32.768", "whole number"),
    ],
)
def test_an_ambiguous_amount_is_refused_with_the_way_out(key, text, words):
    with pytest.raises(InputError, match=f"^{key}: .*{words}"):
        Scenario.parse({"context": 1, key: text})


def test_the_300m_preset_keeps_80_kib_a_token():
    assert from_preset("Paper-300M").layout.bytes_per_token() == 80 * 1024


@pytest.mark.parametrize("amount", ["80", "1,5GB", "-1GB", "0GB", "GB", "80 gallons"])
def test_an_unclear_amount_is_refused(amount):
    with pytest.raises(InputError, match=r"^memory: "):
        Scenario.parse({"context": 1, "memory": amount})


def test_sizing_loads_neither_torch_nor_ray_nor_transformers():
    code = (
        "import sys; from orchestrator.sizing import *;"
        "other_variants(from_config({'model_type': 'gpt2'})); from_preset('paper-300m');"
        "print(*{'torch', 'ray', 'transformers', 'orchestrator.sizing.sources'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ""

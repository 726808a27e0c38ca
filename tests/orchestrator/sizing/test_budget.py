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


def test_a_released_model_keeps_its_depth_and_heads_under_other_variants():
    sizes = {
        each.name: size_model(each, Scenario(context=32_768)).cache_bytes
        for each in other_variants(from_config(LLAMA))
    }
    expected = {"mha": 16, "gqa": 4, "mqa": 0.5, "q-k=v": 8, "swa": 2, "mla": 2 + 1 / 8}
    assert {name: sizes[name] / GIB for name in expected} == expected


def test_variants_that_do_not_fit_are_left_out_unless_asked_for():
    falcon = from_config({"model_type": "falcon"})  # 71 heads
    assert "q-gqa-2" not in [each.name for each in other_variants(falcon)]
    with pytest.raises(InputError, match="does not divide 71"):
        other_variants(falcon, ["q-gqa-2"])
    assert other_variants(from_config({"model_type": "mamba"})) == []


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

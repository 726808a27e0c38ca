import dataclasses
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import CONFIG_MAPPING

from orchestrator.sizing import (
    MAX_CONFIG_BYTES,
    VARIANTS,
    Scenario,
    from_config,
    other_variants,
    size_model,
)
from orchestrator.sizing.auto_config import _process
from orchestrator.sizing.families import READERS
from orchestrator.sizing.model_types import WRAPPERS
from workers.errors import InputError

LLAMA = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TEXT = json.dumps(LLAMA, indent=1)
KIB = 1024


def sizing(config, context=32_768):
    return size_model(from_config(config), Scenario(context=context))


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("4096", "4096.0"),
        json.dumps({"model_type": "llava", "text_config": LLAMA}),
        json.dumps({"model_type": "llama", "num_key_value_heads": 8}),
        json.dumps(LLAMA | {"sliding_window": 4096, "use_sliding_window": False}),
        json.dumps(LLAMA | {"num_labels": 10**12, "torch_dtype": "novel", "rms_norm_eps": "1e-5"}),
        json.dumps(
            LLAMA | {"rope_scaling": {"type": "yarn"}, "auto_map": {"AutoConfig": "a/b--c"}}
        ),
    ],
    ids=range(10),
)
def test_llama_3_keeps_128_kib_a_token_however_its_config_is_saved(text):
    assert sizing(text).attention_bytes == 32_768 * 128 * KIB


def test_reading_a_config_loads_neither_torch_nor_ray_and_prints_nothing():
    code = f"""if True:
        import sys
        from orchestrator.sizing import from_config
        print(from_config({TEXT!r}).pattern, sys.modules.keys() & {{"torch", "ray"}})
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("32×full set()\n", "")


def test_each_thread_gets_the_answer_to_its_own_config():
    depths = range(1, 50)
    with ThreadPoolExecutor(8) as pool:
        models = pool.map(from_config, [LLAMA | {"num_hidden_layers": n} for n in depths])
    assert [model.pattern for model in models] == [f"{n}×full" for n in depths]


def test_an_interrupted_read_does_not_answer_the_next_one(monkeypatch):
    from_config(LLAMA)
    with monkeypatch.context() as patch:
        stdout = _process(os.getpid()).stdout
        patch.setattr(stdout, "readline", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            from_config(LLAMA)
    assert from_config(LLAMA | {"num_hidden_layers": 3}).pattern == "3×full"


def test_a_size_that_is_stated_under_an_older_name_is_not_noted_as_a_default():
    config = {"model_type": "kimi_linear", "linear_attn_config": {"num_heads": 32}}
    note = from_config(config).notes[0]
    assert "linear_head_dim 128" in note
    assert "linear_num_heads" not in note


def test_a_sparse_model_reads_its_index_and_only_the_selected_latents():
    found = sizing({"model_type": "deepseek_v32"})
    assert found.cache_bytes == 2 * 61 * (576 + 128) * 32_768
    assert found.cache_read_bytes == 2 * 61 * (576 * 2048 + 128 * 32_768)


def test_a_shared_cache_is_stored_once_and_read_by_each_layer():
    shared, separate = (
        sizing({"model_type": "gemma3n_text", "num_kv_shared_layers": n}) for n in (15, 0)
    )
    assert shared.cache_bytes * 35 == separate.cache_bytes * 20
    assert shared.cache_read_bytes == separate.cache_bytes


@pytest.mark.parametrize(
    ("config", "pattern"),
    [
        ({"model_type": "exaone4", "sliding_window_pattern": "LLLG"}, "24×window 4096, 8×full"),
        ({"model_type": "exaone4", "sliding_window": None}, "32×full"),
        ({"model_type": "minimax", "attn_type_list": ([0] * 7 + [1]) * 4}, "28×lightning, 4×full"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 32}, "32×full"),
        (
            {"model_type": "mimo_v2_flash", "hybrid_layer_pattern": [0, 1] * 24},
            "24×full, 24×window 129",
        ),
    ],
)
def test_patterns_are_read_as_their_publishers_write_them(config, pattern):
    assert from_config(config).pattern == pattern


def test_the_notes_name_the_defaults_used_and_where_engines_keep_more():
    assert from_config(LLAMA).notes == ()
    notes = " ".join(from_config({"model_type": "gemma4_text", "attention_k_eq_v": True}).notes)
    assert "num_hidden_layers 30" in notes
    assert "transformers keeps two" in notes
    assert "not run" in from_config(LLAMA | {"auto_map": {"AutoConfig": "x.Y"}}).notes[0]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LLAMA | {"model_type": "chatglm"}, 'model_type: "chatglm" is not known'),
        (LLAMA | {"model_type": "lama"}, 'such as "llama"'),
        ({"model_type": "deepseek_v4"}, '"deepseek_v4" pools several tokens'),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "novel_vl", "text_config": LLAMA}, '"novel_vl" is not known'),
        (
            {"model_type": "llava", "text_config": {"model_type": "x"}},
            'text_config.model_type: "x"',
        ),
        ({"model_type": "gemma3"}, "text_config: "),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "encoder"),
        ({"num_hidden_layers": 3}, "model_type: this key is missing"),
        (LLAMA | {"layer_types": ["novel"] * 32}, 'layer_types[0]: "novel"'),
        (LLAMA | {"layer_types": ["full_attention"]}, "1 entries for 32 layers"),
        (LLAMA | {"kv_lora_rank": 512}, "kv_lora_rank: found 512"),
        (LLAMA | {"sliding_window": 512}, "sliding_window: found 512"),
        (LLAMA | {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        (LLAMA | {"num_key_value_heads": 5}, "5 does not divide 32"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers: found 1000000000"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads: found 0"),
        (LLAMA | {"hidden_size": True}, "hidden_size: found true"),
        ({"model_type": "llama", "n_layers": 2}, "n_layers: found 2, but llama does not read this"),
        (LLAMA | {"num_hidden_layers": None}, "num_hidden_layers: llama needs a number"),
        ("null", "found no value"),
        ({"model_type": "gpt2", "n_layer": 2, "num_hidden_layers": 3}, "means the same"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "hunyuan_v1_moe", "use_cla": True}, "use_cla"),
        ({"model_type": "deepseek_v2", "use_mla": False}, "use_mla"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 32}, "no window is set"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        ({"model_type": "nemotron_h", "num_hidden_layers": 52}, "hybrid_override_pattern"),
        ({"model_type": "afmoe", "global_attn_every_n_layers": 0}, "global_attn_every_n_layers"),
        ({"model_type": "step3p5", "num_nextn_predict_layers": 10**9}, "num_nextn_predict_layers"),
        ({"model_type": "cohere2_moe", "first_k_dense_replace": 10**12}, "first_k_dense_replace"),
        ({"model_type": "gpt_neo", "attention_types": [[[], 10**15]]}, "attention_types: "),
        (
            {"model_type": "mllama_text_model", "per_layer_config": {"0": {"hidden_size": 64}}},
            "per_layer_config",
        ),
        ({"model_type": "gemma4_text", "per_layer_config": {"0": {"skip": ["x"]}}}, '"skip"'),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 30}, "no cache to reuse"),
        (
            {
                "model_type": "kimi_linear",
                "linear_attn_config": {"full_attn_layers": [1], "kda_layers": [2]},
            },
            "each layer from 1 to 27",
        ),
        ("", "line 1, column 1"),
        ("config.json", "not JSON"),
        ("[1]", "one object"),
        (b"\x93NUMPY\xff", "not JSON"),
        ("[" * 100_000, "not JSON"),
        (" " * (MAX_CONFIG_BYTES + 1), "over 4 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_understood_is_refused_by_name(config, words):
    with pytest.raises(InputError, match=re.escape(words)):
        from_config(config)


ODD = st.sampled_from(
    [None, True, 0, 1, 3, -1, 2**24, 10**30, 1.5, float("inf"), "", "auto", [], [0], [[]], {"0": 1}]
)
SIZE = re.compile("layer|head|window|hidden_size|conv|state|index|loop|_dim|rank")
KEYS = "layer_types per_layer_config head_dim linear_attn_config kv_source_layers".split()


@settings(max_examples=600)
@given(st.sampled_from(sorted(READERS)), st.data())
def test_no_value_causes_another_error_than_bad_input(name, data):
    fields = [field.name for field in dataclasses.fields(CONFIG_MAPPING[name])]
    keys = st.sampled_from([*filter(SIZE.search, fields), *KEYS])
    config = {"model_type": name} | data.draw(st.dictionaries(keys, ODD, min_size=1, max_size=2))
    try:
        model = from_config(config)
        other_variants(model, [data.draw(st.sampled_from(VARIANTS))])
    except InputError:
        return
    assert size_model(model, Scenario(context=100)).cache_bytes >= 0


def test_the_manual_lists_exactly_the_known_model_types():
    page = (Path(__file__).parents[3] / "docs" / "sizing.md").read_text("utf-8")
    table = page.partition("## Known model types")[2].partition("\n## ")[0]
    rows = [line for line in table.splitlines() if line.startswith("|")]
    assert set(re.findall("`(.+?)`", "".join(rows))) == {*READERS, *WRAPPERS}

"""A key with a slip in it is not read, which can multiply the cache, so it gets a warning."""

import json

import pytest

from orchestrator.sizing import from_config
from tests.suites import cli

SIZES = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
MISTRAL = {"model_type": "mistral", "num_key_value_heads": 4, "head_dim": 64, "sliding_window": 99}


def warnings(config):
    return [note for note in from_config(config).notes if note.startswith("Warning:")]


def slips(key):
    """A letter left out, doubled, mistyped, or swapped with the next, at every third place."""
    for n in range(0, len(key) - 1, 3):
        start, letter, after, end = key[:n], key[n], key[n + 1], key[n + 2 :]
        if "_" not in (letter, after) and letter != after:
            middles = after, 2 * letter + after, "x" + after, after + letter
            yield from (start + middle + end for middle in middles)


@pytest.mark.parametrize("key", ["num_key_value_heads", "head_dim", "sliding_window", *SIZES])
def test_each_slip_in_a_size_s_key_is_named_with_the_key_that_it_means(key):
    config = MISTRAL | SIZES
    value = config.pop(key)
    for slip in slips(key):
        (warning,) = warnings(config | {slip: value})
        assert f'"{slip}" is not read. If it means {key},' in warning


@pytest.mark.parametrize(
    "extra",
    [
        {"num_key_value_heads": 8, "num_key_vlaue_heads": 8},
        {"num_mtp_layers": 1, "hidden_act": "silu", "head_dims_note": 1, "num_experts": 8},
        {"use_sliding_window": False, "max_window_layers": 28, "rope_head_dim": 64},
    ],
)
def test_other_keys_get_no_warning(extra):
    assert warnings({"model_type": "llama"} | SIZES | extra) == []


def test_the_command_line_warns_too(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "llama", "num_key_vaule_heads": 8} | SIZES))
    said = " ".join(cli("size", config, "--context", "32k").err.split())
    assert "32,768 tokens needs 16 GiB" in said
    assert '"num_key_vaule_heads" is not read. If it means num_key_value_heads' in said

"""Released models compute in our code what they compute in `transformers`."""

import pytest
import torch

from orchestrator.resolution.released_model import open_config, with_weights
from tests.released_models import VOCAB, edit_config, make_model, reloaded
from tests.support import cached_logits
from workers.data.source import Request
from workers.model.costs import costs
from workers.released.loading import load_released
from workers.released.saving import save_model

SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
ROPES = {
    "plain": {"rope_type": "default", "rope_theta": 500.0},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALED,
    "yarn": {"rope_type": "yarn"} | SCALED,
    "yarn in full": {"rope_type": "yarn", "beta_fast": 4, "beta_slow": 0.5, "truncate": False}
    | {"mscale": 2.0, "mscale_all_dim": 0.5}
    | SCALED,
}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
CASES = {
    **{
        f"{family}, {name}": (family, {"rope_parameters": {"rope_theta": 1000.0} | rope})
        for family in ("llama", "mistral", "qwen2", "qwen3")
        for name, rope in ROPES.items()
    },
    **{
        f"{family}, tied, in several files": (
            family,
            {"tie_word_embeddings": True, "shard": "30KB"},
        )
        for family in ("llama", "mistral", "qwen2", "qwen3", "gpt2")
    },
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama in bfloat16": ("llama", {"dtype": torch.bfloat16, "num_key_value_heads": 4}),
    "mistral with a window": ("mistral", {"sliding_window": 9}),
    "ministral": (
        "ministral",
        {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen2 with a late window": ("qwen2", LATE_WINDOW),
    "qwen3 with biases and a window": ("qwen3", LATE_WINDOW | {"attention_bias": True}),
    "gpt2, untied": (
        "gpt2",
        {"tie_word_embeddings": False, "layer_norm_epsilon": 0.1, "n_inner": 20},
    ),
}


def opened(folder):
    return with_weights(open_config(str(folder), 64, Request()), Request())[0]


def ours(folder, dtype="float32", device="cpu"):
    model = opened(folder)
    return load_released(model.config.model, model.files, device, dtype).requires_grad_(False)


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_those_of_transformers_cached_uncached_and_saved_again(case, tmp_path):
    family, keys = CASES[case]
    theirs, tokens = make_model(tmp_path / "in", family, **keys), torch.randint(VOCAB, (2, 70))
    assert (len(list((tmp_path / "in").glob("*.safetensors"))) > 1) == ("shard" in keys)
    expected, model = theirs(tokens).logits, ours(tmp_path / "in")
    assert costs(model.spec).parameters == theirs.num_parameters()
    save_model(model, opened(tmp_path / "in").tokenizer, tmp_path / "out")
    again = reloaded(tmp_path / "out")(tokens).logits
    for found in (model(tokens), cached_logits(model, tokens), again):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_config_in_the_older_form_gives_the_same_model(tmp_path):
    make_model(tmp_path, rope_parameters={"rope_theta": 500.0} | ROPES["yarn"])
    newer = opened(tmp_path).config.model
    edit_config(
        tmp_path, rope_parameters=None, rope_theta=500, rope_scaling={"type": "yarn"} | SCALED
    )
    assert opened(tmp_path).config.model == newer


def test_bfloat16_halves_the_weights_and_stays_close(tmp_path, device):
    theirs, tokens = make_model(tmp_path, "qwen3"), torch.randint(VOCAB, (1, 40))
    model, expected = ours(tmp_path, "bfloat16", device), theirs(tokens).logits
    assert model.embedding.weight.dtype == torch.bfloat16
    assert (model(tokens.to(device)).cpu() - expected).abs().mean() < 0.05 * expected.std()


def test_the_id_covers_the_weights_and_neither_the_name_nor_the_files(tmp_path):
    make_model(tmp_path / "a")
    make_model(tmp_path / "b", shard="30KB")
    first, second = (opened(tmp_path / name).weights.weights_id for name in "ab")
    make_model(tmp_path / "a", seed=1)
    assert first == second != opened(tmp_path / "a").weights.weights_id

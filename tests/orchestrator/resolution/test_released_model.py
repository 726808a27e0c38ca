"""A released model that we cannot compute exactly is refused before any job, with the cause."""

import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

from tests.released_models import edit_config, make_model, released_keys
from tests.suites import cli, run_here, select, write_suite
from tests.workers.data.corpora import LFS_POINTER


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    make_model(folder := tmp_path_factory.mktemp("model"), shard="60KB")
    return folder


@pytest.fixture
def model(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "model")


def refusal(folder, **keys):
    done = run_here(folder, **released_keys(folder, **keys))
    assert (done.status, (folder / "r.db").exists()) == (2, False), done.err
    return done.err


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor: 0.5 would change"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping: 50.0 would change"),
        ({"residual_multiplier": 0.2}, "residual_multiplier"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor: found no value"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "remote code"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"model_type": "gemma2"}, "its weights lack layers.0.post_feedforward_layernorm"),
        ({"intermediate_size": 41}, "is (48, 40), but config.json implies (48, 41)"),
        ({"num_hidden_layers": 3}, "its weights lack layers.2."),
        ({"num_hidden_layers": 1}, "its weights have layers.1."),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"vocab_size": 100}, "is (300, 48), but config.json implies (100, 48)"),
        ({"hidden_size": 2**20, "intermediate_size": 2**20}, "too large: its weights need"),
    ],
    ids=str,
)
def test_a_config_that_we_cannot_follow_is_refused(model, tmp_path, keys, cause):
    edit_config(model, **keys)
    assert cause in refusal(tmp_path)


def pickle_only(model, shard):
    for file in model.glob("model*"):
        file.unlink()
    (model / "pytorch_model.bin").write_bytes(b"never read")


def quantise(model, shard):
    save_file({name: each.to(torch.int8) for name, each in load_file(shard).items()}, shard)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (pickle_only, "only in a pickle (pytorch_model.bin)"),
        (quantise, "it is quantised"),
        (lambda _, shard: shard.unlink(), "a shard is missing"),
        (lambda _, shard: shard.write_bytes(shard.read_bytes()[:-9]), "not a complete safetensors"),
        (lambda _, shard: shard.write_text(LFS_POINTER), "Git LFS pointer"),
        (lambda model, _: (model / "tokenizer.json").write_text(LFS_POINTER), "Git LFS pointer"),
        (lambda model, _: (model / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda model, _: (model / "config.json").unlink(), "no config.json"),
        (lambda model, _: next(model.glob("*.index.json")).write_text("{"), "not a complete index"),
    ],
)
def test_files_that_we_cannot_load_are_refused(model, tmp_path, damage, cause):
    damage(model, max(model.glob("*.safetensors")))
    assert cause in refusal(tmp_path)


def test_a_gated_model_is_refused_as_such(tmp_path, monkeypatch):
    def gated(url, **_):
        raise GatedRepoError("401", response=Mock(headers={}))

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", gated)
    assert "it is gated" in refusal(tmp_path, scales="{s: {model: some/one, context: 8}}")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"variants": "[released, mla]"}, "mla: a released model cannot be converted"),
        ({"scales": "{s: {model: model, context: 8, layers: 2}}"}, "has its own shape"),
        ({"scales": "{s: {model: model}}"}, "context: this key is required"),
        ({"scales": "{s: {model: model/config.json, context: 8}}"}, "name the folder"),
        ({"tasks": "{pairs: {kind: recall}}"}, "which is a recall task"),
        ({"tasks": "{text: {corpus: test.txt, test: test.txt}}"}, "is also in the corpus"),
        ({"seeds": "{within: 1}"}, "no task is trained"),
    ],
    ids=str,
)
def test_a_suite_that_does_not_suit_a_released_model_is_refused(model, tmp_path, keys, cause):
    assert cause in refusal(tmp_path, **keys)


def test_a_long_context_gets_a_warning_unless_there_are_no_positions_for_it(model, tmp_path):
    keys = released_keys(tmp_path, scales="{s: {model: model, context: 129}}")
    edit_config(model, trained_by="someone")
    planned = cli("plan", write_suite(tmp_path, **keys), "--db", tmp_path / "r.db")
    assert "context 129 is beyond the model's own 128" in planned.err
    assert 'are ignored: ["trained_by"]' in planned.err
    shutil.rmtree(model)
    make_model(model, "gpt2")
    assert "positions for only 96 tokens" in refusal(tmp_path, **keys)


def test_trained_and_released_models_share_a_suite_and_the_released_one_is_timed(model, tmp_path):
    keys = released_keys(
        tmp_path,
        variants="[mha, released]",
        seeds="0",
        scales="{own: {layers: 1, width: 16, heads: 2, context: 16}, small: {model: model, "
        "context: 32, variants: released, decode: {contexts: 64, turns: 1}}}",
        tasks="{text: {corpus: corpus.txt, test: test.txt}}",
        train="{steps: 2}",
    )
    assert run_here(tmp_path, **keys).status == 0
    assert select(tmp_path, "SELECT variant, model, train_tokens, vocab, status FROM results") == [
        ("mha", None, 512, 256, "done"),
        ("released", "model", 0, 300, "done"),
    ]
    timed = select(tmp_path, "SELECT variant, kernel, cache_bytes FROM decode_results")
    assert timed == [("released", "numba", 2 * 2 * 2 * 16 * 64 * 4)]
    assert cli("check", "released", "--suite", tmp_path / "suite.yaml").status == 0

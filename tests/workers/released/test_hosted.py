"""Models that only `transformers` runs go through suites, and score what they score there."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import qkvbench
from orchestrator.executors.nodes import Demand, Node
from orchestrator.resolution.released_config import read_config
from tests.orchestrator.resolution.test_released_model import refusal
from tests.released_models import (
    LLAMA,
    edit_config,
    make_model,
    released_keys,
    their_loss,
    their_tokenizer,
)
from tests.suites import cli, run_here, select, write_suite
from tests.workers.released.test_loading import opened
from workers.errors import InputError
from workers.released import loading
from workers.spec.resources import Resources

VARIANTS = "[released, {name: short, window: 4}, {name: packed, cache: int4}]"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def right_loss(folder):
    return pytest.approx(their_loss(folder / "model", (folder / "test.txt").read_text(), 32), 1e-5)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("granitemoe", EXPERTS | {"logits_scaling": 0.5, "head_dim": 12}),
        ("gemma2", {"sliding_window": 9, "attn_logit_softcapping": 0.5}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
        ("llama", {"hidden_act": "gelu"}),
    ],
)
def test_a_suite_scores_checks_and_loads_it(tmp_path, family, keys):
    theirs = make_model(tmp_path / "model", family, **keys)
    keys = released_keys(tmp_path, variants=VARIANTS, decode="{contexts: 64}")
    done = run_here(tmp_path, **keys)
    assert done.status == 0, done.err
    own, *others = select(tmp_path, "SELECT loss, kl, parameters, backend, run_id FROM results")
    assert own[:4] == (right_loss(tmp_path), 0, theirs.num_parameters(), "transformers")
    assert [row[1] > 1e-5 for row in others] == [True, True]
    assert "this is no timing" in done.err
    assert not select(tmp_path, "SELECT * FROM decode_results")
    assert cli("check", "packed", "--suite", tmp_path / "suite.yaml").status == 0
    words = their_tokenizer(tmp_path / "model")
    prompt = words("the first", return_tensors="pt").input_ids
    written = theirs.generate(prompt, max_new_tokens=5, do_sample=False)[0, prompt.shape[1] :]
    loaded = qkvbench.load(own[4], db=tmp_path / "r.db")
    assert loaded.generate("the first", 5) == words.decode(written)


def test_both_backends_agree_and_are_never_in_one_comparison(tmp_path):
    make_model(tmp_path / "model")
    scales = (
        "{a: {model: model, context: 32}, b: {model: model, context: 32, backend: transformers}}"
    )
    keys = released_keys(tmp_path, variants=VARIANTS, scales=scales)
    assert run_here(tmp_path, **keys).status == 0
    rows = select(tmp_path, "SELECT comparison_id, backend, loss, kl, cache_bytes FROM results")
    assert [row[1] for row in rows] == 3 * ["native"] + 3 * ["transformers"]
    assert len({row[:2] for row in rows}) == len({row[0] for row in rows}) == 2
    assert [row[2:] for row in rows[3:]] == [pytest.approx(row[2:], abs=1e-4) for row in rows[:3]]


def test_plan_gives_the_bytes_that_a_step_reads_in_place_of_a_timing(tmp_path):
    make_model(tmp_path / "model", hidden_act="gelu")
    suite = write_suite(tmp_path, **released_keys(tmp_path, decode="{contexts: 64}"))
    planned, token = cli("plan", suite, "--db", tmp_path / "r.db"), 2 * 2 * 2 * 16 * 2
    assert f"released {64 * token:,}; short {4 * token:,}" in " ".join(planned.err.split())
    assert "0 of 0 timing jobs" in planned.err


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"variants": "[released, mqa]"}, "only the native backend converts and recovers"),
        ({"variants": "[released, cla-2]"}, "only the native backend converts and recovers"),
        ({"variants": "[released, mamba2]"}, "only the native backend converts and recovers"),
        ({"scales": "{s: {model: model, context: 8, backend: native}}"}, 'hidden_act: "gelu"'),
    ],
    ids=str,
)
def test_what_needs_our_backend_is_refused(tmp_path, keys, cause):
    make_model(tmp_path / "model", hidden_act="gelu")
    assert cause in refusal(tmp_path, **keys)


def test_a_table_of_positions_limits_the_context(tmp_path):
    make_model(tmp_path / "model", "gpt2")
    scales = "{s: {model: model, context: 97, backend: transformers}}"
    assert "positions for only 96 tokens" in refusal(tmp_path, scales=scales)


def test_the_id_covers_the_config(tmp_path):
    make_model(tmp_path, hidden_act="gelu")
    first = opened(tmp_path).weights.weights_id
    edit_config(tmp_path, transformers_version="4.0", _name_or_path="elsewhere")
    second = opened(tmp_path).weights.weights_id
    edit_config(tmp_path, rms_norm_eps=0.5)
    assert first == second != opened(tmp_path).weights.weights_id


def test_remote_code_is_passed_over_only_where_transformers_has_the_same_class():
    keys = LLAMA | {"model_type": "llama"}
    found = read_config(keys | {"auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"}}, 8)
    assert "LlamaForCausalLM as transformers defines it" in found.notes[0]
    with pytest.raises(InputError, match="remote code"):
        read_config(keys | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, 8)


def test_only_the_chosen_experts_count_in_a_step():
    keys = LLAMA | {"model_type": "mixtral"} | EXPERTS
    attention, router, expert = 48 * 16 * (4 + 2 + 2 + 4), 48 * 4, 3 * 48 * 40
    expected = 2 * (attention + router + 2 * expert) + 300 * 48
    assert read_config(keys, 8).model.hosted.matrix_entries == expected


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_text_decoder_of_a_multimodal_checkpoint_is_scored(tmp_path, family):
    import transformers

    make_model(folder := tmp_path / "model")  # for its tokenizer
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "depth": 1}
    vision |= {"num_attention_heads": 2, "num_heads": 2, "out_hidden_size": 48}
    text = LLAMA | {"layer_types": ["full_attention"] * 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    done = run_here(tmp_path, **released_keys(tmp_path))
    assert done.status == 0, done.err
    assert select(tmp_path, "SELECT loss FROM results")[0] == right_loss(tmp_path)


def test_weights_in_fp8_are_dequantised_unless_they_hold_scales_for_the_cache(tmp_path):
    make_model(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[f"{name}_scale_inv"] = torch.full([n // 8 for n in tensors[name].shape], 0.25)
        tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
    save_file(tensors, file)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    model = opened(tmp_path)
    found = loading.load_pretrained(model.config.model, model.files, "cpu", "float32").state_dict()
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(found[name], tensors[name].float() / 4)
    save_file(tensors | {"model.layers.0.self_attn.k_scale": torch.tensor(2.0)}, file)
    with pytest.raises(InputError, match="k_scale"):
        opened(tmp_path)


def test_a_model_too_large_for_one_gpu_is_spread_over_those_of_its_job(monkeypatch):
    """No GPU runs here. `transformers` plans the placement from the arguments that we give it."""
    from accelerate import infer_auto_device_map

    from workers.released.pretrained import without_weights

    keys = LLAMA | {"model_type": "llama", "num_hidden_layers": 12}
    spec = read_config(keys, 8, "transformers").model
    monkeypatch.setattr(loading, "usable_memory_bytes", lambda _: 3 * spec.hosted.parameters)
    monkeypatch.setattr(loading, "device_name", lambda _: "a GPU")
    monkeypatch.setattr(loading, "gpu_count", lambda: 2)
    with pytest.raises(InputError, match=r"more `resources\.gpus`"):
        loading.require_fit(spec, "cuda", "float32", gpus=1)
    loading.require_fit(spec, "cuda", "float32", gpus=2)
    room = loading._placing(spec, "cuda", "float32")["max_memory"]
    assert set(infer_auto_device_map(without_weights(json.dumps(keys)), room).values()) == {0, 1}
    assert loading._placing(spec, "cuda", "bfloat16") == {"device_map": "cuda"}
    demand = Demand.of(Resources(gpus=2).in_one_process(), "cuda", 1)
    assert (demand.ranks, demand.gpus) == (1, 2)
    assert [Node("", "", 8, gpus).holds(demand) for gpus in (1, 2, 5)] == [0, 1, 2]


def test_experts_in_mxfp4_are_dequantised(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    make_model(tmp_path, "gpt_oss", **sizes | EXPERTS)
    tensors = load_file(file := tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, _, rows = tensors.pop(name).shape
        # The code 3 is 1.5 in E2M1, and the scale 126 is a half.
        tensors[f"{name}_blocks"] = torch.full((experts, rows, 1, 16), 0x33, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, rows, 1), 126, dtype=torch.uint8)
    save_file(tensors, file)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    model = opened(tmp_path)
    found = loading.load_pretrained(model.config.model, model.files, "cpu", "float32")
    assert found.model.layers[0].mlp.experts.down_proj.unique().tolist() == [0.75]
    assert found(torch.arange(4)[None]).logits.isfinite().all()

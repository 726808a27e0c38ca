"""`balance: true` from a suite to a checkpoint that plain `transformers` loads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import qkvbench
from tests.released_models import (
    VOCAB,
    make_model,
    released_keys,
    reloaded,
    their_tokenizer,
)
from tests.suites import cli, run_here, select
from workers.spec.jobs import NOT_BALANCED

TOKENS = torch.randint(VOCAB, (2, 30), generator=torch.Generator().manual_seed(0))
TEMPLATE = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
VARIANTS = """[int4, {name: same, balance: true}, {name: packed, cache: int4, balance: true},
  {name: short, window: 4, balance: true}]"""
KEYS = {
    "scales": "{small: {model: model, context: 32, calibration_tokens: 128}}",
    "tasks": "{text: {corpus: corpus.txt, test: test.txt}}",
}


def make_uneven_model(folder, family, dtype):
    """Save a model in which one channel of each key is 64 times as large, and its query small."""
    sizes = {"hidden_size": 64, "num_key_value_heads": 4} if family == "gpt_neox" else {}
    model = make_model(folder, family, dtype=dtype, **sizes)
    if family == "gpt_neox":  # For each head, it has a query, a key and a value.
        for layer in model.gpt_neox.layers:
            for weight in layer.attention.query_key_value.parameters():
                weight.unflatten(0, (4, 3, -1))[:, 0, 5] /= 64
                weight.unflatten(0, (4, 3, -1))[:, 1, 5] *= 64
    elif family == "gpt2":  # Its keys get a large mean instead.
        for block in model.transformer.h:
            block.attn.c_attn.bias.chunk(3)[1][5::12] = 64
    else:
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight[5::8] /= 64
            layer.self_attn.k_norm.weight[5::8] *= 64
    model.to(dtype).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)


@pytest.fixture(
    scope="module",
    params=[("qwen3", torch.bfloat16), ("gpt2", torch.float32), ("gpt_neox", torch.float16)],
    ids=lambda each: each[0],
)
def folder(request, tmp_path_factory):
    """GPT-NeoX runs on the backend of `transformers`, and the others on our own."""
    folder = tmp_path_factory.mktemp("balanced")
    make_uneven_model(folder / "model", *request.param)
    budget = "{steps: 2, batch: 2}"  # which would recover a conversion
    done = run_here(folder, **released_keys(folder, variants=VARIANTS, train=budget, **KEYS))
    assert done.status == 0, done.err
    assert done.err.count("balancing on 128 tokens") == 1
    return folder


def column(folder, name):
    return dict(select(folder, f"SELECT variant, {name} FROM results"))


def test_variants_share_one_balancing_that_keeps_the_model_and_lowers_the_kl(folder):
    kl, weights = column(folder, "kl"), column(folder, "weights")
    assert kl["same"] < 1e-6
    assert kl["packed"] < kl["int4"] / 5
    assert weights["same"] == weights["packed"] == weights["short"] != weights["int4"]
    assert not any(column(folder, "train_tokens").values())


def test_the_saved_model_is_an_ordinary_checkpoint_with_the_same_logits(folder, tmp_path):
    done = cli("save", column(folder, "run_id")["packed"], tmp_path, "--db", folder / "r.db")
    assert done.status == 0, done.err
    model, released = reloaded(tmp_path), reloaded(folder / "model")
    assert type(model) is type(released)
    torch.testing.assert_close(model(TOKENS).logits, released(TOKENS).logits, atol=1e-4, rtol=0)
    new, old = (load_file(each / "model.safetensors") for each in (tmp_path, folder / "model"))
    assert {name: each.dtype for name, each in new.items()} == {n: e.dtype for n, e in old.items()}
    largest = [max(each.abs().max() for each in tensors.values()) for tensors in (new, old)]
    assert largest[0] < largest[1] / 4
    assert (tmp_path / "chat_template.jinja").read_text() == TEMPLATE
    saved, own = (json.loads((e / "config.json").read_text()) for e in (tmp_path, folder / "model"))
    assert saved.items() >= {k: v for k, v in own.items() if k != "transformers_version"}.items()


def test_a_balanced_model_generates_what_the_released_one_does(folder):
    tokenizer = their_tokenizer(folder / "model")
    prompt = tokenizer("the quick", return_tensors="pt").input_ids
    tokens = reloaded(folder / "model").generate(prompt, max_new_tokens=8)[0]
    model = qkvbench.load(column(folder, "run_id")["same"], db=folder / "r.db", device="cpu")
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    assert " the quick" + model.generate("the quick", 8) == expected


def test_the_chat_template_is_saved_even_if_the_models_folder_is_gone(folder, tmp_path):
    away = shutil.move(folder / "model", tmp_path / "away")
    try:
        qkvbench.save(column(folder, "run_id")["same"], tmp_path / "out", db=folder / "r.db")
    finally:
        shutil.move(away, folder / "model")
    messages = [{"role": "user", "content": "hi"}]
    assert their_tokenizer(tmp_path / "out").apply_chat_template(messages, tokenize=False) == "<hi>"


def test_a_refusal_fails_only_the_balanced_variants_and_is_found_once(tmp_path):
    model = make_model(tmp_path / "model", "olmo", clip_qkv=2.0)  # Scaled keys would be clipped.
    model.model.layers[0].self_attn.k_proj.weight[::8] /= 64
    model.save_pretrained(tmp_path / "model")
    done = run_here(tmp_path, **released_keys(tmp_path, variants=VARIANTS, **KEYS))
    assert done.err.count("balancing on") == 1
    errors = select(tmp_path, "SELECT error FROM jobs WHERE status != 'done'")
    assert [each.startswith(f"{NOT_BALANCED}: ") for each in errors] == [True] * 3


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"variants": "[{name: x, kv_heads: 1, balance: true}]"}, "balance: a conversion"),
        ({"tasks": "{text: {test: test.txt}}"}, "corpus: "),
        (
            {"scales": "{new: {layers: 1, width: 32, heads: 4, context: 32}}"},
            "only a released model can be balanced",
        ),
    ],
)
def test_what_cannot_be_balanced_is_refused_before_any_job(tmp_path, keys, words):
    make_model(tmp_path / "model")
    keys = KEYS | {"variants": "[{name: x, balance: true}]", "train": "{steps: 2}"} | keys
    done = run_here(tmp_path, **released_keys(tmp_path, **keys))
    assert (done.status, words in done.err) == (2, True), done.err

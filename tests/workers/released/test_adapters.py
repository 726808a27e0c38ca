"""A LoRA adapter is applied, and a tied matrix may be stored under either of its names."""

import json
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from orchestrator.driver.bundle import open_bundle, write_bundle
from orchestrator.driver.options import Options
from orchestrator.resolution.released_model import open_config, with_weights
from orchestrator.suite.loading import load_suite
from tests.released_models import VOCAB, make_model, released_keys
from tests.suites import write_suite
from tests.workers.released.test_loading import opened, ours
from workers.backends.loading import released_backend
from workers.data.source import Request
from workers.errors import InputError

TOKENS = torch.arange(20)[None] * 7 % VOCAB
NAME = "base_model.model.model.layers.{}.self_attn.v_proj.lora_{}.weight"


def write_adapter(folder, layers=(0, 1), **keys):
    """Write an adapter of rank 2, and return what it adds to each layer's W_V."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 8, "target_modules": ["v_proj"]}
    config |= {"base_model_name_or_path": "base"} | keys
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    parts = {n: {"A": torch.randn(2, 48) / 5, "B": torch.randn(32, 2) / 5} for n in layers}
    named = {NAME.format(n, key): each for n in layers for key, each in parts[n].items()}
    save_file(named, folder / "adapter_model.safetensors")
    return [8 / 2 * each["B"] @ each["A"] for each in parts.values()]


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize("place", ["base", "runs/tuned"])
def test_an_adapter_adds_its_product_to_the_weights(tmp_path, backend, place):
    theirs = make_model(tmp_path / "base", dtype=torch.bfloat16)
    for layer, change in zip(theirs.model.layers, write_adapter(tmp_path / place), strict=True):
        layer.self_attn.v_proj.weight += change
    request = Request(tmp_path)
    model, _ = with_weights(open_config(place, 32, request, backend), request)
    loaded = released_backend(model.config.model, model.files, "cpu", "float32")
    found = loaded.logits(loaded.read(TOKENS)[0])
    torch.testing.assert_close(found, theirs(TOKENS).logits[0], atol=1e-4, rtol=0)


def test_the_id_covers_the_adapter_and_not_its_place(tmp_path):
    make_model(base := tmp_path / "base")
    ids = [opened(base).weights.weights_id]
    for folder, alpha in (tmp_path / "tuned", 8), (tmp_path / "tuned", 4), (base, 8):
        write_adapter(folder, lora_alpha=alpha)
        ids.append(opened(folder).weights.weights_id)
    assert (len(set(ids)), ids[1]) == (3, ids[3])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"layers": (0,)}, "its adapter: its weights lack .*layers.1.self_attn.v_proj.lora_A"),
        ({"layers": (0, 1, 2)}, "its adapter: its weights have .*layers.2"),
        ({"r": 3}, "its adapter: .*size mismatch"),
        ({"peft_type": "PROMPT_TUNING"}, "only LORA is applied"),
        ({"target_modules": ["v_proj", "lm_head"]}, "which the model ties"),
        ({"modules_to_save": ["embed_tokens"]}, "which the model ties"),
    ],
    ids=str,
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, keys, cause):
    make_model(tmp_path, tie_word_embeddings=True)
    write_adapter(tmp_path, **keys)
    with pytest.raises(InputError, match=cause):
        opened(tmp_path)


def test_an_adapter_in_a_pickle_is_refused(tmp_path):
    make_model(tmp_path)
    write_adapter(tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match=r"only in a pickle \(adapter_model.bin"):
        opened(tmp_path)


@pytest.mark.parametrize("base", ["base", "{}/base", "../{.name}/base"])
def test_a_submission_takes_the_adapter_and_its_model(tmp_path, base):
    make_model(tmp_path / "base")
    write_adapter(tmp_path / "model", base_model_name_or_path=base.format(tmp_path))
    suite = load_suite(write_suite(tmp_path, **released_keys(tmp_path)))
    write_bundle(suite, Options(db="r.db"), tmp_path / "sent.zip")
    zipfile.ZipFile(tmp_path / "sent.zip").extractall(head := tmp_path / "head")
    sent = opened(head / open_bundle(head)[0].suite.scales["small"].model)
    assert sent.checkpoint.base.startswith(str(head))
    assert sent.weights.weights_id == opened(tmp_path / "model").weights.weights_id


def test_a_tied_matrix_may_be_stored_as_the_output_layer(tmp_path):
    theirs = make_model(tmp_path, tie_word_embeddings=True)
    usual, tensors = opened(tmp_path).weights, load_file(file := tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    expected = theirs(TOKENS).logits
    save_file(tensors, file)
    assert opened(tmp_path).weights.weights_id == usual.weights_id
    torch.testing.assert_close(ours(tmp_path)(TOKENS), expected, atol=1e-4, rtol=0)


def test_an_adapter_on_the_hub_names_its_model_and_revision(tmp_path, monkeypatch):
    def snapshot(name, revision, lacking):
        """Return a model's folder in the hub's cache, which also records the files it lacks."""
        root, commit = tmp_path / f"models--some--{name}", 40 * "a"
        for path in (f"refs/{revision}", *(f".no_exist/{commit}/{file}" for file in lacking)):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(commit)
        return root / "snapshots" / commit

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    make_model(base := snapshot("model", "old", ()))
    lora = snapshot("lora", "main", ("tokenizer.json", "tokenizer_config.json"))
    write_adapter(lora, base_model_name_or_path="some/model", revision="old")
    found = opened("some/lora").weights
    write_adapter(base)
    assert (found.location, found.weights_id) == ("some/lora", opened(base).weights.weights_id)

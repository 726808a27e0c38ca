"""Models come out again: loaded, generating, and saved for `transformers`."""

import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

import qkvbench
from tests.released_models import (
    make_model,
    released_keys,
    reloaded,
    their_loss,
    their_tokenizer,
    tokenizer_json,
)
from tests.suites import cli, run_here, select
from tests.support import model_spec, prose
from workers.released.saving import expressed
from workers.scoring.generation import Sampling
from workers.storage import Storage

VARIANTS = """[mha, gqa-2, mqa, q=k-v, q-k=v, q=k=v, q-mqa, mla, local-global, swa,
  {name: unrotated, share: kv, kv_heads: 2, unrotated_value: true},
  {name: normed, share: qk, qk_norm: true}]"""
SCALES = """{
  llama: {layers: 2, width: 32, heads: 4, context: 32, tasks: bytes,
    variants: [mha, gqa-2, mqa, q=k-v, q-k=v, mla, local-global, swa, unrotated, normed]},
  gpt2: {layers: 1, width: 32, heads: 4, context: 32, style: gpt2, vocab: 320, tasks: words,
    variants: [mha, gqa-2, q-k=v, q=k=v, q-mqa]}}"""
TASKS = """{bytes: {corpus: corpus.txt, test: test.txt},
  words: {corpus: corpus.txt, test: test.txt, tokenizer: tokenizer.json}}"""
TEXT = prose(60)[::-1] + " ÿ é </s>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "test.txt").write_text(TEXT)
    (folder / "tokenizer.json").write_text(tokenizer_json())
    train = "{steps: 12, batch: 4, lr: 2e-2}"
    done = run_here(folder, variants=VARIANTS, seeds="0", scales=SCALES, tasks=TASKS, train=train)
    assert done.status == 0, done.err
    return folder


def run_of(folder, scale, variant):
    (row,) = select(
        folder,
        f"SELECT run_id, loss FROM results WHERE scale = '{scale}' AND variant = '{variant}'",
    )
    return row


@pytest.mark.parametrize(
    ("scale", "variant", "growth"),
    [
        *(
            ("llama", name, None)
            for name in ("mha", "gqa-2", "mqa", "q=k-v", "swa", "local-global", "normed")
        ),
        ("llama", "unrotated", 2),
        ("gpt2", "mha", None),
        *(("gpt2", name, 2) for name in ("gqa-2", "q-k=v", "q=k=v")),
        ("gpt2", "q-mqa", 8),
    ],
)
def test_a_saved_model_has_our_test_loss_in_transformers(folder, tmp_path, scale, variant, growth):
    run_id, loss = run_of(folder, scale, variant)
    done = cli("save", run_id[:8], tmp_path, "--db", folder / "r.db")
    assert done.status == 0, done.err
    assert (
        f"its cache is {growth} times as large" if growth else "Wrote"
    ) in done.err.splitlines()[0]
    start = reloaded(tmp_path).config.bos_token_id
    assert their_loss(tmp_path, TEXT, 32, start) == pytest.approx(loss, abs=1e-5)


def test_a_saved_model_can_be_scored_as_a_released_one(folder, tmp_path):
    run_id, loss = run_of(folder, "gpt2", "q-mqa")
    qkvbench.save(run_id, tmp_path / "model", db=folder / "r.db")
    keys = released_keys(tmp_path, variants="released")
    (tmp_path / "test.txt").write_text(TEXT)
    assert run_here(tmp_path, **keys).status == 0
    assert select(tmp_path, "SELECT loss FROM results") == [pytest.approx(loss, abs=1e-5)]


@pytest.mark.parametrize(
    ("variant", "words"), [("mla", "the mixer mla"), ("q-k=v", "unrotated_value")]
)
def test_other_designs_are_refused_by_name_and_nothing_is_written(folder, tmp_path, variant, words):
    done = cli(
        "save", run_of(folder, "llama", variant)[0], tmp_path / "out", "--db", folder / "r.db"
    )
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert f"{variant} cannot be saved" in done.err
    assert words in done.err


@pytest.mark.parametrize(
    ("variant", "shape", "words"),
    [
        ("gated", {}, "an output gate"),
        ({"rope_fraction": 0.5}, {}, "RoPE on a part"),
        ("mha", {"convolution": 4}, "a convolution"),
        ("mha", {"style": "original"}, "style original"),
        ("mha", {"positions": "none"}, "none positions"),
        ("swa", {"style": "gpt2", "head_dim": 8}, "a window in style gpt2"),
    ],
)
def test_every_part_that_transformers_lacks_is_named(variant, shape, words):
    with pytest.raises(qkvbench.InputError, match=words):
        expressed(model_spec(variant, **shape))


def test_save_never_overwrites(folder, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    done = cli("save", run_of(folder, "llama", "mha")[0], tmp_path, "--db", folder / "r.db")
    assert (done.status, (tmp_path / "config.json").read_text()) == (2, "mine")


@pytest.mark.parametrize("variant", ["mla", "q-k=v", "swa"])
def test_greedy_text_from_the_fast_path_is_that_of_full_passes(folder, variant):
    run_id = run_of(folder, "llama", variant)[0]
    model, tokens = qkvbench.load(run_id, db=folder / "r.db", device="cpu"), list(b"the qu")
    for _ in range(40):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    expected = bytes(tokens[6:]).decode()
    assert [model.generate("the qu", 40) for _ in range(2)] == [expected] * 2
    assert model.kernel == "numba"
    assert (
        cli("generate", run_id, "the qu", "--max-tokens", 40, "--db", folder / "r.db").out
        == f"{expected}\n"
    )


def test_sampling_repeats_with_a_seed_and_follows_the_probabilities(folder):
    model = qkvbench.load(run_of(folder, "llama", "mha")[0], db=folder / "r.db")
    first, again, other = (model.generate("", 30, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    logits, random = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), torch.Generator().manual_seed(0)
    for keys, expected in (
        ({"temperature": 1, "top_p": 0.7}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 0.5, "top_k": 3}, [0, 0.746, 0.067, 0.187]),
    ):
        drawn = Counter(Sampling(**keys).choose(logits, random) for _ in range(2000))
        assert [drawn[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=0.03)


def test_a_released_model_writes_what_transformers_writes_even_from_another_cache(
    tmp_path, monkeypatch
):
    theirs, tokenizer = make_model(tmp_path / "model"), their_tokenizer(tmp_path / "model")
    run_here(tmp_path, **released_keys(tmp_path, variants="released"))
    prompt = tokenizer("the quick", return_tensors="pt").input_ids
    expected = tokenizer.decode(
        theirs.generate(prompt, max_new_tokens=20)[0], skip_special_tokens=True
    )
    (run_id,) = select(tmp_path, "SELECT run_id FROM results")
    monkeypatch.setenv("QKVBENCH_DATA", str(tmp_path / "data"))
    assert (
        " the quick" + qkvbench.load(run_id, db=tmp_path / "r.db").generate("the quick", 20)
        == expected
    )
    shutil.rmtree(tmp_path / "data")
    make_model(tmp_path / "model", seed=1)
    with pytest.raises(qkvbench.InputError, match="no longer those that were scored"):
        qkvbench.load(run_id, db=tmp_path / "r.db")


def test_weights_of_format_0002_load_with_the_tokenizer_that_they_were_trained_with(
    folder, tmp_path, monkeypatch
):
    run_id, db = run_of(folder, "gpt2", "mha")[0], folder / "r.db"
    expected = qkvbench.load(run_id, db=db).generate("the", 9)
    (location,) = select(folder, f"SELECT weights FROM results WHERE run_id = '{run_id}'")
    db = tmp_path / "r.db"
    assert cli("import", folder / "r.db", "--db", db).status == 0
    with closing(sqlite3.connect(db)) as store, store:
        bare = Storage(str(tmp_path)).save_weights(run_id, load_file(location))
        store.execute("UPDATE runs SET weights = ? WHERE id = ?", [bare, run_id])
    with pytest.raises(qkvbench.InputError, match="name it with --tokenizer"):
        qkvbench.load(run_id, db=db)
    monkeypatch.chdir(folder)
    assert qkvbench.load(run_id, db=db).generate("the", 9) == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("0" * 20, "a"), "has no run"),
        (("%", "a"), "has no run"),
        ((None, "a", "--max-tokens", 33), "positions for 32 tokens"),
        ((None, "a", "--temperature", -1), "temperature: must be"),
        ((None, "a", "--top-k", 5), "give a temperature"),
    ],
)
def test_bad_requests_are_refused(folder, arguments, words):
    run_id = arguments[0] or run_of(folder, "gpt2", "mha")[0]
    done = cli("generate", run_id, *arguments[1:], "--db", folder / "r.db")
    assert (done.status, words in done.err) == (2, True), done.err


def test_a_conversion_whose_weights_are_lost_is_made_again_exactly(tmp_path, monkeypatch):
    monkeypatch.setenv("QKVBENCH_DATA", str(data := tmp_path / "data"))
    make_model(tmp_path / "model")
    keys = released_keys(
        tmp_path,
        variants="[mqa]",
        scales="{small: {model: model, context: 32, calibration_tokens: 64}}",
        tasks="{text: {corpus: corpus.txt, test: test.txt}}",
    )
    assert run_here(tmp_path, **keys).status == 0
    ((run_id, location),) = select(tmp_path, "SELECT run_id, weights FROM results")
    db, stored = tmp_path / "r.db", load_file(location)
    shutil.rmtree(tmp_path / "r.db.storage")
    rebuilt = qkvbench.load(run_id, db=db, device="cpu").module.state_dict()
    assert stored
    assert all(torch.equal(rebuilt[name], tensor) for name, tensor in stored.items())
    shutil.rmtree(data)
    with pytest.raises(qkvbench.InputError, match="run its suite with --rebuild-weights"):
        qkvbench.load(run_id, db=db)

"""A released model reads a text with its own start token, special tokens and length."""

import io
import json
import math
from types import SimpleNamespace

import pytest
import sentencepiece

from orchestrator.resolution.model_tokens import open_tokenizer
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.suite.loading import load_suite
from tests.chat_models import make_chat_model, make_tokenizer, mean_loss, window_nats
from tests.released_models import VOCAB, make_model, their_tokenizer
from tests.suites import run_here, select, write_suite
from tests.support import prose
from workers.data.corpus import language_source
from workers.data.downstream import _tokenizer_identity
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.source import Request
from workers.errors import InputError
from workers.spec.base import digest
from workers.spec.settings import LanguageSettings
from workers.tasks.language import LanguageTask

PAGE, LINE = prose(60)[::-1], "the quick brown fox"
KEYS = {"variants": "[released]", "scales": "{m: {model: model, context: 32}}", "train": "none"}


def scored(folder, text, columns="loss", task="{test: text.txt}", **keys):
    (folder / "text.txt").write_text(text)
    done = run_here(folder, **KEYS | {"tasks": f"{{t: {task}}}"} | keys)
    assert done.status == 0, done.err
    return select(folder, f"SELECT {columns} FROM results ORDER BY position"), done.err


def opened(folder):
    return open_tokenizer("model", VOCAB, (), Request(folder))[0]


def windows_after(prefix, tokenizer, text):
    ids, size = tokenizer(text, add_special_tokens=False).input_ids, 33 - len(prefix)
    return [[*prefix, *ids[n : n + size]] for n in range(0, len(ids), size)]


@pytest.mark.parametrize(
    ("adds", "keys", "prefix"),
    [
        ("<s> $A", {}, [0]),
        ("<s> $A </s>", {}, [0]),
        ("<turn> $A", {"bos_token": None}, [2]),
        ("<turn> <s> $A", {}, [2, 0]),
    ],
)
def test_every_window_follows_what_the_tokenizer_puts_first(tmp_path, adds, keys, prefix):
    tokenizer = make_chat_model(tmp_path / "model", make_tokenizer(adds, **keys))
    nats = window_nats(tmp_path / "model", windows_after(prefix, tokenizer, PAGE))
    nats = [float(each) for window in nats for each in window[len(prefix) - 1 :]]
    assert len(nats) > 64
    assert scored(tmp_path, PAGE)[0] == [pytest.approx(sum(nats) / len(nats), abs=1e-4)]
    assert opened(tmp_path).encode("") == prefix  # as a pass key's prompt starts


def test_no_start_token_is_forced_on_a_tokenizer_that_adds_none(tmp_path):
    tokenizer = make_chat_model(tmp_path / "model", make_tokenizer("$A"))
    ids = [0, *tokenizer(PAGE).input_ids]
    expected = mean_loss(tmp_path / "model", [ids[n : n + 33] for n in range(0, len(ids) - 1, 32)])
    assert scored(tmp_path, PAGE)[0] == [pytest.approx(expected, abs=1e-4)]


@pytest.mark.parametrize("adds", ["<s> $A", "$A"])
def test_a_corpus_s_held_out_text_is_read_as_a_test_is(tmp_path, adds):
    make_chat_model(tmp_path / "model", make_tokenizer(adds))
    (tmp_path / "corpus.txt").write_text(prose(900) + PAGE)
    task = f"{{corpus: corpus.txt, holdout: {{max_bytes: {len(PAGE)}, fraction: 0.4}}}}"
    (held_out, test), _ = scored(tmp_path, PAGE, tasks=f"{{a: {task}, b: {{test: text.txt}}}}")
    assert held_out == test


def test_calibration_and_recovery_read_windows_that_follow_the_start_token(tmp_path):
    (tmp_path / "corpus.txt").write_text(prose(900))
    found = []
    for adds in "$A", "<s> $A":
        make_chat_model(tmp_path / "model", make_tokenizer(adds))
        request = Request(tmp_path, tokenizer=opened(tmp_path))
        source = language_source(LanguageSettings(corpus="corpus.txt"), request)
        inputs, _ = LanguageTask(source.data, source.arrays, 32, 0).batch(0, 4)
        found.append((inputs, source.data.without_test().fingerprint))
    (plain, plain_id), (started, started_id) = found
    assert (started[:, 0] == 0).all()
    assert (plain[:, 0] != 0).all()
    assert started[:, 1:].equal(plain[:, 1:])
    assert started_id != plain_id


def test_a_token_that_the_model_lacks_is_refused_only_where_the_text_has_it(tmp_path):
    tokenizer = make_chat_model(tmp_path / "model", make_tokenizer(pad_token="<pad>"))
    assert tokenizer.pad_token_id == VOCAB
    expected = mean_loss(tmp_path / "model", [tokenizer(LINE).input_ids])
    assert scored(tmp_path, LINE)[0] == [pytest.approx(expected, abs=1e-4)]
    with pytest.raises(InputError, match="has the token '<pad>', which is number 300"):
        opened(tmp_path).encode("a <pad>")


def test_a_short_text_is_scored_and_sized_at_its_own_length(tmp_path):
    length = len(make_chat_model(tmp_path / "model")(LINE).input_ids) - 1
    variants, task = "[released, {name: w, window: 24}]", "{test: text.txt, long_contexts: [64]}"
    rows, warnings = scored(tmp_path, LINE, "context, cache_bytes", task, variants=variants)
    assert rows == [(length, length * 2 * 2 * 2 * 16 * 2)] * 2
    assert f"fills only {length} tokens of context 64" in " ".join(warnings.split())
    assert not select(tmp_path, "SELECT 1 FROM breakdowns WHERE name = 'loss_by_context'")


def test_a_range_of_windows_has_their_loss_and_their_bytes(tmp_path):
    tokenizer = make_chat_model(tmp_path / "model")
    windows = windows_after([0], tokenizer, PAGE)[1:3]
    nats = sum(each.sum().item() for each in window_nats(tmp_path / "model", windows))
    size = sum(len(tokenizer.decode(each[1:])) for each in windows)
    rows, _ = scored(tmp_path, PAGE, "loss, bits_per_byte", "{test: text.txt, windows: [1, 3]}")
    assert rows == [pytest.approx((nats / 64, nats / math.log(2) / size), abs=1e-4)]
    suite = write_suite(tmp_path, **KEYS, tasks="{t: {test: text.txt, windows: [90, 99]}}")
    with pytest.raises(InputError, match=r"windows: \[90, 99\] has none of"):
        resolve_entries(load_suite(suite))


@pytest.mark.parametrize(("adds", "was_right"), [("<s> $A", True), ("<s> $A </s>", False)])
def test_lm_eval_keeps_its_id_unless_its_prompts_had_an_end_token(tmp_path, adds, was_right):
    make_chat_model(tmp_path / "model", make_tokenizer(adds))
    description = (tmp_path / "model/tokenizer.json").read_text()
    stored = ModelTokenizer(description=description, separator=1, start=0, special_tokens=True)
    question = SimpleNamespace(request_type="loglikelihood", args=("the quick", " fox"))
    identity = _tokenizer_identity([question], opened(tmp_path))
    assert (digest(*identity) == digest(stored)) == was_right


def test_a_family_s_class_does_not_replace_the_rules_of_tokenizer_json(tmp_path):
    import tokenizers

    make_chat_model(tmp_path / "model")
    own = tokenizers.Tokenizer.from_file(str(tmp_path / "model/tokenizer.json"))
    rules = tokenizers.pre_tokenizers
    own.pre_tokenizer = rules.Sequence([rules.Split("e", "isolated"), own.pre_tokenizer])
    own.save(str(tmp_path / "model/tokenizer.json"))
    (tmp_path / "model/tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert opened(tmp_path).encode(prose(50)) == own.encode(prose(50)).ids


def write_merges(folder):
    make_tokenizer().backend_tokenizer.model.save(str(folder))
    return {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>"}


def write_sentencepiece(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose().splitlines()),
        model_writer=(written := io.BytesIO()),
        model_type="bpe",
        vocab_size=60,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    return {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}


@pytest.mark.parametrize("write", [write_merges, write_sentencepiece])
def test_a_tokenizer_needs_no_tokenizer_json(tmp_path, write):
    make_model(folder := tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(write(folder)))
    theirs = their_tokenizer(folder)(LINE).input_ids
    assert len(theirs) > 3
    assert opened(tmp_path).encode(LINE) == theirs


def test_a_tokenizer_s_own_code_is_never_run(tmp_path):
    make_model(folder := tmp_path / "model")
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    keys = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(keys))
    with pytest.raises(InputError, match="without remote code"):
        opened(tmp_path)
    assert not (tmp_path / "ran").exists()

"""Conversations go through the model's own template, in every form that people save them."""

import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from orchestrator.resolution.model_tokens import open_tokenizer
from tests.chat_models import (
    TEMPLATE,
    make_chat_model,
    make_tokenizer,
    mean_loss,
    turns,
    window_nats,
    write_records,
)
from tests.released_models import VOCAB
from tests.suites import run_here, select
from tests.support import prose
from workers.data.corpus import language_source, scored_text_source
from workers.data.source import Request
from workers.errors import InputError
from workers.spec.settings import LanguageSettings
from workers.tasks.base import UNSCORED
from workers.tasks.language import LanguageTask

WORDS = prose().split()
CHATS = [turns("who is it", "a fox"), turns("née 🦊", "the dog", "why", " ".join(WORDS[:60]))]
KEYS = {"variants": "[released]", "scales": "{m: {model: model, context: 64}}", "train": "none"}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": {"a": {"type": "number"}}}},
    {"type": "function", "function": {"name": "now", "parameters": {"zone": {"type": "string"}}}},
]
FUNCTIONS = [tool["function"] for tool in TOOLS]
CALL = {"name": "add", "arguments": {"a": 1}}
PLAIN = [
    {"role": "system", "content": "be\nbrief"},
    {"role": "user", "content": "add"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "1"},
    {"role": "assistant", "content": "one"},
]
API_CALL = {"name": "add", "arguments": '{"a": 1}'}
OPENAI = [
    {"role": "developer", "content": "be\nbrief"},
    PLAIN[1],
    {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": API_CALL}]},
    {"role": "tool", "tool_call_id": "c", "content": "1"},
    PLAIN[4] | {"refusal": None, "tool_calls": None},
]
PARTS = [{"type": "text", "text": "be"}, {"type": "text", "text": "brief"}]
LEGACY = [{"role": "assistant", "function_call": API_CALL}, {"role": "function", "content": "1"}]
SAID = {"human": "add", "function_call": json.dumps(CALL), "observation": "1", "gpt": "one"}
SHARE_GPT = [{"from": who, "value": text} for who, text in SAID.items()]
FORMS = {
    "plain": {"messages": PLAIN, "tools": TOOLS},
    "openai": {"messages": OPENAI, "tools": TOOLS},
    "parts": {"messages": [{"role": "system", "content": PARTS}, *PLAIN[1:]], "tools": TOOLS},
    "legacy": {"messages": [*PLAIN[:2], *LEGACY, PLAIN[4]], "functions": FUNCTIONS},
    "sharegpt": {"conversations": SHARE_GPT, "system": "be\nbrief", "tools": json.dumps(TOOLS)},
    "as a string": {"Messages": json.dumps(PLAIN), "tools": TOOLS},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_chat_model(folder := tmp_path_factory.mktemp("chat") / "model")
    return folder


@pytest.fixture
def folder(model, tmp_path):
    (tmp_path / "model").symlink_to(model)
    write_records(tmp_path / "chat.jsonl", [{"id": 1, "messages": each} for each in CHATS])
    return tmp_path


def request_for(folder, **keys):
    make_tokenizer(**keys).save_pretrained(folder / "words")
    return Request(folder, tokenizer=open_tokenizer("words", VOCAB, (), Request(folder))[0])


def prepared(folder, test="chat.jsonl", template=TEMPLATE, **keys):
    request = request_for(folder, chat_template=template)
    return scored_text_source(LanguageSettings(test=test, **keys), request)


def their_tokens(messages, **options):
    return make_tokenizer().apply_chat_template(messages, **options)["input_ids"]


def run(folder, task, columns, **keys):
    done = run_here(folder, **KEYS | {"tasks": f"{{t: {task}}}"} | keys)
    assert done.status == 0, done.err
    rows = select(folder, f"SELECT {columns} FROM results ORDER BY position")
    return rows, " ".join(done.err.split())


@pytest.mark.parametrize(
    ("form", "suffix"),
    [*((form, "jsonl") for form in FORMS), ("plain", "json"), ("openai", "parquet")],
)
def test_every_form_gives_the_tokens_of_transformers(tmp_path, form, suffix):
    path = tmp_path / f"chat.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist([FORMS[form]]), path)
    else:
        path.write_text(
            json.dumps([FORMS[form]], indent=1) if suffix == "json" else json.dumps(FORMS[form])
        )
    assert prepared(tmp_path, path.name).arrays["test"].tolist() == their_tokens(PLAIN, tools=TOOLS)


def test_a_data_set_of_the_hub_s_library_gives_the_same_tokens(tmp_path):
    (tmp_path / "set").mkdir()
    pq.write_table(pa.Table.from_pylist([FORMS["openai"]]), tmp_path / "set/test.parquet")
    tokens = prepared(tmp_path, f"hf:{tmp_path / 'set'}").arrays["test"]
    assert tokens.tolist() == their_tokens(PLAIN, tools=TOOLS)


def test_each_conversation_is_a_window_and_a_long_one_keeps_its_start(folder):
    windows = [their_tokens(each)[:65] for each in CHATS]
    nats = window_nats(folder / "model", windows)
    size = sum(len(make_tokenizer().decode(each, True).encode()) for each in windows)
    whole = torch.cat(nats)
    expected = whole.mean().item(), whole.sum().item() / math.log(2) / size, len(whole), 64
    task = "{test: chat.jsonl, tests: {more: chat.jsonl}}"
    rows, warnings = run(folder, task, "loss, bits_per_byte, scored_tokens, context")
    assert rows == [pytest.approx(expected, abs=1e-4)] * 2
    assert "of its 2 conversations, 1 exceed context 64" in warnings


@pytest.mark.parametrize("adds", ["<s> $A", "$A"])
def test_a_rendered_conversation_scores_as_its_record_does(tmp_path, adds):
    tokenizer = make_chat_model(
        tmp_path / "model", make_tokenizer(adds, bos_token="<turn>" if adds == "$A" else "<s>")
    )
    write_records(tmp_path / "chat.jsonl", [{"dialogue": CHATS[0]}])
    (tmp_path / "chat.txt").write_text(tokenizer.apply_chat_template(CHATS[0], tokenize=False))
    task = "{test: chat.txt, tests: {records: {test: chat.jsonl, field: dialogue}}}"
    (text, records), _ = run(tmp_path, task, "loss, context, bits_per_byte")
    ids = tokenizer.apply_chat_template(CHATS[0])["input_ids"]
    assert text == pytest.approx(records)
    assert text[:2] == pytest.approx((mean_loss(tmp_path / "model", [ids]), len(ids) - 1), abs=1e-4)


MARKED = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}",
)
# As Mistral's does, this writes the system prompt in the last question.
MOVING = TEMPLATE.replace("in messages %}", "in messages[1:] %}").replace(
    "{{ m.content }}",
    "{% if loop.revindex == 2 %}{{ messages[0].content }}{% endif %}{{ m.content }}",
)
# As Qwen3's does, this gives only the last turn an empty thought.
THINKING = TEMPLATE.replace(
    "{{ m.content }}", "{% if loop.last %}<think/>{% endif %}{{ m.content }}"
)
TALK = [PLAIN[0], *turns("a fox", "a fox 🦊", "and", "no")]
WITH_CALL = f"{json.dumps(CALL)}</s>one</s>"


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (TEMPLATE, TALK, "a fox 🦊</s>no</s>"),
        (MOVING, TALK, "a fox 🦊</s>no</s>"),
        (THINKING, TALK, "a fox 🦊</s>no</s>"),
        (MARKED, TALK, "a fox 🦊no"),
        (TEMPLATE, PLAIN, WITH_CALL),
        (THINKING, PLAIN, WITH_CALL),
    ],
    ids=["plain", "moving", "thinking", "marked", "tools", "thinking with tools"],
)
def test_the_assistant_s_tokens_are_its_words_and_their_end(tmp_path, template, messages, expected):
    write_records(tmp_path / "chat.jsonl", [{"messages": messages}])
    source = prepared(tmp_path, template=template, score="assistant")
    ((_, targets),) = LanguageTask(source.data, source.arrays, 512, 0).held_out("test", 4)
    assert make_tokenizer().decode(targets[targets != UNSCORED]) == expected


def test_the_loss_and_the_bytes_can_be_the_assistant_s_alone(folder):
    write_records(folder / "chat.jsonl", [{"messages": CHATS[0]}, {"messages": turns("alone")}])
    ids, answer = their_tokens(CHATS[0]), make_tokenizer()("a fox</s>").input_ids[1:]
    nats = window_nats(folder / "model", [ids])[0][-len(answer) - 1 : -1]
    expected = nats.mean().item(), nats.sum().item() / math.log(2) / len("a fox"), len(answer)
    task, variants = "{test: chat.jsonl, score: assistant}", "[released, {name: w, window: 4}]"
    rows, warnings = run(folder, task, "loss, bits_per_byte, scored_tokens, kl", variants=variants)
    assert rows[0] == pytest.approx((*expected, 0), abs=1e-4)
    assert rows[1][3] > 0.01
    assert "1 have no token to score" in warnings


@pytest.mark.parametrize(
    ("keys", "chats"),
    [
        ("score: assistant", [turns("who is it", "a fox", " ".join(WORDS[:90]), "no")]),
        ("windows: [0, 1]", CHATS),
    ],
)
def test_the_cache_is_sized_for_the_tokens_that_are_scored(folder, keys, chats):
    write_records(folder / "chat.jsonl", [{"messages": each} for each in chats])
    rows, warnings = run(folder, f"{{test: chat.jsonl, {keys}}}", "context")
    assert len(their_tokens(CHATS[0])) - 2 <= rows[0] < len(their_tokens(CHATS[0])) < 64
    assert "the text fills only" in warnings


def test_a_range_of_windows_keeps_its_place_after_a_long_question(folder):
    chats = [turns(" ".join(WORDS[:9]), "no"), CHATS[0], turns("who", "the lazy dog")]
    write_records(folder / "chat.jsonl", [{"messages": each} for each in chats])
    rows, _ = run(folder, "{test: chat.jsonl, score: assistant, windows: [1, 2]}", "scored_tokens")
    assert rows == [len(make_tokenizer()("a fox</s>").input_ids[1:])]


def test_a_template_gets_the_same_date_every_day(folder):
    dated = "{% set form = '%d %b %Y' %}{{ strftime_now(form) if strftime_now is defined }}"
    tokens = prepared(folder, template=dated + TEMPLATE).arrays["test"]
    assert make_tokenizer().decode(tokens).startswith("01 Jan 2025<s>")


def test_a_corpus_of_conversations_is_held_out_calibrates_and_recovers(folder):
    chats = [turns(f"{n} {WORDS[n]}", " ".join(WORDS[n : n + n % 9])) for n in range(80)]
    write_records(folder / "many.jsonl", [{"messages": each} for each in chats])
    source = language_source(LanguageSettings(corpus="many.jsonl"), request_for(folder))
    task = LanguageTask(source.data, source.arrays, 64, 0)
    assert (task.batch(0, task.examples)[0][:, 0] == 0).all()
    held_out = [their_tokens(each)[:65] for each in chats[: len(source.arrays["test_ends"])]]
    assert "0 " + WORDS[0] not in make_tokenizer().decode(source.arrays["train"]).split("\n")
    keys = {"variants": "[released, mqa]", "train": "{steps: 2, batch: 2}"}
    keys["scales"] = "{m: {model: model, context: 64, calibration_tokens: 128}}"
    (released, recovered), _ = run(folder, "{corpus: many.jsonl}", "loss, kl", **keys)
    assert released == pytest.approx((mean_loss(folder / "model", held_out), 0), abs=1e-4)
    assert recovered[1] > 0


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": []}, r"its messages are \[\]; give a list"),
        ({"id": 2, "messages": None}, "its messages are None"),
        ({"messages": ["hello"]}, "message 1: found 'hello'; write it as"),
        ({"messages": [{"role": "user"}]}, "message 1: found"),
        ({"messages": [{"role": "asistant", "content": ""}]}, 'did you mean "assistant"'),
        ({"messages": [{"role": "user", "content": 3}]}, "its content is 3"),
        ({"messages": turns([{"type": "image_url", "image_url": {}}])}, "type 'image_url'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 'needs a "name"'),
        ({"messages": turns("\ud83e")}, "half a surrogate pair"),
        ({"role": "user", "content": "hello"}, "write each conversation as one record"),
        ({"text": "hello"}, "mix texts and conversations"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, words):
    write_records(tmp_path / "chat.jsonl", [{"messages": CHATS[0]}, record])
    with pytest.raises(InputError, match=rf"chat\.jsonl, line 2: .*{words}"):
        prepared(tmp_path)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "has no chat template; name a released model that has one"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses this conversation .Roles must"),
    ],
)
def test_a_missing_or_refusing_template_is_named(folder, template, words):
    with pytest.raises(InputError, match=f"line 1: .*{words}"):
        prepared(folder, template=template)


def test_plain_text_has_no_assistant(folder):
    (folder / "text.txt").write_text("a fox")
    with pytest.raises(InputError, match="no token is the assistant's"):
        prepared(folder, "text.txt", score="assistant")


@pytest.mark.parametrize(
    ("part", "silent", "omitted"),
    [
        ("m.tool_calls", "[]", "tool calls"),
        ("in messages", "in messages[1:]", 'messages of the role "system"'),
    ],
)
def test_what_a_template_drops_gets_a_warning(tmp_path, part, silent, omitted):
    write_records(tmp_path / "chat.jsonl", [{"messages": PLAIN}])
    assert not prepared(tmp_path).notes
    notes = prepared(tmp_path, template=TEMPLATE.replace(part, silent)).notes
    assert notes == (f"the model's chat template leaves out {omitted}",)

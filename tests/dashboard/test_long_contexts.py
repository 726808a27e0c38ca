"""The measures of long contexts, from a suite to SQL, `compare`, the pages and the report."""

import json

import pytest

import qkvbench
from tests.dashboard.drawing import Drawn
from tests.released_models import make_model, released_keys, their_tokenizer, tokenizer_json
from tests.suites import cli, rows_of, write_suite
from tests.support import prose
from tests.workers.scoring.readers import Reader
from workers.data.model_tokenizer import ModelTokenizer
from workers.scoring import key_tokens, reference, retrieval
from workers.scoring.retrieval import ask

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
TOKENIZER = ModelTokenizer(description=tokenizer_json(), separator=0, start=0, special_tokens=True)
RETRIEVAL = "{text: {test: test.txt, tests: {find: {retrieval: 1500, prompts: 4, keys: 4}}}}"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A random model is sure of nothing, so here a token is a key token for a smaller gain."""
    for name, value in {"LEAST_CONTEXT": 32, "KNOWN_NATS": 9, "GAINED_NATS": 0.3}.items():
        monkeypatch.setattr(key_tokens, name, value)
    monkeypatch.setenv("QKVBENCH_DATA", str(tmp_path / "data"))  # it keeps what they lead to
    make_model(tmp_path / "model", max_position_embeddings=2048)
    config = tmp_path / "model" / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": TEMPLATE}))

    def run(db=tmp_path / "r.db", **keys):
        suite = write_suite(tmp_path, **released_keys(tmp_path, **keys))
        (tmp_path / "test.txt").write_text(prose(900))
        done = cli("run", suite, "--in-process", "--db", db)
        assert done.status == 0, done.err
        return db, " ".join(done.out.split())

    return run


def test_kl_is_profiled_in_sql_in_python_and_on_the_pages(run, new_store, tmp_path):
    db, printed = run(new_store())
    columns = "kl_second_half, kl_p99, kl_key_tokens, key_tokens"
    released, short = rows_of(db, f"SELECT {columns}, kl, scored_tokens FROM results")
    assert released[:4] == (0, 0, 0, short[3])
    assert 0 < short[4] < short[0] < short[1]
    assert f"are {short[3]} of the {short[5]:,} scored tokens" in printed
    row = qkvbench.compare("small", db=str(db)).iloc[1]
    assert row[columns.split(", ")].tolist() == pytest.approx(short[:4])
    assert row.kl_p99_low < row.kl_p99 < row.kl_p99_high
    page = Drawn("compare", db, metric="kl_p99")
    assert {mark["variant"] for mark in page.marks("KL by position")} == {"short"}
    page = Drawn("tradeoffs", db, metric="kl_key_tokens")
    assert page.rows[1]["key-token KL (nats)"] == f"{short[2]:.4f}"
    assert cli("report", "--db", db, "--output", report := tmp_path / "out.html").status == 0
    assert all(x in report.read_text() for x in ("KL by position", f"{short[1]:.4f}"))


def test_retrieval_is_asked_in_the_chat_template_and_counted(run, new_store, tmp_path, monkeypatch):
    said = []

    class Released(Reader):
        def features(self, tokens, cache=None):
            found = super().features(tokens, cache)
            said.append("".join(cache))
            return found

    released, variant = Released(10**6, False, TOKENIZER), Reader(800, True, TOKENIZER)
    monkeypatch.setattr(reference, "ask", lambda _, *rest: ask(released, *rest))
    monkeypatch.setattr(retrieval, "ask", lambda _, *rest: ask(variant, *rest))
    db, printed = run(new_store(), tasks=RETRIEVAL)

    text = said[1].lstrip().replace("</s> ", "</s>")  # this tokenizer adds a space to each part
    question, reply = text.removeprefix("[user]\n").split("</s>[assistant]\n")
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    assert text == their_tokenizer(tmp_path / "model").apply_chat_template(
        turns, tokenize=False, continue_final_message=True
    )
    columns = "retrieval, retrieval_questions, scored_tokens, retrieval_chains"
    own, short = rows_of(db, f"SELECT {columns} FROM results WHERE task_kind = 'retrieval'")
    assert (own, short[1:], 0 < short[0] < 0.7) == ((1, 16, 24, None), (16, 24, None), True)
    assert "The released model gets 16 of the 24 questions right" in printed
    row = qkvbench.compare("small", db=str(db)).iloc[-1]
    assert (row.metric, row.paired_by, row.pairs, row.verdict) == (
        "retrieval",
        "prompt",
        4,
        "worse",
    )
    assert row.retrieval == pytest.approx(short[0])
    assert row.retrieval_low == pytest.approx(row.quality_low / 100)
    assert "Retrieval by depth" in Drawn("compare", db, task="text/find").charts


def test_both_backends_agree_and_a_model_that_finds_nothing_gets_no_figure(run):
    scales = (
        "{a: {model: model, context: 32}, b: {model: model, context: 32, backend: transformers}}"
    )
    tasks = RETRIEVAL.replace("1500, prompts: 4, keys: 4", "700, prompts: 2, keys: 1")
    db, printed = run(scales=scales, tasks=tasks, variants="[released, int4]")
    found = "SELECT loss, COALESCE(kl_p99, 0), COALESCE(kl_key_tokens, 0) FROM results"
    native, hosted = (
        rows_of(db, f"{found} WHERE backend = '{name}'") for name in ("native", "transformers")
    )
    assert (len(hosted), sum(hosted, ())) == (4, pytest.approx(sum(native, ()), rel=0.01))
    counts = "SELECT DISTINCT retrieval, retrieval_questions FROM results WHERE task = 'text/find'"
    assert rows_of(db, counts) == [(None, 0)]
    assert "gets 0 of the 6 questions right, so they say nothing about a variant" in printed
    assert "this is no timing" in "".join(Drawn("speed", db).texts("notice"))
    assert "this is no timing" in " ".join(cli("results", "--decode", "--db", db).out.split())


def test_a_model_that_was_trained_here_has_all_its_questions_counted(tmp_path):
    tasks = "{text: {corpus: corpus.txt, tests: {find: {retrieval: 700, prompts: 2, keys: 1}}}}"
    suite = write_suite(tmp_path, variants="[mha]", seeds="0", tasks=tasks)
    assert cli("run", suite, "--in-process", "--db", db := tmp_path / "r.db").status == 0
    found = "SELECT accuracy, scored_tokens, retrieval FROM results WHERE task = 'text/find'"
    assert rows_of(db, found) == [(0, 6, None)]
    assert qkvbench.compare("small", db=str(db)).metric.tolist() == ["perplexity", "accuracy"]

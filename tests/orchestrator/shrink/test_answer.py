"""The answer of `shrink`, in the terminal, in Python, as JSON, on Trade-offs and in the report."""

import json
import re
import shlex
from contextlib import chdir
from html import escape
from pathlib import Path
from random import Random

import pytest
import torch
import transformers

import qkvbench
from tests.dashboard.drawing import Drawn
from tests.released_models import make_model, reloaded
from tests.suites import cli
from tests.support import prose
from workers.run import run_job
from workers.spec.events import Finished
from workers.spec.jobs import NOT_BALANCED

pytestmark = pytest.mark.workflows

MODEL, TEXT = "my model; $(x)", "it's a book.txt"
HERE = "--text", TEXT, "--in-process", "--db", "r.db"


@pytest.fixture(scope="module")
def answered(tmp_path_factory):
    """A folder in which `shrink` has answered for all engines, and what it printed."""
    folder = tmp_path_factory.mktemp("shrink")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr("workers.timing.cell.BURST_SECONDS", 0)
        patch.setattr("orchestrator.shrink.suite.CALIBRATION_TOKENS", 512)
        make_model(folder / MODEL, head_dim=64)
        Path(TEXT).write_text(prose(3000))
        done = cli("shrink", MODEL, *HERE)
        assert done.status == 0, done.err
        yield folder, done.out


@pytest.fixture
def engines(answered, monkeypatch):
    monkeypatch.chdir(answered[0])
    return qkvbench.shrink(MODEL, TEXT, db="r.db", in_process=True).engines


def test_each_line_has_the_stored_figures_of_windows_that_did_not_choose_it(engines):
    rows = qkvbench.results("shrink", db="r.db")
    assert list(engines) == ["llama.cpp", "vllm", "transformers"]
    assert set(rows.query("task == 'text'").variant) == {
        "released",
        *(line["variant"] for line in engines.values()),
    }
    for line in engines.values():
        (row,) = rows[rows.run_id == line["run_id"]].itertuples()
        assert (row.task, row.scored_tokens, line["confirmed"]) == ("text", 4 * 128, True)
        assert (line["kl"], line["cache_bytes"]) == (pytest.approx(row.kl), row.cache_bytes)
        assert line["kl_low"] < line["kl"] < line["kl_high"]
        assert line["cache_bytes"] <= 128 * 2 * 2 * 2 * 64 * 2 / 2
    assert "(no timing)" in engines["vllm"]["sentence"]
    assert "fitted matrices" in engines["transformers"]["notes"][-1]


def test_the_commands_survive_a_shell(engines):
    assert ["vllm", "serve", str(Path(MODEL).resolve()), *engines["vllm"]["flags"].split()] in [
        shlex.split(each) for each in engines["vllm"]["commands"]
    ] or engines["vllm"]["balanced"]
    words = {word for e in engines["llama.cpp"]["commands"] for word in shlex.split(e, True)}
    assert str(Path(TEXT).absolute()) in words


def test_the_printed_python_generates_with_the_cache_of_its_line(engines):
    line, inputs = engines["transformers"], {"input_ids": torch.arange(127)[None]}
    inputs |= {"max_new_tokens": 2, "min_new_tokens": 2, "return_dict_in_generate": True}
    names = {"transformers": transformers, "qkvbench": qkvbench, "inputs": inputs}
    load, generate = (each.split(": ", 1)[1] for each in line["commands"])
    exec(f"{load}\nout = {generate}", names)
    assert names["out"].past_key_values.nbytes == line["cache_bytes"]


@pytest.mark.usefixtures("engines")
def test_merged_key_heads_are_timed_and_saved_with_the_cache_of_their_line(monkeypatch, tmp_path):
    monkeypatch.setattr("orchestrator.shrink.candidates.OWN_BITS", {})
    monkeypatch.setattr("orchestrator.shrink.candidates.EVICTING_BITS", {})
    keys = {"engine": "transformers", "db": tmp_path / "r.db", "output": tmp_path / "s.yaml"}
    line = qkvbench.shrink(MODEL, TEXT, in_process=True, **keys).engines["transformers"]
    assert set(qkvbench.decode_results(db=keys["db"]).variant) == {"released", "mqa"}
    _, *save = shlex.split(line["commands"][0])
    assert cli(*save).status == 0
    cache = reloaded(save[2])(torch.zeros(1, 128, dtype=torch.long)).past_key_values
    numbers = sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert 2 * numbers == line["cache_bytes"]


def test_every_place_gives_the_same_answer_and_none_runs_a_job(answered, engines):
    done = cli("shrink", MODEL, *HERE, "--format", "json")
    assert (json.loads(done.out), "Ran 0 of" in done.err) == (list(engines.values()), True)
    assert "Ran 0 of" in cli("run", "shrink.yaml", "--in-process", "--db", "r.db").err
    assert cli("report", "--db", "r.db", "--suite", "shrink", "--figure-format", "none").status == 0
    page, report = Drawn("tradeoffs", "r.db", suite="shrink"), Path("report.html").read_text()
    assert page.texts("detail") == [line["sentence"] for line in engines.values()]
    for short, line in zip(page.texts("answer")[0].splitlines(), engines.values(), strict=True):
        assert f": {line['variant']} (" in short
    for line in engines.values():
        for text in (line["sentence"], *line["warnings"], *line["notes"], *line["commands"]):
            assert text in answered[1]
            assert escape(text) in report
            assert escape(text) in page.html


def test_the_page_filters_by_engine_and_takes_another_question(engines):
    page = Drawn("tradeoffs", "r.db", suite="shrink", task="screen", engine="vllm")
    assert page.texts("detail") == [engines["vllm"]["sentence"]]
    assert all("fp8" in row["variant"] or "per_token" in row["variant"] for row in page.rows[1:])
    assert not any(
        "tied" in row["place"] or "as good" in row["place"] for row in page.rows
    )  # one window shows no tie
    assert page.rows[0]["speed"] == "a step reads 128 KiB of cache (no timing)"
    assert "no setting that was measured" in page.set("Budget", "10%").texts("answer")[0]
    assert "max_kl" in page.set("Largest KL", "little").texts("warning")[0]


def test_a_size_or_a_share_that_is_typed_as_printed_admits_its_setting(engines):
    page = Drawn("tradeoffs", "r.db", suite="shrink", engine="llama.cpp", context="1001")
    printed = re.search(r"the best is (\S+) \((.*?), (.*?)\)", page.texts("detail")[0])
    for budget in printed[2], printed[3]:
        assert printed[0] in page.set("Budget", budget).texts("detail")[0]


def test_traps_are_named(engines):
    warnings = {name: " ".join(line["warnings"]) for name, line in engines.items()}
    assert "default CUDA builds are slow" in warnings["llama.cpp"]
    assert "slightly larger cache is far better, and is not slow: q8_0" in warnings["llama.cpp"]
    assert "badly damaged" not in warnings["llama.cpp"]


def test_a_hosted_model_that_collapses_is_balanced_on_the_assistant_s_tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orchestrator.shrink.suite.CALIBRATION_TOKENS", 512)
    model = make_model(
        tmp_path / "neox", "gpt_neox", hidden_size=128, num_attention_heads=2, head_dim=64
    )
    for layer in model.gpt_neox.layers:  # keys with an outlier, which the queries make up for
        project = layer.attention.query_key_value
        for tensor in project.weight.view(2, 3, 64, -1), project.bias.view(2, 3, 64, 1):
            tensor[:, 0, -1] /= 1024
            tensor[:, 1, -1] *= 1024
    model.save_pretrained("neox")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    Path("neox/chat_template.jinja").write_text(template)
    words, roles = prose().split(), ("user", "assistant")
    random = Random(0)
    chats = (
        [{"role": r, "content": " ".join(random.choices(words, k=9))} for r in roles]
        for _ in range(200)
    )
    Path("chat.jsonl").write_text("".join(json.dumps({"turns": each}) + "\n" for each in chats))
    keys = {"engine": "llama.cpp", "field": "turns", "score": "assistant", "in_process": True}
    line = qkvbench.shrink("neox", "chat.jsonl", "28.2%", **keys).engines["llama.cpp"]
    screened = qkvbench.results().query("task == 'screen'").set_index("variant").kl
    assert line["balanced"]
    assert line["kl"] < screened["q4_0"] / 5
    assert cli(*shlex.split(line["commands"][0])[1:]).status == 0
    assert "-f text.txt" in " ".join(line["commands"])  # llama.cpp cannot read the records
    assert "plain text as text.txt" in " ".join(line["commands"])
    assert any(each.startswith("llama-server") and " -c " in each for each in line["commands"])

    few = Path("chat.jsonl").read_text().splitlines(keepends=True)[:5]  # too few to calibrate on
    Path("few.jsonl").write_text("".join(few))
    assert "badly damaged" in qkvbench.shrink("neox", "few.jsonl", "28.2%", output="b.yaml", **keys)


def test_a_suite_of_the_user_s_own_gets_lines_that_admit_what_they_rest_on(answered, monkeypatch):
    monkeypatch.chdir(answered[0])
    stream = {"name": "stream", "window": 8, "cache": "q8_0"}  # no engine runs its window
    variants = ["released", "q4_0", "int8", stream]
    scales, tasks = {"m": {"model": MODEL, "context": 128}}, {"t": {"corpus": TEXT}}
    Path("own.yaml").write_text(
        json.dumps({"variants": variants, "scales": scales, "tasks": tasks})
    )
    assert cli("run", "own.yaml", "--in-process", "--db", "own.db").status == 0
    monkeypatch.setattr("orchestrator.shrink.answer.DAMAGED_KL", 0)
    page = Drawn("tradeoffs", "own.db")
    _, line, *others = page.texts("detail")
    assert any(e.startswith("transformers: with no budget, the best is int8 (") for e in others)
    assert line.startswith("llama.cpp: with no budget, the best is q4_0 (")
    assert "that also chose it" in line
    assert "badly damaged" in " ".join(page.texts("warning"))


@pytest.mark.usefixtures("engines")
def test_an_interrupted_search_resumes_to_the_same_jobs(new_store, monkeypatch, tmp_path):
    def ask(db, name):
        flags = "--engine", "vllm", "--max-kl", "0.02", "-o", tmp_path / name / "s.yaml"
        (tmp_path / name).mkdir(exist_ok=True)
        return cli("shrink", MODEL, *HERE, *flags, "--db", db, "--format", "json")

    def counted(job, *rest):
        if len(started) == limit:
            raise KeyboardInterrupt
        started.append(job.id)
        yield from run_job(job, *rest)

    monkeypatch.setattr("orchestrator.executors.in_process.run_job", counted)
    started, limit = [], None
    (line,) = json.loads(ask(tmp_path / "whole.db", "a").out)
    assert line["kl"] <= 0.02
    whole, started, limit, db = started, [], 3, new_store()
    assert ask(db, "b").status == 130
    limit = None
    assert json.loads(ask(db, "b").out)[0]["sentence"] == line["sentence"]
    assert started == whole


@pytest.mark.usefixtures("engines")
def test_a_model_that_cannot_be_balanced_still_gets_its_answer(monkeypatch, tmp_path):
    def refusing(job, *rest):
        if job.model.balanced:
            yield Finished("failed", error=f"{NOT_BALANCED}: its logits moved")
        else:
            yield from run_job(job, *rest)

    monkeypatch.setattr("orchestrator.executors.in_process.run_job", refusing)
    monkeypatch.setattr("orchestrator.shrink.contest.USUAL_KL", 0)
    flags = "--engine", "llama.cpp", "--budget", "28.2%", "-o", tmp_path / "s.yaml"
    done = cli("shrink", MODEL, *HERE, *flags, "--db", tmp_path / "r.db")
    assert (done.status, "the best is" in done.out) == (0, True), done.err
    assert f"{NOT_BALANCED}: its logits moved" in done.out


@pytest.mark.usefixtures("engines")
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--budget 30%", "holds another suite"),
        ("--budget half", "write a share"),
        ("--budget 2GiB", "already fits"),
        ("--budget 0.1%", "no variant"),
        ("--budget 50% --max-kl 0.1", "give one of them"),
        ("--max-kl 0", "max_kl"),
        ("--max-kl nan", "max_kl"),
        ("--engine tgi", "llama.cpp"),
        ("--score assistant -o other.yaml", "no records of messages"),
    ],
)
def test_a_mistaken_question_is_refused(flags, cause):
    done = cli("shrink", MODEL, *HERE, *flags.split())
    assert (done.status, cause in done.err) == (2, True), done.err

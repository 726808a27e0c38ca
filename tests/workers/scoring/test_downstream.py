"""Scores on tasks of lm-eval equal those of its own `hf` model."""

import json
import shutil
from contextlib import chdir

import pytest
import torch

import qkvbench
from orchestrator.driver.bundle import open_bundle, write_bundle
from orchestrator.driver.launch import local_plan
from orchestrator.driver.options import Options
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.suite.loading import load_suite
from tests.released_models import (
    QUESTIONS,
    QUIZ,
    make_model,
    released_keys,
    reloaded,
    their_tokenizer,
    write_quiz,
)
from tests.suites import cli, run_here, write_suite

HEAD = QUIZ[QUIZ.index("dataset_path") : QUIZ.index("output_type")]
OTHERS = {
    "rolling": "output_type: loglikelihood_rolling\ndoc_to_text: ''\n"
    "doc_to_target: '{{(text ~ \" \") * 20}}'\nmetric_list: [{metric: bits_per_byte}]\n",
    "last": "output_type: loglikelihood\ndoc_to_text: text\ndoc_to_target: ' {{choices[2]}}'\n"
    "metric_list: [{metric: perplexity}, {metric: acc}]\n",
    "write": "output_type: generate_until\ndoc_to_text: text\ndoc_to_target: '{{choices[0]}}'\n"
    "generation_kwargs: {until: [e], max_gen_toks: 6}\nprocess_results: !function wording.length\n"
    "metric_list: [{metric: length, aggregation: mean, higher_is_better: true}]\n",
}
TESTS = "quiz: {lm_eval: tasks/quiz.yaml}, shots: {lm_eval: tasks/quiz.yaml, shots: 2}"


@pytest.fixture
def folder(tmp_path):
    make_model(tmp_path / "model", max_position_embeddings=32)
    write_quiz(tmp_path)
    return tmp_path


def their_scores(folder, task, **options):
    from lm_eval import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    with chdir(folder):
        loaded = TaskManager(include_defaults=False).load([f"tasks/{task}.yaml"])
    loaded["tasks"][task].set_config("num_fewshot", options.pop("shots", 0))
    loaded["tasks"][task].set_fewshot_seed(1234)
    found = evaluate(
        HFLM(str(folder / "model"), device="cpu"), loaded, bootstrap_iters=0, **options
    )
    results = found["results"][task].items()
    return {
        key.removesuffix(",none"): value
        for key, value in results
        if "," in key and "stderr" not in key
    }


def test_every_kind_of_request_scores_as_in_the_hf_model(folder):
    with (folder / "tasks" / "wording.py").open("a") as file:
        file.write("def length(doc, texts):\n    return {'length': sum(texts[0].encode())}\n")
    for name, keys in OTHERS.items():
        (folder / "tasks" / f"{name}.yaml").write_text(f"task: {name}\n{HEAD}{keys}")
    tests = TESTS + "".join(
        f", {name}: {{lm_eval: tasks/{name}.yaml, limit: 5}}" for name in OTHERS
    )
    done = run_here(folder, **released_keys(folder, tasks=f"{{t: {{tests: {{{tests}}}}}}}"))
    assert done.status == 0, done.err
    expected = {
        "quiz": their_scores(folder, "quiz"),
        "shots": their_scores(folder, "quiz", shots=2),
    }
    expected |= {name: their_scores(folder, name, limit=5) for name in OTHERS}
    rows = qkvbench.downstream_results(db=folder / "r.db").query("variant == 'released'")
    for name, scores in expected.items():
        own = rows[rows.task == f"t/{name}"]
        assert dict(zip(own.metric, own.value, strict=True)) == pytest.approx(scores, rel=1e-4), (
            name
        )
    quiz = qkvbench.compare(db=folder / "r.db").query("task == 't/quiz'").iloc[1]
    assert (quiz.metric, quiz.paired_by, quiz.pairs) == ("acc", "question", 30)
    assert "paired question by question" in " ".join(done.out.split())


def test_trained_models_are_scored_over_seeds_and_a_changed_task_is_scored_again(folder, new_store):
    db, tasks = (
        new_store(),
        "{text: {corpus: corpus.txt, tests: {quiz: {lm_eval: tasks/quiz.yaml}}}}",
    )
    suite = write_suite(
        folder, tasks=tasks, scales="{s: {layers: 1, width: 16, heads: 2, context: 6}}"
    )
    done = cli("run", suite, "--in-process", "--db", db)
    assert "so the model saw only their ends" in done.err
    quiz = qkvbench.compare(db=db).query("task == 'text/quiz'").iloc[1]
    assert (quiz.metric, quiz.paired_by, quiz.pairs) == ("acc", "seed", 2)
    scores = qkvbench.downstream_results(db=db).query("variant == 'q-mqa' and metric == 'acc'")
    assert quiz.quality == pytest.approx(100 * scores.value.mean())
    (folder / "tasks" / "wording.py").write_text("def ask(doc):\n    return doc['text'] + '?'\n")
    assert "0 of 4 training jobs, 4 of 4 scoring" in cli("plan", suite, "--db", db).err


def test_a_submission_carries_the_model_and_the_task_and_has_the_same_jobs(
    folder, tmp_path_factory, monkeypatch
):
    keys = released_keys(folder, tasks=f"{{t: {{tests: {{text: test.txt, {TESTS}}}}}}}")
    file, head = load_suite(write_suite(folder, **keys)), tmp_path_factory.mktemp("head")
    expected = local_plan(file, resolve_entries(file)).run_ids
    assert write_bundle(file, Options("r.db"), head / "bundle.zip") == []
    shutil.unpack_archive(head / "bundle.zip", head)
    shutil.rmtree(folder)
    monkeypatch.setenv("QKVBENCH_DATA", str(head / "data"))
    file, _ = open_bundle(head)
    assert (local_plan(file, resolve_entries(file)).run_ids, len(expected)) == (expected, 6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("task: [", "not a task's YAML"),
        (QUIZ.replace("questions", "absent"), "no file at"),
        (QUIZ.replace("test_split: test", "test_split: other"), "lm-eval cannot load"),
        (QUIZ + "unsafe_code: true\n", "runs a model's code"),
    ],
    ids=range(5),
)
def test_a_task_that_cannot_run_is_refused_before_any_job(folder, text, cause):
    if text:
        (folder / "tasks" / "bad.yaml").write_text(text)
    done = run_here(
        folder, **released_keys(folder, tasks="{t: {tests: {q: {lm_eval: tasks/bad.yaml}}}}")
    )
    assert (done.status, "tests.q" in done.err, cause in done.err) == (2, True, True), done.err


def make_special(folder, token):
    """Turn one of the tokenizer's tokens into the special token `<|turn|>`."""
    path = folder / "model" / "tokenizer.json"
    description = json.loads(path.read_text())
    model = description["model"]
    (text,) = (text for text, number in model["vocab"].items() if number == token)
    model["vocab"]["<|turn|>"] = model["vocab"].pop(text)
    model["merges"] = [pair for pair in model["merges"] if text not in (*pair, "".join(pair))]
    description["added_tokens"].append(
        description["added_tokens"][0] | {"id": token, "content": "<|turn|>"}
    )
    path.write_text(json.dumps(description))


def test_generation_stops_at_a_special_token_as_in_the_hf_model(folder):
    prompt = torch.tensor([their_tokenizer(folder / "model")(QUESTIONS[0]["text"]).input_ids])
    make_special(folder, int(reloaded(folder / "model").generate(prompt, max_new_tokens=3)[0, -1]))
    with (folder / "tasks" / "wording.py").open("a") as file:
        file.write("def length(doc, texts):\n    return {'length': len(texts[0])}\n")
    stops = {"none": "[]", "whole": "['<|turn|>']", "alone": "'<|turn|>'", "part": "['turn|']"}
    for name, until in stops.items():
        keys = OTHERS["write"].replace("[e]", until)
        (folder / "tasks" / f"{name}.yaml").write_text(f"task: {name}\n{HEAD}{keys}")
    tests = ", ".join(f"{name}: {{lm_eval: tasks/{name}.yaml, limit: 1}}" for name in stops)
    keys = released_keys(folder, variants="[released]", tasks=f"{{t: {{tests: {{{tests}}}}}}}")
    assert run_here(folder, **keys).status == 0
    rows = qkvbench.downstream_results(db=folder / "r.db")
    expected = {f"t/{name}": their_scores(folder, name, limit=1)["length"] for name in stops}
    assert dict(zip(rows.task, rows.value, strict=True)) == expected
    assert expected["t/whole"] < expected["t/none"]

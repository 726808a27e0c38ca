"""Every kind of task, from a suite to the store."""

import pytest
import transformers

from tests.images import labelled_images, write_idx
from tests.suites import cli, run_here, select, write_suite
from tests.support import prose
from workers.spec.settings import TASK_KINDS

TASKS = {
    "language": "corpus: corpus.txt, long_contexts: [64]",
    "synthetic": "problem: sub, length: 6",
    "recall": "pairs: [1, 2], symbols: 8",
    "images": "dataset: set, patch: 4",
    "set-anomaly": "dataset: set, features: net, feature_size: 8, set_size: 3",
    "translation": "corpus: [a.en, a.de], bpe_size: 300",
}


def write_data(folder):
    write_idx(folder / "set", train=labelled_images(300), t10k=labelled_images(30, seed=1))
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1])
    transformers.ResNetModel(config).save_pretrained(folder / "net")
    (folder / "net/preprocessor_config.json").write_text('{"image_mean": [0], "image_std": [1]}')
    (folder / "a.en").write_text(prose(900))
    (folder / "a.de").write_text(prose(900).upper())


@pytest.mark.parametrize("kind", TASK_KINDS)
@pytest.mark.parametrize("recipe", ["lr: 5e-3", "recipe: modern"])
def test_a_task_is_learnt_and_stored_with_its_own_metrics(tmp_path, kind, recipe, device):
    write_data(tmp_path)
    done = run_here(
        tmp_path,
        variants="[q-k=v]",
        seeds="0",
        scales="{tiny: {layers: 2, width: 32, heads: 2, context: 40}}",
        tasks=f"{{one: {{kind: {kind}, {TASKS[kind]}}}}}",
        train=f"{{steps: 80, batch: 16, {recipe}}}",
        resources=f"{{device: {device}}}",
    )
    assert done.status == 0, done.err
    columns = "perplexity", "sequence_accuracy", "steps_to_99", "bleu", "chance"
    ((accuracy, cache, *row),) = select(
        tmp_path, f"SELECT accuracy, cache_bytes, {', '.join(columns)} FROM results"
    )
    assert [name for name, value in zip(columns, row, strict=True) if value is not None] == {
        "language": ["perplexity"],
        "synthetic": ["sequence_accuracy", "steps_to_99", "chance"],
        "translation": ["bleu"],
    }.get(kind, ["chance"])
    assert accuracy > (row[-1] or 0) + 0.25
    curve = "SELECT validation_loss FROM curve_points WHERE validation_loss > 0 ORDER BY step"
    first, *between, last = select(tmp_path, curve)
    assert (len(between), last < first) == (8, True)
    assert cache == {"language": 1, "recall": 1, "translation": 2}.get(kind, 0) * 2 * 2 * 32 * 40
    assert select(tmp_path, "SELECT COUNT(*) FROM attention_maps") == [
        6 if row[3] is not None else 2
    ]
    assert select(tmp_path, "SELECT DISTINCT name FROM breakdowns ORDER BY 1") == {
        "language": ["loss_by_context", "loss_by_position"],
        "recall": ["accuracy_by_distance", "accuracy_by_pairs"],
    }.get(kind, [])


def plan(folder, *flags, **keys):
    return cli(
        "plan", write_suite(folder, **keys), "--db", folder / "r.db", "--format", "json", *flags
    )


def test_combinations_that_make_no_sense_are_listed_as_skipped_and_the_rest_run(tmp_path):
    keys = {
        "variants": "[mha, q=k-v+, kda]",
        "tasks": "{text: {corpus: corpus.txt}, list: {kind: synthetic, problem: copy}}",
        "seeds": "0",
    }
    skipped = {
        (row["variant"], row["task"]): row["skipped"]
        for row in plan(tmp_path, **keys).rows()
        if not row["jobs"]
    }
    assert skipped == {
        ("q=k-v+", "text"): "the + term is defined for non-causal tasks only",
        ("kda", "list"): "a recurrence runs one way, and an encoder looks both ways",
    }
    done = run_here(tmp_path, **keys)
    assert (done.status, done.err.count("skipped")) == (0, 2)
    assert select(tmp_path, "SELECT status FROM results") == ["done"] * 4


@pytest.mark.parametrize(
    ("budget", "steps", "warning"),
    [
        ("tokens: 1e3", 8, ""),  # 128 tokens a step
        ("epochs: 2.5", 17, ""),  # 28 windows of 32 in 900 tokens
        ("steps: 7", 7, ""),
        ("steps: 14", 14, "the budget repeats the data: 2 epochs"),
    ],
)
def test_a_budget_in_any_unit_becomes_steps_and_overrides_the_suite_s(
    tmp_path, budget, steps, warning
):
    (tmp_path / "corpus.txt").write_text(prose()[:1000])
    done = plan(tmp_path, tasks=f"{{text: {{corpus: corpus.txt, train: {{{budget}}}}}}}")
    assert done.rows()[0]["steps"] == steps
    assert warning in done.err
    assert ("repeats" in done.err) == (steps > 7 and "epochs" not in budget)
    assert plan(tmp_path, "--set", "train.steps=3", train=f"{{{budget}}}").rows()[0]["steps"] == 3


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"train": "{steps: 4, epochs: 1}"}, "steps and epochs are each a budget"),
        ({"tasks": "{a: {kind: recal}}"}, 'did you mean "recall"'),
        ({"tasks": "{a: {kind: synthetic, problem: rot}}"}, "tasks.a.problem: must be 'reverse'"),
        ({"tasks": "{a: {kind: recall, pairs: 11}}"}, "need a context of 33"),
        ({"tasks": "{a: {kind: recall}}", "train": "{epochs: 1}"}, "never runs out"),
        ({"tasks": "{a: {kind: images, dataset: cifar-1000}}"}, 'did you mean "cifar-100"'),
        ({"tasks": "{a: {kind: translation, corpus: a.en}}"}, "[train.en, train.de]"),
        ({"scales": "{tiny: {layers: 2, width: 32, heads: 4}}"}, "context: this key is required"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_task_s_mistake_is_named(tmp_path, keys, words):
    done = run_here(tmp_path, **keys)
    assert (done.status, words in done.err) == (2, True), done.err


def test_learned_positions_are_not_evaluated_beyond_their_table(tmp_path):
    done = run_here(
        tmp_path,
        variants="[mha]",
        seeds="0",
        scales="{a: &a {layers: 1, width: 16, heads: 2, context: 16, style: gpt2}, "
        "b: {<<: *a, style: original}}",
        tasks="{text: {corpus: corpus.txt, long_contexts: 48}}",
    )
    assert 'scale "a": learned positions do not reach' in done.err
    reach = (
        "SELECT scale, MAX(high) FROM results JOIN breakdowns USING (run_id) "
        "WHERE name = 'loss_by_position' GROUP BY 1"
    )
    assert select(tmp_path, reach) == [("a", 15), ("b", 47)]


def test_a_scale_may_take_some_variants_and_tasks_and_its_own_timings(tmp_path):
    scales = (
        "{all: &a {layers: 1, width: 16, heads: 2, context: 16}, "
        "few: {<<: *a, layers: 2, variants: [MQA, mha], tasks: text, decode: none}, "
        "timed: {<<: *a, layers: 3, variants: [mha], tasks: none, decode: {contexts: 8, turns: 1}}}"
    )
    tasks = "{text: {corpus: corpus.txt}, pairs: {kind: recall}}"
    keys = {"variants": "[mha, mqa, q-k=v]", "seeds": "0", "scales": scales, "tasks": tasks}
    assert run_here(tmp_path, decode="{contexts: 4, turns: 1}", **keys).status == 0
    trained = "SELECT scale, task, COUNT(*) FROM results GROUP BY 1, 2"
    assert select(tmp_path, trained) == [
        ("all", "pairs", 3),
        ("all", "text", 3),
        ("few", "text", 2),
    ]
    timed = "SELECT scale, context, COUNT(DISTINCT variant) FROM decode_results GROUP BY 1, 2"
    assert select(tmp_path, timed) == [("all", 4, 3), ("timed", 8, 1)]
    for key, words in (("variants", 'did you mean "mqa"'), ("tasks", "choose from text, pairs")):
        done = run_here(tmp_path, "--set", f"scales.few.{key}=[mqaa]", **keys)
        assert (done.status, f"scales.few.{key}" in done.err, words in done.err) == (2, True, True)

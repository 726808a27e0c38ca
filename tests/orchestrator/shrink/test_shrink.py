"""Formats, conversions, recovery and the pass key through suites."""

import shutil

import pytest
import torch
import torch.nn.functional as F

import qkvbench
from tests.dashboard.drawing import Drawn
from tests.released_models import make_model, released_keys, reloaded, their_loss, their_tokenizer
from tests.suites import cli, run_here, select, write_suite
from tests.support import prose
from workers.training.trainer import Trainer

pytestmark = pytest.mark.workflows

TASKS = "{text: {corpus: corpus.txt, test: test.txt}}"
SCALES = "{small: {model: model, context: 32, calibration_tokens: 512}}"
VARIANTS = (
    "[released, q-k=v, mqa, {name: packed, kind: mqa, cache: int8}, {name: int8, cache: int8}]"
)


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    make_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def folder(pristine, tmp_path, monkeypatch):
    monkeypatch.setenv("QKVBENCH_DATA", str(tmp_path / "data"))
    shutil.copytree(pristine, tmp_path / "model")
    return tmp_path


def keys_of(folder, **keys):
    return released_keys(folder, **{"variants": VARIANTS, "scales": SCALES, "tasks": TASKS} | keys)


def test_kl_and_top_choices_are_those_of_the_saved_conversion_in_transformers(folder, new_store):
    db = new_store()
    done = cli("run", write_suite(folder, **keys_of(folder)), "--in-process", "--db", db)
    assert (
        done.status,
        done.err.count("calibrating on 512"),
        done.err.count("running the released"),
    ) == (0, 1, 1)
    rows = qkvbench.results(db=db).set_index("variant")
    assert (rows.kl["released"], rows.top_agreement["released"]) == (0, 1)
    assert rows.weights["packed"] == rows.weights["mqa"]
    assert 0 < rows.kl["int8"] < 1e-3
    assert rows.cache_bytes["int8"] == 32 * 2 * 2 * 2 * (16 + 2)
    qkvbench.save(rows.run_id["q-k=v"], folder / "out", db=db)
    text = (folder / "test.txt").read_text()
    windows = torch.tensor([0, *their_tokenizer(folder / "out")(text).input_ids])[:-1].split(32)
    theirs, ours = (
        torch.cat([model(each[None]).logits[0] for each in windows]).log_softmax(-1)
        for model in (reloaded(folder / "model"), reloaded(folder / "out"))
    )
    kl = F.kl_div(ours, theirs, log_target=True, reduction="batchmean").item()
    same = (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item()
    assert [rows.kl["q-k=v"], rows.top_agreement["q-k=v"]] == pytest.approx([kl, same], abs=1e-3)
    assert rows.loss["q-k=v"] == pytest.approx(their_loss(folder / "out", text, 32), abs=1e-4)
    assert "to qkvbench.Cache" in cli("save", rows.run_id["int8"], folder / "no", "--db", db).err

    page = Drawn("tradeoffs", db, metric="kl", dtype="int8")
    assert page.rows[1]["KL (nats)"] == f"{rows.kl['q-k=v']:.4f}"
    warnings = " ".join(page.texts("warning"))
    assert "released was measured in int8 as int8" in warnings
    assert "Quality of q-k=v was not measured" in warnings


def test_recovery_lowers_the_kl_resumes_exactly_and_never_trains_the_released_model(
    folder, monkeypatch
):
    keys = keys_of(folder, variants="[released, mqa, {name: packed, kind: mqa, cache: int8}]")
    keys["resources"] = "{device: cpu, checkpoint_every: 1e-6}"
    (folder / "corpus.txt").write_text(prose(3000)[::-1].replace("\n", " "))
    run_here(folder, **keys)
    before = dict(select(folder, "SELECT variant, kl FROM results"))
    keys["train"], step, steps = "{tokens: 2560, batch: 4}", Trainer.step, []

    def interrupted(trainer, number):
        steps.append(number)
        if len(steps) == 8:
            raise KeyboardInterrupt
        return step(trainer, number)

    monkeypatch.setattr(Trainer, "step", interrupted)
    assert run_here(folder, **keys).status == 130
    assert "checkpoint at step 7" in run_here(folder, **keys).err
    assert steps == [*range(8), *range(7, 20)]
    rows = qkvbench.results(db=folder / "r.db").set_index("variant")
    assert list(rows.train_tokens) == [0, 2560, 2560]
    assert rows.kl["mqa"] < 0.9 * before["mqa"]  # random weights leave little to recover
    assert list(
        qkvbench.run(folder / "suite.yaml", db=folder / "whole.db", in_process=True).kl
    ) == list(rows.kl)
    assert qkvbench.compare(db=folder / "r.db").verdict[1] != "no pair"
    marks = [
        each
        for each in Drawn("compare", folder / "r.db").marks("Recovery")
        if each["variant"] == "mqa"
    ]
    assert (marks[0]["x"], marks[-1]["x"]) == (0, 2560)
    assert "Training loss" in Drawn("runs", folder / "r.db").charts
    assert qkvbench.load(rows.run_id["packed"], db=folder / "r.db").generate("the", 5)


def test_a_format_of_a_trained_model_scores_the_same_weights(tmp_path, monkeypatch):
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, n: steps.append(n) or step(self, n))
    variants = "[{name: packed, kind: mla, cache: int4}, mla]"
    lists = "{kind: synthetic, problem: copy, examples: 9}"
    tasks = f"{{text: {{corpus: corpus.txt}}, pairs: {{kind: recall}}, lists: {lists}}}"
    done = run_here(tmp_path, variants=variants, seeds="0", baseline="mla", tasks=tasks)
    assert (done.status, len(steps)) == (0, 12), done.err
    assert "packed, lists, tiny: skipped" in done.err
    for task in ("text", "pairs"):
        packed, plain = (
            qkvbench.results(db=tmp_path / "r.db").query(f"task == {task!r}").itertuples()
        )
        assert (packed.weights, packed.comparison_id) == (plain.weights, plain.comparison_id)
        assert 0 < abs(packed.loss - plain.loss) < 0.01
        assert (packed.cache_format, packed.cache_bytes) == ("int4", 2 * 32 * (6 + 4))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"variants": "[{name: x, kind: low-rank, rank: 65}]"}, "only 64 numbers"),
        ({"variants": "[gqa-3]"}, "does not divide 4 heads"),
        ({"variants": "[{name: x, window: 4, sinks: 5}]"}, "leave no room"),
        ({"variants": "[cla-2]"}, "cannot be converted to cross-layer sharing"),
        ({"variants": "[gta-2]"}, "gta-2: a released model cannot be converted"),
        ({"variants": "[gated]"}, "gate: a released model cannot be converted"),
        ({"tasks": "{text: {test: test.txt}}"}, "needs text to calibrate on"),
    ],
    ids=str,
)
def test_a_variant_that_does_not_apply_is_refused_before_any_job(folder, keys, cause):
    done = run_here(folder, **keys_of(folder, **keys))
    assert (done.status, cause in done.err, (folder / "r.db").exists()) == (2, True, False), (
        done.err
    )


@pytest.mark.gpu
def test_a_gpu_converts_recovers_and_scores_as_the_cpu_does(folder):
    found = {}
    for device in ("cpu", "cuda"):
        train = "{steps: 3, precision: bfloat16}"
        keys = keys_of(folder, resources=f"{{device: {device}}}", train=train)
        suite, db = write_suite(folder, **keys), folder / f"{device}.db"
        rows = qkvbench.run(suite, db=db, in_process=True)
        assert (set(rows.status), set(rows.device)) == ({"done"}, {device}), list(rows.error)
        found[device] = [*rows.loss, *rows.kl]
    assert found["cuda"] == pytest.approx(found["cpu"], abs=0.05)
    assert qkvbench.load(rows.run_id[0], db=db, device="cuda").generate("the", 5)

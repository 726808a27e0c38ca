"""What `plan` says a suite will cost, and how a job is made to fit its device."""

import re

import pytest
import torch

from orchestrator.executors import Lost
from orchestrator.executors.in_process import InProcessExecutor
from orchestrator.pricing.devices import known_gpu
from orchestrator.pricing.measured_speeds import measured_speeds
from orchestrator.pricing.memory import fitted, training_bytes
from orchestrator.store.connection import open_for_reading
from tests.suites import cli, run_here, select, write_suite
from tests.support import model_spec, train_job
from workers.model.activations import activations
from workers.model.weights import initial_model
from workers.spec.jobs import Placement
from workers.spec.resources import Resources


def planned(folder, suite, *flags):
    done = cli("plan", suite, "--db", folder / "r.db", "--format", "json", *flags)
    return done.rows(), done.err


def test_the_paper_s_300m_model_takes_17_hours_and_35_gb_of_an_h100(tmp_path):
    flags = "--device", "h100", "--set", "variants=[mha]", "--set", "seeds=[0, 1]"
    (row,), remarks = planned(tmp_path, "paper-300m", *flags)
    # Kaplan's 6·N·D, with the output layer, and PaLM's 12·layers·width·context for attention.
    a_token = 6 * (12 * 20 * 1024**2 + 50_304 * 1024) + 12 * 20 * 1024 * 2048
    assert row["train_flops"] == pytest.approx(2 * 1e10 * a_token, rel=1e-3)
    assert row["train_hours"] == pytest.approx(2 * 17, rel=0.05)
    assert row["train_memory_bytes"] == pytest.approx(35e9, rel=0.15)
    assert re.search(r"about 3\d hours of one H100", remarks)
    assert ("40% of its data sheet's 989 TFLOP/s" in remarks, "warning" in remarks) == (True, False)
    assert not (tmp_path / "r.db").exists()


def test_what_cannot_fit_gets_a_warning_with_a_way_out(tmp_path):
    flags = ["--device", "H100", "--set", "variants=[mha, mqa]"]
    rows, remarks = planned(tmp_path, "paper-1.2b", *flags)
    assert (rows[0]["train_layout"], "warning" in remarks) == ("micro-batch 8", False)
    flags += ["--set", "train.micro_batch=16", "--set", "decode.batches=[16]"]
    rows, remarks = planned(tmp_path, "paper-1.2b", *flags)
    assert rows[0]["train_layout"] == "micro-batch 16, recomputed"
    assert re.search("32,000 and batch 16, mha cannot be timed.* a batch of 8 fits", remarks)
    rows, remarks = planned(tmp_path, "paper-1.2b", *flags, "--set", "resources.recompute=false")
    assert 82e9 < rows[0]["train_memory_bytes"] < 88e9
    assert re.search("warning: mha, .* drop `train.micro_batch`, or drop `resources.rec", remarks)


def test_a_gpu_must_be_known_to_be_priced(tmp_path):
    suite = write_suite(tmp_path, resources="{gpus: 1}")
    assert "choose from cpu, H100" in cli("plan", suite, "--device", "H10").err
    if not torch.cuda.is_available():
        rows, remarks = planned(tmp_path, suite)
        assert (rows[0]["train_hours"], "name it with --device" in remarks) == ("unknown", True)
        assert "of one L4" in planned(tmp_path, suite, "--set", "resources.accelerator=L4")[1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40G"),
        ("A100-80G", "A100"),
        ("rtx 4090", "RTX-4090"),
        ("NVIDIA L40", None),
        ("NVIDIA H100 NVL", None),
    ],
)
def test_a_gpu_is_known_by_the_names_of_users_ray_and_torch(name, expected):
    assert getattr(known_gpu(name), "name", None) == expected


def test_a_stored_speed_takes_the_place_of_the_estimate(tmp_path, new_store):
    db, keys = (
        new_store(),
        {"seeds": "0", "variants": "[mha]", "resources": "{device: cpu, cpus: 1}"},
    )
    assert cli("run", write_suite(tmp_path, **keys), "--in-process", "--db", db).status == 0
    sql = "SELECT train_tokens_per_second AS speed FROM results"
    (stored,) = cli("query", sql, "--db", db, "--format", "json").rows()
    # The placement is the stored one in all that affects its speed.
    flags = "--set", "train.steps=100000", "--db", db, "--format", "json"
    done = cli("plan", tmp_path / "suite.yaml", *flags)
    hours = 100_000 * 4 * 32 / stored["speed"] / 3600
    assert 1 < done.rows()[0]["train_hours"] / hours < 1.05
    assert "1 of 1 rows use stored speeds" in done.err
    assert "stored speeds" not in cli("plan", tmp_path / "suite.yaml", *flags, "--device=L4").err


def test_a_run_that_loaded_its_weights_lends_no_speed_to_its_own_placement(tmp_path, new_store):
    db, suite = new_store(), write_suite(tmp_path, seeds="0", variants="[mha]")
    run = "run", suite, "--in-process", "--db", db, "--storage", tmp_path / "s"
    assert cli(*run, "--set", "train.micro_batch=4").status == 0
    scored = cli(*run, "--set", "train.micro_batch=1", "--set", "tasks.text.long_contexts=64")
    assert "scoring: 1 job" in scored.err
    with open_for_reading(db).connect() as connection:
        speeds = measured_speeds(connection, "cpu")
    assert [each.placement.micro_batch for each in speeds] == [4]


@pytest.mark.parametrize("variant", ["mha", "q-mqa", "swa", "mla", "dsa", "hybrid-kda", "mamba2"])
def test_the_traced_activations_are_those_that_autograd_keeps(variant):
    spec = model_spec(variant, width=64, ffn=192, context=128)
    model, tokens, kept = initial_model(spec, seed=0), torch.randint(256, (4, 128)), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), model.auxiliary_losses():
        hidden = model.hidden(tokens, model.steps(tokens))
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    measured = sum(size for place, size in kept.items() if place not in weights) / len(hidden)
    traced = sum(each.saved_bytes for each in activations(spec, "float32", False))
    assert traced == pytest.approx(measured, rel=0.2)


def test_less_memory_takes_a_smaller_pass_then_shards_and_then_recomputes():
    spec = model_spec(layers=32, width=4096, heads=32, head_dim=128, ffn=11008, context=2048)
    job, asked, seen = train_job(model=spec, batch=512, dtype="bfloat16"), Placement(ranks=8), []
    for gigabytes in (1000, 260, 120, 60, 1):
        found = fitted(job, asked.replace(device="cuda"), Resources(), gigabytes * 1e9)
        assert (training_bytes(job, found) < gigabytes * 1e9) == (gigabytes > 1)
        seen.append((found.micro_batch_of(job), found.shard, found.recompute))
    assert seen == [
        (16, False, False),
        (8, False, False),
        (4, True, False),
        (16, True, True),
        (1, True, True),
    ]
    refused = fitted(job, asked, Resources(shard=False, recompute=False), 1e9)
    assert (refused.shard, refused.recompute) == (False, False)


def test_a_run_is_placed_as_planned_and_recomputing_keeps_its_id_and_its_bits(tmp_path):
    keys, figures = {"variants": "[mha]", "seeds": "0"}, "SELECT run_id, loss FROM results"
    (other := tmp_path / "other").mkdir()
    run_here(tmp_path, **keys)
    run_here(other, **keys, resources="{device: cpu, recompute: true}")
    assert planned(other, other / "suite.yaml")[0][0]["train_layout"] == "micro-batch 4, recomputed"
    assert select(other, "SELECT provenance ->> '$.placement.recompute' FROM jobs") == [1]
    assert select(other, figures) == select(tmp_path, figures)


def test_a_worker_that_ray_kills_for_its_memory_is_tried_with_less(tmp_path, monkeypatch):
    from ray.exceptions import OutOfMemoryError

    from orchestrator.executors.ray.executor import _next

    def killed():
        raise OutOfMemoryError("Task was killed due to the node running low on memory.")
        yield

    def poll(executor):
        job = executor._running[0].job
        executor.close()
        return [(job.id, _next(killed()))]

    assert isinstance(_next(killed()), Lost)
    monkeypatch.setattr(InProcessExecutor, "poll", poll)
    done = run_here(tmp_path, variants="[mha]", seeds="0")
    tried = ["a micro-batch of 2", "a micro-batch of 1", "to recompute activations"]
    assert re.findall("out of memory; trying (.+)", done.err) == tried
    assert select(tmp_path, "SELECT status FROM results") == ["out_of_memory"]

"""Whole runs, in this process."""

import math
import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from orchestrator.executors import Lost
from tests.gate import Gate
from tests.suites import DECODE, cli, run_here, select
from workers.model.blocks import Block
from workers.spec.events import Finished, Progress, Started
from workers.training.loop import Training


def test_a_run_fills_the_store_and_a_second_does_only_what_is_missing(tmp_path):
    first = run_here(tmp_path, decode=DECODE)
    assert first.status == 0, first.err
    assert "Ran 5 of 5" in first.err
    assert "left]" in first.err
    assert select(
        tmp_path, "SELECT variant, seed, status, selected, cache_bytes, train_tokens FROM results"
    ) == [
        (variant, seed, "done", 1, cache, 4 * 4 * 32)
        for variant, cache in (("mha", 2 * 2 * 2 * 32 * 32), ("q-mqa", 2 * 2 * 8 * 32))
        for seed in (0, 1)
    ]
    timed = "SELECT batch, cache_bytes, kernel FROM decode_results WHERE position = 1 ORDER BY 1"
    assert select(tmp_path, timed) == [
        (1, 4 * 2 * 8 * 64, "numba"),
        (2, 2 * 4 * 2 * 8 * 64, "numba"),
    ]
    assert select(tmp_path, "SELECT COUNT(*) FROM curve_points") == [4 * 4]
    assert select(tmp_path, "SELECT COUNT(provenance ->> '$.versions.torch') FROM jobs") == [5]

    again = run_here(tmp_path, decode=DECODE)
    assert "Ran 0 of 5" in again.err
    assert again.out == first.out
    assert select(tmp_path, "SELECT COUNT(*) FROM plans") == [1]
    assert "Ran 2 of 7" in run_here(tmp_path, decode=DECODE, seeds="[0, 1, 2]").err
    assert "Ran 0 of 2" in run_here(tmp_path, name="another", seeds="1").err


def test_the_views_show_a_suite_s_latest_plan_and_history_keeps_the_rest(tmp_path):
    for steps in (2, 3, 2):
        run_here(tmp_path, seeds="0", train=f"{{steps: {steps}, batch: 1}}")
        assert select(tmp_path, "SELECT train_tokens FROM results") == [32 * steps] * 2
    assert select(tmp_path, "SELECT COUNT(DISTINCT run_id) FROM results_history") == [4]


def test_two_names_for_one_model_share_its_jobs(tmp_path):
    assert "Ran 3 of 3" in run_here(tmp_path, variants="[mha, gqa-4]", decode=DECODE).err
    assert select(tmp_path, "SELECT COUNT(*), COUNT(DISTINCT run_id) FROM results") == [(4, 2)]
    assert select(tmp_path, "SELECT COUNT(*) FROM decode_results WHERE status = 'done'") == [4]


def test_the_rate_is_chosen_for_each_variant_on_validation_and_never_on_test(tmp_path):
    done = run_here(tmp_path, train="{steps: 3, batch: 2, lr: [1e-3, 2e-3, 1e25]}")
    assert done.status == 0
    assert "2 of 6 diverged" in done.out
    with closing(sqlite3.connect(tmp_path / "r.db")) as connection, connection:
        connection.execute(
            "UPDATE runs SET loss = 1 + (lr = 1e-3), validation_loss = 1 + (lr = 2e-3) "
            "WHERE lr < 1 AND id IN (SELECT run_id FROM results WHERE variant = 'mha')"
        )
    chosen = select(
        tmp_path, "SELECT DISTINCT variant, lr FROM results WHERE selected ORDER BY variant"
    )
    assert chosen == [("mha", 1e-3), ("q-mqa", 2e-3)]
    assert select(tmp_path, "SELECT DISTINCT status, loss FROM results WHERE lr > 1") == [
        ("diverged", None)
    ]


@pytest.fixture
def fault(monkeypatch):
    """Make the training of seed 1 raise whatever the list holds, after its last step."""
    errors, real = [], Training.run

    def run(training):
        model = yield from real(training)
        if errors and training.job.seed == 1:
            raise errors[0]
        return model

    monkeypatch.setattr(Training, "run", run)
    return errors


def test_a_failed_job_stops_no_other_and_waits_for_retry_failed(tmp_path, fault):
    fault.append(ZeroDivisionError("planted"))
    done = run_here(tmp_path)
    assert done.status == 1
    assert "Failed: mha, text, tiny, seed 1: ZeroDivisionError: planted" in done.err
    assert select(tmp_path, "SELECT status FROM results") == ["done", "failed"] * 2
    assert "Traceback" in select(tmp_path, "SELECT error FROM results")[1]
    fault.clear()
    assert run_here(tmp_path).status == 1
    assert "Ran 2 of 4" in run_here(tmp_path, "--retry-failed").err
    assert select(tmp_path, "SELECT DISTINCT status, error FROM results") == [("done", None)]
    assert select(tmp_path, "SELECT COUNT(*) FROM curve_points") == [4 * 4]


def test_an_interrupt_keeps_what_finished_and_the_next_run_does_the_rest(tmp_path, fault):
    fault.append(KeyboardInterrupt())
    assert run_here(tmp_path).status == 130
    assert select(tmp_path, "SELECT status FROM results") == [
        "done",
        "cancelled",
        "pending",
        "pending",
    ]
    assert "1 of 2 cancelled" in cli("results", "--db", tmp_path / "r.db").out
    fault.clear()
    planned = cli("plan", tmp_path / "suite.yaml", "--db", tmp_path / "r.db", "--format", "json")
    assert [row["jobs_left"] for row in planned.rows()] == [1, 2]
    assert "Ran 3 of 4" in run_here(tmp_path).err


def test_the_store_follows_a_job_s_stages_and_its_time_over_a_lost_attempt(tmp_path, monkeypatch):
    clock, seen, attempts = SimpleNamespace(now=0.0), [], []

    def job(*_):
        attempts.append(None)
        for pause, news in (
            (100, Started("cpu", "any", {})),
            (0.25, Progress(0.1)),
            (0.25, Progress(0.2)),
            (50, Lost("killed")) if len(attempts) == 1 else (3, Finished("diverged")),
        ):
            seen.extend(select(tmp_path, "SELECT progress FROM jobs"))
            clock.now += pause
            yield news

    monkeypatch.setattr("orchestrator.driver.loop.monotonic", lambda: clock.now)
    monkeypatch.setattr("orchestrator.executors.in_process.run_job", job)
    assert run_here(tmp_path, variants="mha", seeds="0").status == 1  # its only run diverged
    assert seen == [None, 0, 0.1, 0.1] * 2
    assert select(tmp_path, "SELECT seconds FROM jobs") == [0.5 + 3.5]


def test_the_longest_jobs_start_first(tmp_path):
    tasks = ", ".join(f"t{n}: {{corpus: corpus.txt, train: {{steps: {n}}}}}" for n in (2, 5, 3))
    run_here(tmp_path, variants="mha", seeds="0", tasks=f"{{{tasks}}}")
    order = "SELECT task FROM results JOIN jobs ON id = run_id ORDER BY started_at"
    assert select(tmp_path, order) == ["t5", "t3", "t2"]


@pytest.fixture
def memory(monkeypatch):
    """A device that holds so many examples in training, and lists the passes that it is given."""
    device, real = SimpleNamespace(holds=math.inf, passes=[]), Block.forward

    def forward(block, x, *rest):
        if block.training and torch.is_grad_enabled():
            device.passes.append(len(x))
            if len(x) > device.holds:
                raise torch.OutOfMemoryError("planted")
        return real(block, x, *rest)

    monkeypatch.setattr(Block, "forward", forward)
    return device


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_batch(tmp_path, memory):
    keys = {"variants": "mha", "seeds": "0", "train": "{steps: 4, batch: 8}"}
    figures = "SELECT run_id, train_tokens, loss FROM results"
    run_here(tmp_path, **keys)
    ((run_id, tokens, loss),) = select(tmp_path, figures)
    memory.holds, tight = 2, tmp_path / "tight"
    tight.mkdir()
    done = run_here(tight, **keys)
    assert re.findall(r"trying a micro-batch of (\d+)", done.err) == ["4", "2"]
    assert select(tight, figures) == [(run_id, tokens, pytest.approx(loss, abs=1e-5))]


def test_a_job_that_cannot_hold_one_example_is_stored_as_out_of_memory(tmp_path, memory):
    memory.holds = 0
    assert run_here(tmp_path, variants="mha", seeds="0").status == 1
    assert memory.passes == [4, 2, 1, 1]  # the last attempt recomputes
    assert select(tmp_path, "SELECT status, loss FROM results") == [("out_of_memory", None)]


def test_a_hung_job_times_out_and_goes_on_from_its_checkpoint_when_retried(tmp_path):
    gate = Gate(tmp_path)
    keys = gate.keys | {"seeds": "0"}
    run_here(tmp_path, **keys | {"seeds": "1"})  # compiles, which may take longer than the limit
    gate.shut()
    hung = run_here(tmp_path, "--set=resources.timeout=3", "--set=resources.attempts=1", **keys)
    assert (hung.status, "it hung: no progress for 3 s" in hung.err) == (1, True)
    gate.open()
    again = run_here(tmp_path, "--retry-failed", **keys)
    assert (again.status, "going on from its checkpoint" in again.err) == (0, True)


@pytest.mark.gpu
def test_a_suite_finds_the_gpu_and_trains_and_decodes_there_in_bfloat16(tmp_path):
    done = run_here(
        tmp_path, resources="{}", decode=DECODE, variants="[mha, q-mqa, hybrid-kda, dsa]"
    )
    assert done.status == 0, done.err
    for view in ("results", "decode_results"):
        assert select(tmp_path, f"SELECT DISTINCT device, dtype, status FROM {view}") == [
            ("cuda", "bfloat16", "done")
        ]
    assert select(tmp_path, "SELECT DISTINCT kernel FROM decode_results") == ["triton"]


def test_retime_replaces_the_timings_and_trains_nothing(tmp_path):
    run_here(tmp_path, seeds="0", decode=DECODE)
    before = select(tmp_path, "SELECT samples FROM timed_cells")
    assert "Ran 1 of 3" in run_here(tmp_path, "--retime", seeds="0", decode=DECODE).err
    after = select(tmp_path, "SELECT samples FROM timed_cells")
    assert len(after) == 4
    assert not set(before) & set(after)

"""What a command says at its end is about the plan that it ran, whatever has run beside it."""

import json

import pytest
import torch

import qkvbench
from tests.processes import paused
from tests.project import STEP, Project
from tests.suites import DECODE, run_here


def test_a_run_prints_its_own_plan_though_the_suite_was_planned_again(tmp_path, new_store):
    project = Project(tmp_path, new_store())
    with project.running(STEP, 5, flags=["--format", "json"], seeds="[0, 1]") as first:
        project.run(variants="mha", train="{steps: 1, batch: 1}")
        rows = json.loads(first.finish().out)
    shown = [(row["variant"], row["seeds"], row["train_tokens"]) for row in rows]
    assert shown == [("mha", 2, 4 * 4 * 16), ("q-mqa", 2, 4 * 4 * 16)]
    assert project.select("SELECT train_tokens FROM results") == [16]


def run_from_python(suite, db):
    return qkvbench.run(suite, db=db, storage="none", in_process=True)


def test_python_returns_its_own_plan_too(tmp_path):
    project = Project(tmp_path, tmp_path / "r.db")
    with paused(project.suite(), project.db, before=STEP, function=run_from_python) as first:
        project.run(variants="mha", seeds="7")
        frame = first.finish()
    assert list(zip(frame.variant, frame.seed, strict=True)) == [("mha", 0), ("q-mqa", 0)]


@pytest.mark.parametrize(("rates", "status"), [("1e25", 1), ("[1e25, 1e-3]", 0)])
def test_a_suite_fails_each_time_if_all_of_its_runs_diverged(tmp_path, rates, status):
    for _ in range(2):
        done = run_here(tmp_path, variants="mha", seeds="0", train=f"{{steps: 3, lr: {rates}}}")
        assert (done.status, "every run diverged" in done.err) == (status, bool(status))


def test_a_suite_that_only_times_fails_if_every_cell_did(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("planted")

    monkeypatch.setattr("workers.model.decoding.Decoding.step", fail)
    done = run_here(tmp_path, variants="mha", tasks="none", decode=DECODE)
    assert (done.status, "every timing failed" in done.err) == (1, True), done.err

"""A `shrink` that gives no results leaves no file, and no file of the user's is ever lost."""

from pathlib import Path

import pytest

import qkvbench
from orchestrator.executors.in_process import InProcessExecutor
from tests.released_models import make_model
from tests.suites import cli
from tests.support import prose
from workers.run import run_job
from workers.spec.events import Finished

SUITE = Path("shrink.yaml")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_model(folder := tmp_path_factory.mktemp("model"), head_dim=32, max_position_embeddings=512)
    return folder


@pytest.fixture(autouse=True)
def _in_a_folder_with_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("workers.timing.cell.BURST_SECONDS", 0)
    monkeypatch.setattr("orchestrator.shrink.suite.CALIBRATION_TOKENS", 512)
    Path("book.txt").write_text(prose(6000))
    Path("short.txt").write_text("Too short.")


def shrink(model, *flags):
    return cli("shrink", model, "--text", "book.txt", "--in-process", "--db", "r.db", *flags)


@pytest.mark.parametrize(
    "mistake",
    [
        {"text": "short.txt"},
        {"db": "book.txt"},
        {"storage": "book.txt/runs"},
        {"address": "127.0.0.1:1"},  # refused beside in_process, so nothing is dialled
        {"output": "missing/shrink.yaml"},
    ],
    ids=str,
)
def test_a_refusal_leaves_no_suite(model, mistake):
    done = shrink(model, *(f"--{flag}={value}" for flag, value in mistake.items()))
    assert (done.status, SUITE.exists()) == (2, False), done.err
    with pytest.raises(qkvbench.InputError):
        qkvbench.shrink(model, **{"text": "book.txt", "db": "r.db", "in_process": True} | mistake)
    assert not SUITE.exists()


@pytest.mark.parametrize("ending", ["cancelled", "failed", "interrupted"])
def test_jobs_that_give_no_result_leave_no_suite(model, monkeypatch, ending):
    def end(*_):
        if ending == "interrupted":
            raise KeyboardInterrupt
        yield Finished(ending, error="the model is too large")

    monkeypatch.setattr("orchestrator.executors.in_process.run_job", end)
    done = shrink(model)
    assert (done.status, SUITE.exists()) == (130 if ending == "interrupted" else 1, False), done.err


def test_the_answer_says_when_the_best_variant_s_retrieval_failed(model, monkeypatch):
    def fail_retrieval(job, *rest):
        if job.data.kind == "retrieval":
            yield Finished("out_of_memory", error="no room")
        else:
            yield from run_job(job, *rest)

    monkeypatch.setattr("orchestrator.executors.in_process.run_job", fail_retrieval)
    done = shrink(model, "--engine", "vllm")
    assert (done.status, SUITE.exists()) == (1, True)
    assert "has no result for retrieval" in done.out


def test_a_search_that_a_failure_cut_short_is_written_only_once_it_is_whole(model, monkeypatch):
    def fail_fp8(job, *rest):
        if job.model.cache == "fp8":
            yield Finished("out_of_memory", error="no room")
        else:
            yield from run_job(job, *rest)

    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.executors.in_process.run_job", fail_fp8)
        done = shrink(model, "--engine", "vllm")
    assert (done.status, SUITE.exists(), "stopped early" in done.out) == (1, False, True)
    assert (shrink(model, "--engine", "vllm").status, SUITE.exists()) == (0, True)


def test_the_corrected_command_runs_and_keeps_what_the_user_writes(model, monkeypatch):
    start = InProcessExecutor.start

    def write_and_start(*arguments):
        SUITE.write_text("name: mine")
        start(*arguments)

    assert shrink(model, "--text", "short.txt").status == 2
    monkeypatch.setattr(InProcessExecutor, "start", write_and_start)
    assert "the best is" in shrink(model, "--engine", "vllm").out
    assert "holds another suite" in shrink(model, "--engine", "vllm").err
    assert SUITE.read_text() == "name: mine"

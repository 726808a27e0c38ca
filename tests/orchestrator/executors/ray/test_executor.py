"""Placement and faults, on one real cluster with two logical GPUs."""

import os
import socket
import time
from contextlib import closing
from unittest.mock import Mock

import psutil
import pytest
import torch

from orchestrator.driver.loop import Driver
from orchestrator.driver.saving import save_plan
from orchestrator.executors.ray.cluster import embedded_cluster
from orchestrator.plan.jobs import make_plan
from orchestrator.resolution.resolver import resolve_entries
from orchestrator.store.schema import exclusive_transaction
from orchestrator.store.writer import open_for_writing
from orchestrator.suite.loading import load_suite
from tests.servers import under_uv_run, until
from tests.suites import DECODE, cli, select, spawned, write_suite
from workers.errors import InputError
from workers.spec.events import Finished, Started
from workers.spec.jobs import Hardware, TimingJob

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def address():
    with embedded_cluster(cpus=3, gpus=2):
        import ray

        yield ray.get_runtime_context().gcs_address


def drive(folder, work, **keys):
    """Logical GPUs cannot compute, so `work` stands in for the job, and torch is never asked."""
    from orchestrator.executors.ray.executor import RayExecutor
    from orchestrator.executors.ray.nodes import Cluster

    cluster, file = Cluster(), load_suite(write_suite(folder, **keys))
    cluster._hardware = lambda _, kind: Hardware(device=kind, name="logical", threads=1, torch="")
    with (
        closing(RayExecutor(cluster, work)) as executor,
        open_for_writing(str(folder / "r.db")) as store,
    ):
        plan = make_plan(file.suite, resolve_entries(file), cluster.probe_hardware)
        with exclusive_transaction(store.store) as connection:
            save_plan(connection, plan)
        Driver(plan, executor, store, Mock()).run(plan.job_ids)


@pytest.fixture
def report_placement():
    def work(job, placement, *_):
        import ray

        held = ray.get_runtime_context().get_assigned_resources()
        found = {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "pid": os.getpid(), **held}
        yield Started(placement.device, "logical", found)
        yield Finished("done")

    return work


def test_jobs_take_the_gpus_that_are_found_one_each_in_a_process_of_their_own(
    address, tmp_path, report_placement
):
    drive(tmp_path, report_placement, resources="{}", variants="[mha]", decode=DECODE)
    rows = select(
        tmp_path, "SELECT device, dtype, provenance ->> 'GPU', provenance ->> 'pid' FROM jobs"
    )
    assert [row[:3] for row in rows] == [("cuda", "bfloat16", 1)] * 3
    assert len({row[3] for row in rows}) == 3
    assert set(select(tmp_path, "SELECT provenance ->> 'gpus' FROM jobs")) <= {"0", "1"}


def test_on_cpus_a_timing_job_holds_its_whole_node(address, tmp_path, report_placement):
    drive(tmp_path, report_placement, decode=DECODE)
    held = (
        "SELECT DISTINCT kind, provenance ->> 'CPU', provenance ->> 'GPU' FROM jobs ORDER BY kind"
    )
    assert select(tmp_path, held) == [("timing", 3, None), ("train", 1, None)]


def test_a_lost_worker_s_job_is_retried_a_bounded_number_of_times(address, tmp_path):
    def work(job, *_):
        attempts = tmp_path / f"attempts-{job.seed}"
        with attempts.open("a") as file:
            file.write("x")
        yield Started("cpu", "logical", {})
        if job.seed == 0 or (job.seed == 1 and attempts.read_text() == "x"):
            os._exit(1)
        yield Finished("done")

    drive(tmp_path, work, variants="[mha]", seeds="[0, 1, 2]")
    assert select(tmp_path, "SELECT status FROM results") == ["failed", "done", "done"]
    assert [len((tmp_path / f"attempts-{seed}").read_text()) for seed in range(3)] == [3, 2, 1]


def test_a_hung_worker_is_killed_and_its_job_fails(address, tmp_path):
    def work(*_):
        yield Started("cpu", "logical", {"pid": os.getpid()})
        time.sleep(1000)

    drive(tmp_path, work, variants="mha", seeds="0", resources="{timeout: 1, attempts: 1}")
    ((status, error, pid),) = select(
        tmp_path, "SELECT status, error, provenance ->> 'pid' FROM jobs"
    )
    assert (status, "no progress for 1 s" in error) == ("failed", True)
    until(lambda: not psutil.pid_exists(pid))


def test_fractions_pack_jobs_on_a_gpu_and_timing_still_takes_a_whole_one(address, tmp_path):
    def work(job, placement, *_):
        import ray

        held = ray.get_runtime_context().get_assigned_resources()
        yield Started("cuda", "logical", held | {"shared": placement.shared})
        (tmp_path / f"here-{os.getpid()}").touch()
        while len(list(tmp_path.glob("here-*"))) < 3:  # so three must run at once, on two GPUs
            time.sleep(0.05)
        yield Finished("done")

    resources = "{gpus: 0.5, timeout: 120, attempts: 1}"
    drive(tmp_path, work, variants="mha", seeds="[0, 1, 2]", resources=resources, decode=DECODE)
    held = "SELECT DISTINCT kind, status, provenance ->> 'GPU', provenance ->> 'shared' FROM jobs"
    assert sorted(select(tmp_path, held)) == [("timing", "done", 1, 0), ("train", "done", 0.5, 1)]


def test_an_error_that_ray_reports_is_stored_without_its_colours(address, tmp_path):
    def work(*_):
        yield Started("cpu", "logical", {})
        raise KeyError("planted")

    drive(tmp_path, work, variants="mha", seeds="0")
    (error,) = select(tmp_path, "SELECT error FROM jobs")
    assert error.startswith("ray::on_one_worker() (pid=")
    assert "\x1b" not in error


def test_a_timing_at_low_priority_records_that_and_warns(address, monkeypatch):
    from orchestrator.executors.ray.work import on_one_worker

    monkeypatch.setattr(os, "getpriority", lambda *_: 7)
    started = Started("cpu", "logical", {})
    _, notice, event = on_one_worker(lambda *_: [started], Mock(job=Mock(TimingJob)), [])
    assert ("nice 7" in notice.text, event.provenance) == (True, {"nice": 7})


def test_an_accelerator_that_no_node_has_is_refused(address, tmp_path):
    with pytest.raises(InputError, match=r"no room for 1 CPU and 1 H100 GPU .* 3 CPUs and 2 GPUs"):
        drive(tmp_path, None, resources="{accelerator: H100}")


def test_address_runs_on_a_cluster_and_leaves_it_up(address, tmp_path):
    import ray

    suite = write_suite(tmp_path, variants="[mqa]", seeds="0", decode=DECODE)
    flags = "--address", address, "--db", tmp_path / "r.db"
    done = spawned("run", suite, *flags, **under_uv_run(tmp_path))
    assert (done.status, "INFO" in done.err) == (0, False), done.err
    assert select(tmp_path, "SELECT status FROM jobs") == ["done", "done"]
    assert ray.get(ray.put(7)) == 7


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
def test_a_gpu_that_torch_cannot_use_is_refused_with_the_way_out(address, tmp_path):
    done = spawned(
        "run",
        write_suite(tmp_path, resources="{}"),
        "--address",
        address,
        "--db",
        tmp_path / "r.db",
    )
    assert done.status == 2
    assert "resources.device: cpu" in done.err
    assert not (tmp_path / "r.db").exists()


def test_an_address_that_cannot_work_is_refused_at_once(tmp_path):
    with socket.socket() as ours:  # bound, so nobody else's, but not listening
        ours.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{ours.getsockname()[1]}"
        for bad, words in (
            (closed, "head is up"),
            (f"ray://{closed}", "HOST:PORT"),
            ("head", "HOST:PORT"),
        ):
            done = cli("run", write_suite(tmp_path), "--address", bad, "--db", tmp_path / "r.db")
            assert done.status == 2
            assert words in done.err

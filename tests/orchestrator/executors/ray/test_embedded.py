"""The command as a user runs it, with a real Ray that it starts itself."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.servers import under_uv_run
from tests.suites import COMMAND, DECODE, run_here, select, spawned, write_suite
from workers.devices.hardware import cpu_count

EXAMPLE = Path(__file__).parents[4] / "examples" / "smeared_keys.py"


def test_a_suite_with_a_plugin_runs_on_ray_as_it_does_in_process_even_under_uv_run(tmp_path):
    keys = {
        "plugins": "[mine.py]",
        "variants": "[mha, smeared-keys]",
        "resources": "{device: cpu, cpus: 1}",
    }
    for folder in (tmp_path, tmp_path / "here"):
        folder.mkdir(exist_ok=True)
        shutil.copy(EXAMPLE, folder / "mine.py")
    assert run_here(tmp_path / "here", **keys).status == 0
    suite = write_suite(tmp_path, decode=DECODE, **keys)
    done = spawned("run", suite, "--db", tmp_path / "r.db", **under_uv_run(tmp_path))
    assert done.status == 0, done.err
    assert not re.search("ERROR|INFO", done.err)
    assert select(tmp_path, "SELECT DISTINCT provenance ->> 'nice' FROM jobs") == [os.nice(0)]
    losses = "SELECT run_id, loss FROM results"
    assert select(tmp_path, losses) == select(tmp_path / "here", losses)
    assert select(tmp_path, "SELECT DISTINCT status, kernel FROM decode_results") == [
        ("done", "numba")
    ]
    alone = (
        "SELECT MAX(finished_at) <= (SELECT started_at FROM jobs WHERE kind = 'timing') FROM jobs"
    )
    assert select(tmp_path, f"{alone} WHERE kind = 'train'") == [1]


@pytest.mark.cluster
def test_the_embedded_cluster_stays_on_loopback_and_workers_keep_the_real_home(tmp_path, program):
    (tmp_path / "mine.py").write_text(
        EXAMPLE.read_text()
        + f"\nimport os\nopen({str(tmp_path / 'homes')!r}, 'a').write(os.environ['HOME'] + '\\n')"
    )
    suite = write_suite(tmp_path, plugins="[mine.py]", variants="[smeared-keys]", seeds="0")
    trace = [
        program("strace"),
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto",
        "-o",
        tmp_path / "trace",
    ]
    done = spawned("run", suite, "--db", tmp_path / "r.db", prefix=trace)
    assert done.status == 0, done.err
    addresses = set(
        re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    )
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert (tmp_path / "homes").read_text().splitlines() == [str(Path.home())] * 2  # driver, worker


def as_in_a_terminal():
    """A test run in the background inherits an ignored SIGINT, and would pass that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.skipif(cpu_count() < 2, reason="one job must finish while another runs")
@pytest.mark.cluster
def test_ctrl_c_keeps_finished_results_and_leaves_no_process(tmp_path):
    tasks = "{short: {corpus: corpus.txt}, endless: {corpus: corpus.txt, train: {steps: 1e7}}}"
    suite = write_suite(tmp_path, variants="[mha]", seeds="0", tasks=tasks)
    command = [*COMMAND, "run", suite, "--db", tmp_path / "r.db"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=as_in_a_terminal,
    ) as run:
        try:
            assert any("short" in line and "done" in line for line in run.stderr)
            children = psutil.Process(run.pid).children(recursive=True)
            os.killpg(run.pid, signal.SIGINT)  # as a terminal does
            assert run.wait(60) == 130
            rest = run.stderr.read()
        finally:
            run.kill()
    assert "Traceback" not in rest
    assert select(tmp_path, "SELECT status FROM results") in (
        ["done", "cancelled"],
        ["done", "pending"],
    )
    _, alive = psutil.wait_procs(children, timeout=20)
    assert children
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []

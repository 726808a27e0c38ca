"""Runs suites in this process, or in a subprocess for the Python API.

Ray reads its token and its network settings only once in a process. The subprocess keeps a run from
inheriting those of the caller's own Ray, and from leaving its own behind.
"""

import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from pathlib import Path

from orchestrator.driver.loop import Listener
from orchestrator.driver.outcome import Outcome
from qkvbench.output.progress import ProgressDisplay
from workers.errors import InputError

Work = Callable[[Listener], Outcome]


def run_here(work: Work) -> Outcome:
    """Do the work, and send what Ray or a plug-in prints to standard error, away from rows."""
    with redirect_stdout(sys.stderr), closing(ProgressDisplay()) as display:
        return work(display)


def run_in_subprocess(work: Work) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        message = Path(folder, "message")
        message.write_bytes(pickle.dumps(work))
        child = subprocess.Popen([sys.executable, "-m", __name__, str(message)])
        try:
            child.wait()
        finally:
            child.terminate()
            child.wait()
        if child.returncode:
            raise RuntimeError(f"the run ended with status {child.returncode}")
        answer: Outcome | InputError = pickle.loads(message.read_bytes())
    if isinstance(answer, InputError):
        raise answer
    return answer


def _run_as_child(message: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller passes an interrupt on, once
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))
    try:
        message.write_bytes(pickle.dumps(run_here(pickle.loads(message.read_bytes()))))
    except InputError as error:
        message.write_bytes(pickle.dumps(error))


if __name__ == "__main__":
    _run_as_child(Path(sys.argv[1]))

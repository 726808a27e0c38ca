"""Commands in processes of their own, which a test can pause or kill at any call."""

import multiprocessing
import os
import pkgutil
import sys
from contextlib import contextmanager
from itertools import count
from types import ModuleType
from unittest.mock import patch

from tests.suites import cli

# A forked process does not have to import torch again.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "qkvbench.api", "qkvbench.subprocess", "torch._dynamo"])
LIMIT_SECONDS = 240


def _child(pipe, environment, function, arguments, target, nth):
    os.environ.update(environment)
    real, calls = pkgutil.resolve_name(target), count(1)

    def pausing(*values, **keys):
        if next(calls) == nth:
            pipe.send("paused")
            pipe.recv()
        return real(*values, **keys)

    with patch(target, pausing):
        pipe.send(function(*arguments))


class Paused:
    def __init__(self, process, pipe):
        self._process, self._pipe = process, pipe

    def receive(self):
        assert self._pipe.poll(LIMIT_SECONDS), "it never answered"
        return self._pipe.recv()

    def finish(self):
        """Let it go on, and return what it returns."""
        self._pipe.send("go on")
        return self.receive()

    def kill(self):
        self._process.kill()
        self._process.join()


@contextmanager
def paused(*arguments, before, nth=1, function=cli):
    """Start a command, and yield once it is about to call `before` for the `nth` time."""
    ours, theirs = _CONTEXT.Pipe()
    request = theirs, dict(os.environ), function, arguments, before, nth
    # Streamlit's test runner leaves a page as the main module, which the child would run.
    with patch.dict(sys.modules, {"__main__": ModuleType("__main__")}):
        (process := _CONTEXT.Process(target=_child, args=request)).start()
    theirs.close()
    command = Paused(process, ours)
    try:
        assert (answer := command.receive()) == "paused", answer
        yield command
    finally:
        command.kill()

"""No measure holds the logits of a whole window."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tests.support import BYTES, corpus, loud_model, prose
from workers.backends import logits
from workers.backends.native import NativeBackend
from workers.scoring.likelihood import log_likelihoods
from workers.scoring.scorer import Scorer
from workers.spec.data import RecallData
from workers.tasks.distillation import DistillationTask
from workers.tasks.registry import make_task

VOCAB, CONTEXT = 5003, 256
TEXT = corpus(validation=prose()[:CONTEXT])


class MostLogits(TorchFunctionMode):
    """Finds the most tokens for which any tensor has a number for each word."""

    tokens = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        found = function(*arguments, **(options or {}))
        if isinstance(found, torch.Tensor) and found.shape[-1:] == (VOCAB,):
            self.tokens = max(self.tokens, found.numel() // VOCAB)
        return found


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(logits.BLOCK_LOGITS, "cpu", 70 * VOCAB)
    return loud_model(vocab=VOCAB, context=CONTEXT, layers=1)


def scorer(model, data=BYTES):
    return Scorer(model, make_task(data, TEXT, CONTEXT, 0), "float32", 64)


def recovery(model):
    task = DistillationTask(BYTES, TEXT, 0, model)
    return task.loss(model, task.batch(0, 2))


MEASURES = {
    "loss": lambda model: scorer(model).evaluate("test"),
    "validation": lambda model: scorer(model).mean_loss(scorer(model).validation_sample(1)),
    "recall": lambda model: scorer(model, RecallData(pairs=(4,), symbols=40)).evaluate(
        "validation"
    ),
    "likelihood": lambda model: log_likelihoods(NativeBackend(model), [([1], [2] * CONTEXT)]),
    "recovery": recovery,
}


@pytest.mark.parametrize("measure", MEASURES)
def test_a_measure_holds_one_block_of_logits(measure, model):
    with MostLogits() as most:
        MEASURES[measure](model)
    assert most.tokens == 70


def test_an_inspection_computes_no_logits(model):
    with MostLogits() as most:
        assert scorer(model).inspect().maps
    assert most.tokens == 0


def test_recovery_in_blocks_has_the_loss_and_gradient_of_the_whole(model):
    student = loud_model("mqa", vocab=VOCAB, context=CONTEXT, layers=1)
    weight = student.mixers[0].project.weight.requires_grad_()
    task = DistillationTask(BYTES, TEXT, 0, model)
    batch = task.batch(0, 2)
    ours, theirs = (each(batch[0]).flatten(0, 1).log_softmax(-1) for each in (student, model))
    whole = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    found, expected = (
        (loss, *torch.autograd.grad(3 * loss, weight))
        for loss in (task.loss(student, batch), whole)
    )
    torch.testing.assert_close(found, expected)


PEAK = """
from pathlib import Path
import numpy as np
from tests.support import BYTES, corpus, loud_model
from workers.backends.native import NativeBackend
from workers.scoring import kl, loss
from workers.tasks.language import LanguageTask

backend = NativeBackend(loud_model(vocab=50_257, width=16, layers=1))
reference = kl.Reference(np.ones((4096, 16), np.float32), is_own=False)
for context in (256, 4096):
    task = LanguageTask(BYTES, corpus(test="a" * context), context, 0)
    list(loss.evaluate(backend, task, "test", 1, reference))
    print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it is about the allocator of glibc")
def test_the_peak_of_scoring_does_not_grow_with_the_logits():
    """By chance, a sound heap grows by 80 to 220 MB. A fragmented one grows by 360 MB or more."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}  # for a steadier heap

    def growth():
        peaks = subprocess.check_output([sys.executable, "-c", PEAK], env=env)
        short, long = map(int, peaks.split())
        return 1024 * (long - short)

    assert any(growth() < 200e6 for _ in range(3))  # the long window's logits have 823 MB

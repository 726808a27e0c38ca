import pytest

from tests.support import BYTES, corpus, loud_model
from tests.workers.backends.others import InBlocks
from workers.backends.native import NativeBackend
from workers.scoring import loss
from workers.tasks.base import Watched
from workers.tasks.language import LanguageTask

BLOCK = 8
TASK = LanguageTask(BYTES, corpus(test="a text of some length, " * 4), context=46, seed=0)


class NativeInBlocks(InBlocks, NativeBackend):
    pass


def in_blocks(model, block):
    backend = NativeInBlocks(model)
    backend.block = block
    return backend


def window_losses(backend):
    return Watched(loss.evaluate(backend, TASK, "test", 2)).finish().by_item[0].items


@pytest.mark.parametrize("block", [1, BLOCK])
@pytest.mark.parametrize(
    "variant",
    [
        *("mha", "q-mqa", "mla", "low-rank", "cla-2", "gated-deltanet"),
        {"kind": "gqa-2", "cache": "int8"},
        {"kind": "swa", "window": 12, "sinks": 2, "cache": "float8"},
    ],
    ids=str,
)
def test_the_single_pass_equals_blocks_through_the_cache(variant, block):
    model = loud_model(variant)
    expected = window_losses(NativeBackend(model))
    assert window_losses(in_blocks(model, block)) == pytest.approx(expected, rel=1e-4)


def test_a_model_in_training_is_scored_without_dropout_and_goes_on_training():
    model = loud_model()
    expected = window_losses(NativeBackend(model))
    for block in model.train().blocks:
        block.dropout = 0.5
    assert window_losses(NativeBackend(model)) == expected
    assert all(each.training for each in model.modules())

import pytest
import torch
import torch.nn.functional as F

from tests.support import BYTES, corpus, loud_model
from workers.backends.native import NativeBackend
from workers.data.model_tokenizer import ModelTokenizer
from workers.kernels import softmax
from workers.kernels.step import Step
from workers.scoring import loss
from workers.scoring.generation import LanguageModel, Sampling
from workers.scoring.likelihood import log_likelihoods
from workers.spec.attention import AttentionSpec
from workers.tasks.base import Watched
from workers.tasks.language import LanguageTask

BLOCK, KEPT = 8, 11
TASK = LanguageTask(BYTES, corpus(test="a text of some length, " * 4), context=46, seed=0)


def in_blocks(model, block=BLOCK):
    backend = NativeBackend(model)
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


def evict(step, query, keys, values, *_, **__):
    """Attend after dropping the oldest rows until the whole block fits in `KEPT`."""
    first = -KEPT if step.cache else 0
    return softmax.attend(query, keys[:, :, first:], values[:, :, first:], None, 0.25)


def masked_logits(model, tokens, ends, monkeypatch):
    """Return the logits of one pass, in which each token sees what `evict` leaves to its block."""
    index, ends = torch.arange(tokens.shape[1]), torch.tensor(ends)
    first = ends[torch.bucketize(index, ends, right=True)] - KEPT
    mask = (index <= index[:, None]) & (index >= first[:, None])
    with monkeypatch.context() as patch:
        patch.setattr(
            Step,
            "attend",
            lambda _, q, k, v, *__, **___: F.scaled_dot_product_attention(q, k, v, mask),
        )
        return model(tokens)


def test_a_method_that_depends_on_the_order_of_tokens_is_scored_as_it_runs(monkeypatch):
    model = loud_model()
    ((inputs, targets),) = TASK.held_out("test", 2)
    logits = masked_logits(model, inputs, [8, 16, 24, 32, 40, 46], monkeypatch)
    expected = F.cross_entropy(logits.mT, targets, reduction="none").mean(1).tolist()
    monkeypatch.setattr(Step, "attend", evict)
    assert window_losses(NativeBackend(model)) != pytest.approx(expected, rel=1e-3)
    slots = AttentionSpec.slots
    monkeypatch.setattr(
        AttentionSpec, "slots", lambda *own: [slot.replace(block=BLOCK) for slot in slots(*own)]
    )
    assert window_losses(NativeBackend(model)) == pytest.approx(expected, rel=1e-5)


def test_such_a_method_sees_no_padding_and_generates_through_its_blocks(monkeypatch):
    model, text = loud_model(), list(b"the quick brown fox jumps over")
    monkeypatch.setattr(Step, "attend", evict)
    backend, pairs = in_blocks(model), [(text[:20], text[20:]), (text[:15], text[15:19])]
    assert log_likelihoods(backend, pairs) == [log_likelihoods(backend, [p])[0] for p in pairs]

    writer = LanguageModel(backend, ModelTokenizer(description="", separator=255, start=10))
    written = list(writer.continue_tokens(text[:20], Sampling(max_tokens=6)))
    tokens = torch.tensor([text[:20] + written[:-1]])
    logits = masked_logits(model, tokens, [8, 16, *range(20, 26)], monkeypatch)
    assert written == logits[0, 19:].argmax(-1).tolist()


def test_a_model_in_training_is_scored_without_dropout_and_goes_on_training():
    model = loud_model()
    expected = window_losses(NativeBackend(model))
    for block in model.train().blocks:
        block.dropout = 0.5
    assert window_losses(NativeBackend(model)) == expected
    assert all(each.training for each in model.modules())

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import BYTES, corpus, loud_model, prose
from workers.scoring.scorer import Scorer
from workers.tasks.language import LanguageTask

CONTEXT = 16


def evaluate(model, text, batch=2, data=BYTES):
    task = LanguageTask(data, corpus(test=text), CONTEXT, seed=0)
    return Scorer(model, task, "float32", batch).evaluate("test")


@pytest.mark.parametrize("length", [1, 5, 16, 17, 50, 64])
@pytest.mark.parametrize("batch", [1, 2, 100])
def test_every_held_out_token_is_scored_once_and_no_padding_is(length, batch):
    model, text = loud_model(), prose()[:length]
    stream, nats, correct = torch.tensor(list(b"\n" + text.encode())), 0.0, 0
    for index in range(length):  # each token alone, from what precedes it in its window
        logits = model(stream[None, index - index % CONTEXT : index + 1])[0, -1]
        nats += F.cross_entropy(logits, stream[index + 1]).item()
        correct += int(logits.argmax() == stream[index + 1])
    scores = evaluate(model, text, batch)
    assert scores.tokens == length
    assert scores.loss == pytest.approx(nats / length, rel=1e-5)
    assert scores.accuracy == correct / length


def test_bits_per_byte_counts_real_bytes():
    model = loud_model(vocab=512)
    model.embedding.weight.zero_()  # every token gets 1/512: nine bits
    scores = evaluate(model, "😀é")
    assert scores.tokens == 6
    assert scores.metrics["bits_per_byte"] == pytest.approx(9)
    assert scores.loss == pytest.approx(math.log(512))


def test_accuracy_counts_the_most_likely_token():
    model = loud_model()
    model.output = lambda features: F.one_hot(torch.tensor([ord("a")] * len(features)), 256)
    assert evaluate(model, "abaa" * 9).accuracy == 0.75


def test_an_epoch_repeats_no_target_and_batches_depend_only_on_seed_and_step():
    numbers = corpus(train="".join(map(chr, range(1, 104))))
    task = LanguageTask(BYTES, numbers, context=10, seed=0)
    inputs, epoch = map(torch.cat, zip(*(task.batch(step, 2) for step in range(5)), strict=True))
    assert torch.equal(inputs + 1, epoch)
    assert (epoch.diff() == 1).all()
    assert len(epoch.unique()) == 100
    assert not torch.equal(task.batch(1, 10)[1], epoch)
    assert torch.equal(task.batch(0, 10)[1], epoch)
    assert torch.equal(task.batch(1, 7)[1][:3], epoch[7:])  # a batch may straddle two epochs
    assert not torch.equal(LanguageTask(BYTES, numbers, 10, seed=1).batch(0, 10)[1], epoch)


def test_loss_by_position_and_beyond_the_trained_context():
    model, text = loud_model(), prose()[:128]
    scores = evaluate(model, text, data=BYTES.replace(long_contexts=(32, 64)))
    stream = torch.tensor(list(b"\n" + text.encode()))

    def nats(context):
        logits = model(stream[:-1].view(-1, context))
        return F.cross_entropy(logits.mT, stream[1:].view(-1, context), reduction="none")

    by_position = [each for each in scores.breakdowns if each.name == "loss_by_position"]
    assert [n for each in by_position for n in range(each.low, each.high + 1)] == list(range(64))
    for each in by_position:
        expected = nats(CONTEXT if each.low < CONTEXT else 64)[:, each.low : each.high + 1]
        assert (each.value, each.count) == pytest.approx((expected.mean().item(), expected.numel()))
    by_context = {each.low: each.value for each in scores.breakdowns if each not in by_position}
    assert by_context == pytest.approx({n: nats(n).mean().item() for n in (16, 32, 64)})
    assert scores.loss == by_context[16]

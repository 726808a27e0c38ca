"""The measures of long contexts equal what `transformers` gives, token by token."""

import copy

import numpy as np
import pytest
import torch

from tests.released_models import make_model
from tests.support import BYTES, corpus
from tests.workers.backends.others import TransformersBackend
from workers.data.arrays import Draft
from workers.scoring import key_tokens, loss
from workers.scoring.kl import Reference
from workers.scoring.reference import record
from workers.tasks.base import UNSCORED, Watched
from workers.tasks.language import LanguageTask

CONTEXT, SHORT = 128, 16


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("model"))
    model.lm_head.weight.mul_(4)  # so that it is sure of what it writes
    return model


@pytest.fixture(scope="module")
def windows(released):
    """The model's own texts, of unequal lengths, with a third of the targets left out."""
    torch.manual_seed(0)
    texts = released.generate(
        torch.arange(1, 9)[:, None], do_sample=True, min_new_tokens=CONTEXT, max_new_tokens=CONTEXT
    )
    texts = [text[: n + 1] for text, n in zip(texts, [128] * 6 + [20, 75], strict=True)]
    return [(x[:-1], x[1:].where(torch.rand(len(x) - 1) > 1 / 3, UNSCORED)) for x in texts]


def scored(released, variant, windows, folder):
    class Task(LanguageTask):
        def held_out(self, split, size, context=None):
            if size > 1:
                yield tuple(map(torch.stack, zip(*windows[:6], strict=True)))
            yield from ((x[None], y[None]) for x, y in windows[6 if size > 1 else 0 :])

    task = Task(BYTES, corpus(), CONTEXT, 0)
    list(record(TransformersBackend(released), task, "float32", draft := Draft(folder)))
    is_key = draft.read("is_key") if "is_key" in draft.layouts else None
    reference = Reference(draft.read("features"), False, is_key=is_key)
    scores = Watched(loss.evaluate(TransformersBackend(variant), task, "test", 6, reference))
    return {each.metric: each for each in scores.finish().by_item}, scores.result.breakdowns


def by_hand(released, variant, windows):
    """Return each scored token's window, position, KL, and whether it is a key token."""
    rows = []
    for window, (inputs, targets) in enumerate(windows):
        theirs, ours = (m(inputs[None]).logits[0].log_softmax(-1) for m in (released, variant))
        for at in (targets != UNSCORED).nonzero()[:, 0].tolist():
            long, is_key = -theirs[at, targets[at]], False
            if at >= 2 * SHORT and long < 2:
                seen = inputs[[0, *range((at // SHORT - 1) * SHORT + 1, at + 1)]]
                short = -released(seen[None]).logits[0, -1].log_softmax(-1)[targets[at]]
                is_key = bool(short - long > 2)
            rows.append((window, at, float(theirs[at].exp() @ (theirs[at] - ours[at])), is_key))
    return map(np.array, zip(*rows, strict=True))


def test_each_measure_is_that_of_the_scored_tokens(released, windows, tmp_path, monkeypatch):
    monkeypatch.setattr(key_tokens, "LEAST_CONTEXT", CONTEXT)
    variant = copy.deepcopy(released)
    variant.model.layers[1].self_attn.v_proj.weight.mul_(0.7)
    scores, breakdowns = scored(released, variant, windows, tmp_path)
    window, position, kl, is_key = by_hand(released, variant, windows)
    assert 10 < is_key.sum() < len(kl) / 2
    expected = {
        "kl": kl.mean(),
        "kl_second_half": kl[position >= 64].mean(),
        "kl_p99": np.percentile(kl, 99),
        "kl_key_tokens": kl[is_key].mean(),
        "key_tokens": is_key.sum(),
    }
    assert {name: scores[name].value for name in expected} == pytest.approx(expected, rel=1e-4)
    assert scores["kl_key_tokens"].item_sizes == np.bincount(window, is_key).tolist()

    bins = [each for each in breakdowns if each.name == "kl_by_position"]
    inside = [(each.low <= position) & (position <= each.high) for each in bins]
    assert [each.value for each in bins] == pytest.approx(
        [kl[x].mean() for x in inside], 1e-3, 1e-5
    )
    assert sum(each.count for each in bins) == len(kl)
    # This is Cochran's variance of a ratio, over the six windows that reach the last bin.
    sums, counts = np.bincount(window, kl * inside[-1])[:6], np.bincount(window, inside[-1])[:6]
    error = (sums - bins[-1].value * counts).std(ddof=1) / (6**0.5 * counts.mean())
    assert (bins[-1].standard_error, bins[-1].windows) == (pytest.approx(error, rel=1e-3), 6)


def test_a_short_context_costs_no_further_pass(released, tmp_path):
    passes, backend = [], TransformersBackend(released)
    task = LanguageTask(BYTES, corpus(test="a" * 2048), 1024, 0)
    with released.model.embed_tokens.register_forward_hook(lambda *x: passes.append(x[2].shape[1])):
        list(record(backend, task, "float32", draft := Draft(tmp_path)))
    assert (sum(passes), "is_key" in draft.layouts) == (2048, False)


def test_without_key_tokens_they_are_counted_but_have_no_kl(released, tmp_path, monkeypatch):
    monkeypatch.setattr(key_tokens, "LEAST_CONTEXT", CONTEXT)
    tokens = torch.arange(1, 100)
    unlikely = released(tokens[None]).logits[0].argmin(-1)
    scores, _ = scored(released, released, [(tokens, unlikely)] * 6, tmp_path)
    assert (scores["key_tokens"].value, "kl_key_tokens" in scores) == (0, False)

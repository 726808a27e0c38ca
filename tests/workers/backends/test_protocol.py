"""Every measure works on a second backend, and gives what its model gives when called directly."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from tests.released_models import make_model, tokenizer_json
from tests.support import BYTES, corpus
from tests.workers.backends.others import TransformersBackend
from workers.data.arrays import Draft
from workers.data.model_tokenizer import ModelTokenizer
from workers.scoring import loss, pass_key
from workers.scoring.generation import LanguageModel
from workers.scoring.kl import Reference
from workers.scoring.reference import record
from workers.tasks.base import Watched
from workers.tasks.language import LanguageTask

FAMILIES = {"granite": {"logits_scaling": 0.3}, "gemma2": {"final_logit_softcapping": 1.5}}
TOKENIZER = ModelTokenizer(description=tokenizer_json(), separator=0, start=0)


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), request.param, **FAMILIES[request.param])


@pytest.fixture(params=[None, 5], ids=["whole", "in blocks"])
def backend(request, model):
    return TransformersBackend(model, request.param)


def test_loss_and_kl_include_the_scale_of_the_logits(model, backend, tmp_path):
    task = LanguageTask(BYTES, corpus(test="some text " * 8), context=20, seed=0)
    ((inputs, targets),) = task.held_out("test", 4)
    released = copy.deepcopy(model)
    released.model.layers[0].self_attn.v_proj.weight.mul_(-1)
    list(record(TransformersBackend(released), task, "float32", draft := Draft(tmp_path)))
    reference = Reference(draft.read("features"), is_own=False)
    scores = Watched(loss.evaluate(backend, task, "test", 3, reference)).finish()

    ours, theirs = (each(inputs).logits.log_softmax(-1) for each in (model, released))
    unscaled = model.lm_head(model.model(inputs).last_hidden_state).log_softmax(-1)
    assert (ours - unscaled).abs().mean() > 0.1
    assert {each.metric: each.value for each in scores.by_item[:4]} == pytest.approx(
        {
            "loss": F.nll_loss(ours.mT, targets).item(),
            "accuracy": (ours.argmax(-1) == targets).double().mean().item(),
            "kl": (theirs.exp() * (theirs - ours)).sum(-1).mean().item(),
            "top_agreement": (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(),
        },
        rel=1e-4,
    )


def test_the_pass_key_is_right_where_it_is_what_the_model_would_write(model, backend):
    prompt = torch.arange(30, 44)[None]
    right = model.generate(prompt, max_new_tokens=3, min_new_tokens=3, do_sample=False)[0]
    texts = torch.stack((right, right.flip(0)))
    arrays = {"tokens": texts.flatten(), "questions": torch.tensor([[16, 50, 3]] * 2)}
    hits, losses = Watched(pass_key.evaluate(backend, arrays)).finish().by_item
    nats = F.cross_entropy(model(texts).logits[:, -4:-1].mT, texts[:, -3:], reduction="none")
    assert hits.items == [1, 0]
    assert losses.items == pytest.approx(nats.sum(1).tolist(), rel=1e-4)


def test_lm_eval_and_generation_get_the_model_s_own_answers(model, backend):
    from lm_eval.api.instance import Instance

    from workers.scoring.downstream import Adapter

    adapter = Adapter(LanguageModel(backend, TOKENIZER), context=64)
    prompt = TOKENIZER.encode("the quick brown fox jumps over")
    written = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0]
    arguments = TOKENIZER.decode(prompt), {"until": [], "max_gen_toks": 8}
    found = adapter.generate_until([Instance("generate_until", {}, arguments, 0)])
    assert found == [TOKENIZER.decode(written[len(prompt) :].tolist())]

    chances = model(written[None]).logits[0].log_softmax(-1)[:-1].gather(1, written[1:, None])
    spans = list(pairwise([2, 4, len(prompt), len(written)]))
    requests = [(None, written[:a].tolist(), written[a:b].tolist()) for a, b in spans]
    assert [nats for nats, _ in adapter._loglikelihood_tokens(requests)] == pytest.approx(
        [chances[a - 1 : b - 1].sum().item() for a, b in spans], rel=1e-4, abs=1e-4
    )

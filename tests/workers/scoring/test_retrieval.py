import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import loud_model, prose
from tests.workers.scoring.readers import Reader
from workers.backends.native import NativeBackend
from workers.data.corpus import language_source
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.retrieval import retrieval_source
from workers.data.source import Request
from workers.errors import InputError
from workers.scoring.retrieval import ask, evaluate
from workers.spec.retrieval import RetrievalTest
from workers.spec.settings import LanguageSettings
from workers.tasks.base import Watched

CONTEXT = 2000


@pytest.fixture
def prepare(tmp_path):
    (tmp_path / "corpus.txt").write_text(prose())
    text = language_source(LanguageSettings(corpus="corpus.txt"), Request(tmp_path))
    request = Request(tokenizer=ModelTokenizer.of_arrays(text.arrays))
    return lambda **keys: retrieval_source(RetrievalTest(**keys), text, request).arrays


def scores_of(variant, released, arrays):
    answers = Watched(ask(released, arrays, CONTEXT)).finish()
    found = Watched(evaluate(variant, arrays, CONTEXT, answers)).finish()
    return {each.metric: each.value for each in found.by_item}, found.breakdowns


def test_a_perfect_reader_answers_fifty_questions_from_five_cached_prompts(prepare):
    arrays, reader = prepare(retrieval=CONTEXT), Reader()
    assert Watched(ask(reader, arrays, CONTEXT)).finish().right.tolist() == [True] * 50
    assert reader.tokens_read < 5 * CONTEXT + 50 * 100
    prompt, length = arrays["questions"].T[:2]
    assert (arrays["prompts"][prompt] + length - 1).max() == CONTEXT
    assert b"?" not in bytes(arrays["prompt_tokens"].tolist())


def test_only_what_the_released_model_gets_right_counts(prepare):
    arrays = prepare(retrieval=CONTEXT)
    text = bytes(arrays["prompt_tokens"].tolist())
    ends, (prompt, lengths, _, _, is_chain) = arrays["prompts"].cumsum(), arrays["questions"].T
    questions = np.split(arrays["question_tokens"], lengths.cumsum()[:-1])
    replies = [bytes(each.tolist()).partition(b"? ")[2] for each in questions]
    near = sum(
        b"\n" + reply in text[ends[own] - 900 : ends[own]]
        for reply, own in zip(replies, prompt, strict=True)
    )
    assert (is_chain.sum(), 10 < near < 30) == (10, True)
    scores, bins = scores_of(Reader(window=900), Reader(follows_chains=False), arrays)
    assert (scores["retrieval_questions"], "retrieval_chains" in scores) == (40, False)
    assert scores["retrieval"] == scores["retrieval_keys"] == pytest.approx(near / 40)
    assert [(each.low, each.value, each.count) for each in bins[::3]] == [(0, 0, 10), (75, 1, 10)]


def test_there_is_no_figure_if_the_released_model_gets_nothing_right(prepare):
    scores, bins = scores_of(Reader(), Reader(window=1), prepare(retrieval=CONTEXT))
    assert ("retrieval" in scores, scores["retrieval_questions"], bins) == (False, 0, [])
    assert scores["accuracy"] == 1


@pytest.mark.parametrize("variant", ["mha", "hybrid-mamba2", "swa"])
def test_a_shared_cache_gives_what_each_question_gives_alone(prepare, variant):
    arrays = prepare(retrieval=400, prompts=2, keys=2, distractors=0, chains=1)
    model = loud_model(variant, context=400, vocab=256)
    prompts = torch.tensor(arrays["prompt_tokens"]).long().split(arrays["prompts"].tolist())
    owners, lengths = arrays["questions"].T[:2].tolist()
    questions = torch.tensor(arrays["question_tokens"]).long().split(lengths)
    texts = [torch.cat((prompts[n], own)) for n, own in zip(owners, questions, strict=True)]
    alone = [F.cross_entropy(model(x[None, :-1])[0, -6:], x[-6:], reduction="sum") for x in texts]
    found = Watched(ask(NativeBackend(model), arrays, 400)).finish()
    assert found.nats == pytest.approx(np.array(alone), rel=1e-5)


def test_a_test_that_cannot_be_asked_is_refused(prepare):
    with pytest.raises(InputError, match="a context of 300 cannot hold the hidden lines"):
        prepare(retrieval=300)
    with pytest.raises(InputError, match="leaves no question"):
        RetrievalTest.parse({"retrieval": 300, "keys": 0, "chains": 0})

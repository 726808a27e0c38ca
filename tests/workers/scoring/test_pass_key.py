import pytest
import torch
import torch.nn.functional as F

from tests.support import prose
from tests.workers.backends.others import StandIn
from workers.data.corpus import language_source
from workers.data.model_tokenizer import ModelTokenizer
from workers.data.pass_key import pass_key_source
from workers.data.source import Request
from workers.errors import InputError
from workers.scoring.pass_key import evaluate
from workers.spec.settings import LanguageSettings, PassKeyTest
from workers.tasks.base import Watched


class Reader(StandIn):
    """Stands in for a model of bytes that copies the key if it lies in its last 110 tokens."""

    def features(self, tokens, cache=None):
        text = bytes(tokens[0].tolist())
        found = text[-110:].find(b" is the pass key.")
        key = text[-110:][found - 5 : found] if found >= 5 else b"?????"
        return 50 * F.one_hot(torch.tensor([list(bytes(len(text) - 6) + b" " + key)]), 256)


def test_the_pass_key_is_scored_by_depth_and_context(tmp_path):
    (tmp_path / "corpus.txt").write_text(prose())
    text = language_source(LanguageSettings(corpus="corpus.txt"), Request(tmp_path))
    request = Request(tokenizer=ModelTokenizer.of_arrays(text.arrays))
    source = pass_key_source(PassKeyTest(pass_key=(128, 400), depths=4, trials=3), text, request)
    scores = Watched(evaluate(Reader(), source.arrays)).finish()
    found = {(each.name, each.low): (each.value, each.count) for each in scores.breakdowns}
    assert [found["accuracy_by_context", n] for n in (128, 400)] == [(1, 12), (0.25, 12)]
    # At 400 tokens, only the last eighth of the text is near enough to the question.
    by_depth = [found["accuracy_by_depth_at_400", depth][0] for depth in (12, 38, 62, 88)]
    assert (by_depth, scores.accuracy) == ([0, 0, 0, 1], 15 / 24)
    with pytest.raises(InputError, match="cannot hold the key"):
        pass_key_source(PassKeyTest(pass_key=(40,)), text, request)

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.workers.backends.others import StandIn
from workers.scoring import recall
from workers.spec.data import RecallData, SetData, SyntheticData
from workers.tasks.base import UNSCORED
from workers.tasks.registry import make_task

RECALL = RecallData(pairs=(2, 5), symbols=20)


class Model(StandIn):
    def __init__(self, answer, classes):
        self.answer, self.vocab = answer, classes

    def features(self, tokens, cache=None):
        answers = torch.tensor([self.answer(row) for row in tokens.tolist()])
        return 9.0 * F.one_hot(answers, self.vocab)

    __call__ = features


@pytest.mark.parametrize(
    ("problem", "answer"),
    {
        "reverse": lambda x: x[::-1],
        "sort": sorted,
        "sub": lambda x: [9 - digit for digit in x],
        "swap": lambda x: x[8:] + x[:8],
        "copy": lambda x: x,
    }.items(),
)
def test_the_list_tasks_have_their_answers_and_both_accuracies(problem, answer):
    task = make_task(SyntheticData(problem=problem, length=16, examples=100), None, 16, 0)
    inputs, targets = task.batch(0, 100)
    assert targets.tolist() == [answer(row) for row in inputs.tolist()]
    (tests, _), (checks, _) = (
        next(task.held_out(split, 10**4)) for split in ("test", "validation")
    )
    assert len(torch.cat((inputs, tests, checks)).unique(dim=0)) == 100 + len(tests) + len(checks)

    def careless(row):  # one digit is wrong where the list starts with 0
        return [(answer(row)[0] + (row[0] == 0)) % 10, *answer(row)[1:]]

    scores, wrong = (
        task.evaluate(Model(careless, 10), "test", 300),
        (tests[:, 0] == 0).double().mean().item(),
    )
    assert scores.metrics["sequence_accuracy"] == pytest.approx(1 - wrong)
    assert scores.accuracy == pytest.approx(1 - wrong / 16)


def test_recall_asks_each_key_once_and_scores_only_the_answers():
    tokens, targets, _ = make_task(RECALL, None, 32, 0).batch(0, 50)
    for row, answers in zip(tokens.tolist(), targets.tolist(), strict=True):
        pairs = sum(answer != UNSCORED for answer in answers)
        shown = dict(zip(row[: 2 * pairs : 2], row[1 : 2 * pairs : 2], strict=True))
        later = list(zip(row, answers, strict=True))[2 * pairs :]
        assert {key: answer for key, answer in later if key} == shown
        assert len(shown) == pairs in RECALL.pairs
        assert max(shown) <= 10 < min(shown.values())


def test_recall_by_distance_shows_exactly_where_a_model_s_reach_ends():
    def within_nine(row):
        seen = [row[max(0, n - 10) : n] for n in range(len(row))]  # a key lies before its value
        return [
            past[past.index(key) + 1] if key in past[:-1] else 0
            for key, past in zip(row, seen, strict=True)
        ]

    scores = recall.evaluate(Model(within_nine, 21), make_task(RECALL, None, 32, 0), "test", 500)
    by_distance = [each for each in scores.breakdowns if each.name == "accuracy_by_distance"]
    by_pairs = [each for each in scores.breakdowns if each.name == "accuracy_by_pairs"]
    assert [each.value for each in by_distance] == [float(each.high <= 9) for each in by_distance]
    assert [each.low for each in by_pairs] == [2, 5]
    for parts in (by_distance, by_pairs):
        assert sum(each.count * each.value for each in parts) == pytest.approx(scores.correct)
    assert scores.metrics["chance"] == 0.1


def test_a_set_has_one_odd_image_at_any_place_and_draws_on_its_own_split():
    arrays = {"mean": np.zeros(2, np.float32), "spread": np.ones(1, np.float32)}
    for number, split in enumerate(("train", "validation", "test")):
        arrays[f"{split}_labels"] = labels = np.arange(200) % 4
        arrays[f"{split}_features"] = np.stack(
            (labels, np.arange(200) + 200 * number), 1, dtype=np.float32
        )
    task = make_task(SetData(fingerprint="", features=2, set_size=10), arrays, 10, 0)
    for number, (sets, places) in ((0, task.batch(0, 200)), (2, next(task.held_out("test", 200)))):
        odd = sets[..., 0] != sets[..., 0].mode(1, keepdim=True).values
        assert torch.equal(odd, F.one_hot(places, 10).bool())
        assert (sets[..., 1] // 200 == number).all()
        assert all(len(each[:, 1].unique()) == 10 for each in sets)
        assert places.bincount().min() > 8

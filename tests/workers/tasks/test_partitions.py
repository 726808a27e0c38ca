"""Generated tasks never test on an example that they train on, however few are possible."""

import pytest

from workers.data.source import Request
from workers.errors import InputError
from workers.spec.base import digest
from workers.spec.settings import RecallSettings, SyntheticSettings
from workers.tasks.registry import make_task, open_source


def assert_disjoint(settings, context, size):
    task = make_task(open_source(settings, Request()).data, None, context, 0)
    held_out = (next(task.held_out(split, 10**4)) for split in ("validation", "test"))
    batches = task.batch(0, size), *held_out
    assert [len(batch[0]) for batch in batches[::2]] == [size, 2048]
    splits = [set(map(tuple, batch[0].tolist())) for batch in batches]
    assert sum(map(len, splits)) == len(set.union(*splits))


@pytest.mark.parametrize("length", [2, 3, 5, 7])
def test_short_lists_are_in_one_split(length):
    assert_disjoint(
        SyntheticSettings(problem="sort", length=length, examples=20_000), length, 20_000
    )


@pytest.mark.parametrize(
    ("pairs", "symbols", "context"), [([1], 8, 9), ([1, 4], 64, 12), ([2], 8, 16)]
)
def test_recall_sequences_are_in_one_split(pairs, symbols, context):
    assert_disjoint(RecallSettings(pairs=pairs, symbols=symbols), context, 2000)


def test_recall_with_too_few_sequences_is_refused():
    data = open_source(RecallSettings(pairs=[1], symbols=4), Request()).data
    with pytest.raises(InputError, match="only 24 sequences"):  # 2 keys, 2 values and 6 places
        make_task(data, None, 8, 0)


def test_only_lists_that_leaked_get_new_ids():
    for length, leaked in ((4, True), (12, False), (16, False)):
        data = open_source(SyntheticSettings(problem="sort", length=length), Request()).data
        released = {"kind": "synthetic", "problem": "sort", "length": length, "examples": 50_000}
        assert (digest(data) != digest(released)) == leaked

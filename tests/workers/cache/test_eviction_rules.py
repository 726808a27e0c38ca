"""Each rule's choice on rows whose right order is known."""

import pytest
import torch

from tests.support import model_spec
from workers.cache.eviction import HeldRows, Queries, rule_named
from workers.errors import InputError
from workers.scoring.retrieval import require_compression

ROWS, WIDTH = 64, 8


def kept(name, count, keys=None, queries=None, layer=0, **settings):
    """Return the rows that one head keeps after causal attention, which is uniform by default."""
    rule, positions = rule_named(name).with_settings(settings), torch.arange(ROWS)
    keys, queries = (torch.zeros(ROWS, WIDTH) if x is None else x for x in (keys, queries))
    states = torch.zeros(1, 1, ROWS, rule.row_state), torch.zeros(1, 1, rule.head_state(WIDTH))
    rows = HeldRows(keys[None, None], keys[None, None], positions[None, None], *states, layer)
    attention = (queries @ keys.T).masked_fill(positions[:, None] < positions, -1e9).softmax(-1)
    vectors, attention = queries[None, None, None], attention[None, None, None]
    rule.observe(rows, Queries(vectors, attention, positions, ROWS))
    return rule.kept(rows, count, torch.tensor(False))[0, 0].tolist()


def marked(*rows, channel=0):
    x = torch.zeros(ROWS, WIDTH)
    x[rows, channel] = 3
    return x


def test_h2o_keeps_the_oldest_rows_under_uniform_attention():
    assert kept("h2o", 3) == [0, 1, 2]


def test_tova_follows_the_last_query_alone():
    keys = marked(10) + marked(20, channel=1)
    assert kept("tova", 1, keys, marked(*range(63)) + marked(63, channel=1)) == [20]


def test_snapkv_keeps_its_window_and_the_neighbours_of_what_that_read():
    found = kept("snapkv", 5, marked(20), marked(62), window=2, pooling=3)
    assert found == [19, 20, 21, 62, 63]


def test_keydiff_keeps_the_key_that_points_elsewhere():
    assert kept("keydiff", 1, marked(*range(ROWS)) + marked(7, channel=1)) == [7]


@pytest.mark.parametrize(("asked", "other"), [(20, 40), (40, 20)])
def test_echo_keeps_an_unread_passage_that_was_asked_for_and_the_tokens_before_it(asked, other):
    keys = sum(marked(asked + n, channel=n) + marked(other + n, channel=4 + n) for n in range(4))
    found = kept("echo", 9, keys, sum(marked(asked + n - 1, channel=n) for n in range(4)))
    assert set(range(asked - 3, asked + 4)) <= set(found)


def test_random_keeps_each_position_about_as_often():
    chosen = torch.tensor([kept("random", 16, layer=layer) for layer in range(100)])
    counts = chosen.flatten().bincount(minlength=ROWS)  # binomial: 25, with a deviation of 4.3
    assert 10 < counts.min() <= counts.max() < 40


def test_a_single_compression_must_come_before_the_question():
    layout = model_spec({"name": "once", "keep": 8, "every": 32, "evict": "snapkv"}).cache_layout()
    require_compression(layout, 32)
    with pytest.raises(InputError, match="write `every: 30`"):
        require_compression(layout, 30)

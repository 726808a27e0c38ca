"""One file and one entry in the registry are all that a new format needs."""

import json

import pytest
import torch

from tests.released_models import LLAMA
from tests.suites import cli, run_here, select
from tests.support import cached_logits, loud_model
from tests.workers.cache.bytes_format import RowBytes
from workers.cache.formats import FORMATS
from workers.model.decoding import Decoding


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, RowBytes.name, RowBytes())


def test_size_counts_its_bytes_and_the_schema_lists_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"model_type": "llama"}))
    flags = "--context", 100, "--variant", "{cache: ROW8}", "--format", "json"
    # The model has 2 layers, each with 2 heads of 16 for its keys and for its values.
    assert cli("size", tmp_path, *flags).rows()[1]["cache_bytes"] == 100 * 2 * 2 * 2 * (16 + 4)
    assert '"row8"' in cli("schema").out


def test_a_suite_scores_it_and_times_it_as_plain(tmp_path):
    variants, decode = "[mha, {name: new, cache: row8}]", "{contexts: [64], batches: [1], turns: 1}"
    done = run_here(tmp_path, variants=variants, seeds="[0]", decode=decode)
    assert done.status == 0, done.err
    loss = dict(select(tmp_path, "SELECT variant, loss FROM results"))
    assert 0 < abs(loss["new"] - loss["mha"]) < 1e-3
    timed = select(tmp_path, "SELECT variant, kernel, cache_bytes FROM decode_results ORDER BY 1")
    rows = 64 * 2 * 2 * 4  # for the tokens, the layers, keys and values, and the heads
    assert timed == [("mha", "numba", rows * 8 * 4), ("new", "plain", rows * (8 + 4))]


@pytest.mark.parametrize(
    "cache", ["row8", {"keys": "int8", "values": "row8"}, {"keys": "row8"}], ids=str
)
def test_decoding_sees_the_rows_that_scoring_sees(cache):
    model, exact = loud_model({"cache": cache}), loud_model()
    exact.load_state_dict(model.state_dict())
    tokens = torch.randint(256, (2, 40))
    effect = (exact(tokens) - model(tokens)).abs().mean()
    assert 0 < effect < 0.01 * exact(tokens).abs().mean()
    assert (cached_logits(model, tokens) - model(tokens)).abs().mean() < 0.05 * effect
    assert Decoding(model, model.new_cache(1, 8)).kernel == "plain"

"""A timed step of any cache neither waits for its device nor copies anything to it."""

from contextlib import nullcontext

import pytest
import torch

from tests.support import model_spec
from workers.backends.wrapping import Intercepted
from workers.cache.eviction import RULES
from workers.cache.formats import FORMATS, PLACEHOLDERS
from workers.model.weights import build_model

EVICTING = {"keep": 8, "every": 3, "recent": 1, "sinks": 1}
METHODS = [
    *({"cache": name} for name in FORMATS if not name.startswith("fit") or name == "fit3"),
    {"cache": "int3", "recent": 3, "sinks": 2},
    *(EVICTING | {"evict": name} for name in RULES),
    EVICTING | {"window": 9},
]


def refuse(function, *_, **__):
    raise AssertionError(f"`{function.__name__}` copies from the host")


@pytest.mark.parametrize("method", METHODS, ids=str)
@torch.no_grad()
def test_a_step_needs_no_value_and_no_tensor_of_the_host(method, monkeypatch):
    """The meta device has no values to branch on, and refuses to compute with a CPU's tensor."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It has none.
    model = build_model(model_spec(method, layers=1, head_dim=64)).to("meta", torch.bfloat16)
    model.matrices = PLACEHOLDERS
    tokens, cache = torch.zeros(2, 8, dtype=torch.int64, device="meta"), model.new_cache(2, 16)
    model(tokens, cache)
    with Intercepted(["tensor", "new_tensor", "as_tensor"], refuse):
        assert model(tokens[:, :1], cache).is_meta  # A rule evicts after this token.

import torch

from orchestrator.driver.saving import cost_columns
from tests.support import loud_model, model_spec


def test_a_compression_that_no_scored_token_follows_is_not_reported_as_a_saving():
    late, tokens = {"keep": 16, "every": 32, "evict": "keydiff"}, torch.arange(32)[None] % 7
    evicting, whole = loud_model(late), loud_model()
    whole.load_state_dict(evicting.state_dict())
    torch.testing.assert_close(evicting(tokens), whole(tokens), atol=1e-4, rtol=1e-4)
    unseen, seen = (cost_columns(model_spec(late), context) for context in (32, 33))
    assert unseen["kept_cache_bytes"] == unseen["cache_bytes"]
    assert seen["kept_cache_bytes"] < seen["cache_bytes"]

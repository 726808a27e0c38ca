"""`qkvbench.Cache` gives `generate` the logits that scoring gives, in the bytes of the table."""

import copy
import gc
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qkvbench
from qkvbench import Cache
from tests.released_models import make_model, released_keys, reloaded
from tests.suites import cli, run_here, select
from tests.workers.backends.families import (
    TOKENS,
    assert_close,
    built,
    eager,
    families,
    scored,
    under,
)
from workers.backends.transformers import TransformersBackend
from workers.errors import InputError

METHOD = {"cache": "int8", "recent": 2, "sinks": 1, "keep": 8, "every": 3, "evict": "h2o"}
PROMPTS = TOKENS[:, :11]
NO_END = {"eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(scope="module")
def llama():
    return built("llama", num_hidden_layers=2)


def generated(model, cache, tokens=PROMPTS, new=5, **keys):
    """Return the texts, and the logits of each new token."""
    keys = NO_END | {"attention_mask": torch.ones_like(tokens), "max_new_tokens": new} | keys
    found = model.generate(
        tokens, past_key_values=cache, return_dict_in_generate=True, output_logits=True, **keys
    )
    return found.sequences, torch.stack(found.logits, 1)


def scoring(model, own, texts):
    """Return the logits of each token of the texts, from a pass that sees them whole."""
    backend = TransformersBackend(model, under(own, **METHOD))
    return torch.stack([backend.logits(each) for each in backend.read(texts[:, :-1])])


def assert_scored_alike(model, own, texts, logits):
    expected = scoring(model, own, texts)[:, -logits.shape[1] :]
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)  # A code may round otherwise.


@families("llama", slow="gpt2 gpt_oss lfm2 bloom gemma4_text deepseek_v3 qwen3_next")
def test_each_of_a_padded_batch_is_sampled_from_the_logits_of_its_own_text(family):
    model, own = built(family)
    mask = (torch.arange(11) >= torch.tensor([[0], [4]])).long()
    keys = {"attention_mask": mask, "do_sample": True, "num_return_sequences": 2}
    texts, logits = generated(model, Cache(model, METHOD), **keys)
    assert not texts[0].equal(texts[1])
    assert_scored_alike(model, own, texts[:2], logits[:2])
    assert_scored_alike(model, own, texts[2:, 4:], logits[2:])


@families("lfm2", slow="llama qwen3_next minimax")
def test_a_beam_has_the_score_of_its_text(family):
    model, own = built(family)
    keys = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6, "output_scores": True}
    found = model.generate(
        PROMPTS, cache=Cache(model, METHOD), return_dict_in_generate=True, **keys | NO_END
    )
    scores = scoring(model, own, found.sequences).log_softmax(-1)
    expected = scores.gather(2, found.sequences[:, 1:, None])[:, -6:, 0].mean(1)
    torch.testing.assert_close(found.sequences_scores, expected, atol=1e-3, rtol=0)


def test_a_second_turn_goes_on_from_the_cache_or_from_a_copy(llama):
    model, own = llama
    texts, _ = generated(model, cache := Cache(model, METHOD))
    turn, mask = torch.cat((texts, TOKENS[:, -3:]), 1), torch.ones(2, 19, dtype=torch.int64)
    assert_scored_alike(model, own, *generated(model, copy.deepcopy(cache), turn[[1, 1, 0]]))
    mask[1, 16:18] = 0  # The second text's new turn is shorter.
    texts, logits = generated(model, cache, turn, attention_mask=mask, prefill_chunk_size=2)
    assert_scored_alike(model, own, texts[:1], logits[:1])
    assert_scored_alike(model, own, torch.cat((texts[1:, :16], texts[1:, 18:]), 1), logits[1:])


def test_two_caches_and_the_plain_model_run_side_by_side():
    model, _ = built("llama", num_hidden_layers=2)
    plain = generated(model, None)[1]
    caches = [Cache(model, METHOD), Cache(model, "{window: 4, sinks: 1}"), Cache(model, "int4")]
    alone = [generated(model, copy.deepcopy(cache))[1] for cache in caches]
    with ThreadPoolExecutor(4) as threads:
        together = [e[1] for e in threads.map(lambda e: generated(model, e), [*caches, None])]
    assert all(map(torch.equal, together, [*alone, plain]))
    assert not any(map(plain.allclose, alone))
    assert generated(copy.deepcopy(model), None)[1].equal(plain)


def test_a_bfloat16_model_with_eager_attention_gives_what_decoding_scores(llama):
    model = eager(llama[0]).bfloat16()
    logits = model(TOKENS[:, :11], cache=(cache := Cache(model, METHOD))).logits
    logits = torch.cat((logits, model(TOKENS[:, 11:], past_key_values=cache).logits), 1)
    assert_close(logits, scored(model, under(llama[1], **METHOD), (11, 8))[0])


def live_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_meta)
    return sum({(s := e.untyped_storage()).data_ptr(): s.nbytes() for e in tensors}.values())


@pytest.mark.parametrize("keep", [1024, pytest.param(8192, marks=pytest.mark.slow)])
def test_the_live_tensors_hold_the_bytes_of_the_table_at_8192_tokens(keep):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    model = built("llama", num_hidden_layers=1, **sizes)[0].bfloat16()
    method = {"cache": "int4", "recent": 16, "sinks": 4}
    method |= {"keep": keep, "evict": "h2o", "every": 256} if keep < 8192 else {}
    prompt, found = torch.ones(1, 8191, dtype=torch.int64), []

    def measure(tokens, scores):
        if (
            tokens.shape[1] == 8192
        ):  # `generate` holds three tensors with an integer for each token.
            found.append(live_bytes() - before - 3 * tokens.nbytes)
        return scores

    Cache(model, method)  # The format's rotation is made once for all caches.
    before, cache = live_bytes(), Cache(model, method)
    model.generate(prompt, cache=cache, max_new_tokens=2, logits_processor=[measure], **NO_END)
    # A row of int4 has 40 bytes. An evicting head adds a position and a score to each token.
    table = 2 * (20 * 128 + (keep - 20) * 40) + (8 * keep if keep < 8192 else 0)
    assert cache.nbytes == table
    assert math.isclose(found[0], table, rel_tol=0.05)


def test_what_a_cache_cannot_do_is_refused(llama):
    model = llama[0]
    cache = Cache(model, "int8")
    for keys, words in [
        ({"prompt_lookup_num_tokens": 2}, "cannot take tokens back"),
        ({"assistant_model": eager(model)}, "cannot take tokens back"),
        ({"output_attentions": True}, "output_attentions: the cache only"),
        ({"attention_mask": (torch.arange(11) < 9)[None]}, "ends in padding"),
        ({"use_cache": False}, "use_cache=True"),
        ({"position_ids": torch.arange(11)[None] + 3}, "position_ids"),
    ]:
        with pytest.raises(InputError, match=words):
            generated(model, cache, PROMPTS[:1], **keys)
    for other in model.model, eager(model):
        with pytest.raises(InputError, match="the model that it was made for"):
            other(PROMPTS, cache=cache)
    expected = generated(model, cache)[1]
    for prompts in PROMPTS, TOKENS:
        with pytest.raises(InputError, match="does not go on from the 15 tokens"):
            generated(model, cache, prompts)
    with pytest.raises(IndexError):
        model(PROMPTS + 1000, cache=cache)
    with pytest.raises(InputError, match="interrupted"):
        model(PROMPTS, cache=cache)
    cache.reset()
    assert generated(model, cache)[1].equal(expected)


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("mqa", "qkvbench save"),
        ({"cache": "int8", "balance": True}, "qkvbench save"),
        ("fit4", "needs calibration"),
        ("{keep: 8, evict: h20}", "no eviction rule"),
        (None, "give a variant"),
    ],
)
def test_a_variant_that_needs_more_says_how_to_get_it(llama, variant, words):
    with pytest.raises(InputError, match=words):
        Cache(llama[0], variant)


def test_keys_that_were_rotated_with_other_frequencies_are_not_read():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [5.0] * 6}
    rope |= {"rope_theta": 100.0, "original_max_position_embeddings": 14}
    model, _ = built("llama", rope_parameters=rope, max_position_embeddings=14)
    with pytest.raises(InputError, match="changes its frequencies of RoPE at 15 tokens"):
        generated(model, Cache(model, "int8"))


@pytest.mark.slow
def test_a_run_brings_its_calibration_to_its_own_model_only(tmp_path):
    model, db = make_model(tmp_path / "model"), tmp_path / "r.db"
    keys = {
        "variants": "[{name: fit, cache: fit4, recent: 2}, {name: few, kv_heads: 1, cache: fit4}]",
        "scales": "{small: {model: model, context: 32, calibration_tokens: 128}}",
        "tasks": "{text: {corpus: corpus.txt, test: test.txt}}",
    }
    done = run_here(tmp_path, **released_keys(tmp_path, **keys))
    assert done.status == 0, done.err
    ids = dict(select(tmp_path, "SELECT variant, run_id FROM results"))
    assert cli("save", ids["few"], tmp_path / "saved", "--db", db).status == 0
    for run, own in (ids["fit"], model), (ids["few"], reloaded(tmp_path / "saved")):
        expected = qkvbench.load(run, db=db)(TOKENS)
        found = own(TOKENS, cache=(cache := Cache(own, run=run, db=db))).logits
        assert (found - expected).abs().median() < (own(TOKENS).logits - expected).abs().mean() / 50
    with pytest.warns(UserWarning, match="fitted for 32 tokens"):
        own(TOKENS, cache=cache)
    model.bfloat16()(TOKENS, cache=(cache := Cache(model, "fit2", run=ids["fit"], db=db)))
    assert cache.nbytes == 2 * 19 * (2 * 2 * 2) * (16 * 2 // 8 + 2)
    with pytest.raises(InputError, match=r"not the run's, since it scored .*model"):
        Cache(make_model(tmp_path / "other", seed=1), run=ids["fit"], db=db)
    with pytest.raises(InputError, match="qkvbench save"):
        Cache(model, run=ids["few"], db=db)

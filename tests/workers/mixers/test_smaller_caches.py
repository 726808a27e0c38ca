"""Sinks, shared layers, GTA, low-rank attention and packed caches, written out token by token."""

import pytest
import torch

from tests.support import cached_logits, loud_model, model_spec
from tests.workers.mixers.test_literal_forms import DIM, TIME, rotation
from workers.cache.formats import FORMATS
from workers.errors import InputError
from workers.model.checks import check_model
from workers.model.decoding import Decoding

HEADS = 4


def heads(y, dim=DIM):
    """[batch, time, n * dim] -> [batch, time, 4, dim], with shared heads repeated."""
    y = y.unflatten(-1, (-1, dim))
    return y.repeat_interleave(HEADS // y.shape[2], 2)


def rotated(y):
    """A narrower head has other frequencies, as if it were the leading part of a full one."""
    width = y.shape[-1]
    return torch.stack([y[:, t] @ rotation(t, width)[:width, :width].T for t in range(TIME)], 1)


def projections(mixer, x, earlier, stored):
    """Return the queries, keys and values that the design defines."""
    parts, spec = mixer.project.split(x), mixer.spec
    query = heads(parts["query"])
    if spec.kind == "gta":
        value, half = heads(parts["value"]), DIM // 2
        query = torch.cat((query[..., :half], rotated(query[..., half:])), -1)
        return (
            query,
            torch.cat((value[..., :half], rotated(heads(parts["key_rope"], half))), -1),
            value,
        )
    if spec.layers_back:
        return rotated(query), *earlier[-spec.layers_back]
    if spec.rank:
        rebuilt = mixer.up.split(stored(parts["latent"]))
        return rotated(query), rotated(heads(rebuilt["key"])), heads(rebuilt["value"])
    return rotated(query), stored(rotated(heads(parts["key"]))), stored(heads(parts["value"]))


def literal_logits(model, tokens):
    x, earlier, form = model.embedding(tokens), [], FORMATS.get(model.spec.cache)

    def stored(rows):
        return form.rounded(rows) if form else rows

    for block in model.blocks:
        query, keys, values = projections(block.mixer, block.mixer_norm(x), earlier, stored)
        earlier.append((keys, values))
        window, sinks, outputs = block.mixer.spec.window or TIME, block.mixer.spec.sinks or 0, []
        for t in range(TIME):
            seen = [s for s in range(t + 1) if s < sinks or s > t - (window - sinks)]
            scores = torch.einsum("bhd,bshd->bhs", query[:, t], keys[:, seen]) / DIM**0.5
            outputs.append(torch.einsum("bhs,bshd->bhd", scores.softmax(-1), values[:, seen]))
        x = x + block.mixer.out(torch.stack(outputs, 1).flatten(2))
        x = x + block.ffn(block.ffn_norm(x), model.steps(tokens)[0])
    return model.logits(x)


STREAM = {"window": 9, "sinks": 3}
# Each design, with the numbers in a sequence's cache over four layers.
DESIGNS = [
    (STREAM | {"kv_heads": 2}, 4 * 2 * 2 * DIM * 9),
    ({"kind": "local-global"} | STREAM, 2 * HEADS * DIM * (3 * 9 + TIME)),
    ({"kind": "cla-2"}, 2 * 2 * HEADS * DIM * TIME),
    ({"kind": "mqa", "cla": 3} | STREAM, 2 * 2 * DIM * 9),
    ({"kind": "gta"}, 4 * (DIM + DIM // 2) * TIME),
    ({"kind": "gta-2"} | STREAM, 4 * (2 * DIM + DIM // 2) * 9),
    ({"kind": "low-rank"}, 4 * HEADS * DIM * TIME),
    ({"kind": "low-rank", "rank": 11, "kv_heads": 2} | STREAM, 4 * 11 * 9),
]


@pytest.mark.parametrize(("variant", "numbers"), DESIGNS, ids=str)
def test_a_design_computes_its_definition_and_keeps_the_stated_cache(variant, numbers, device):
    model, tokens = loud_model(variant, layers=4), torch.randint(256, (2, TIME))
    expected, tokens = literal_logits(model, tokens), tokens.to(device)
    model.to(device)
    for found in (model(tokens), cached_logits(model, tokens), cached_logits(model, tokens, True)):
        torch.testing.assert_close(found.cpu(), expected, atol=2e-4, rtol=0)
    cache = model.new_cache(1, TIME)
    assert cache.measured_bytes() == model.spec.cache_layout().stored_bytes(TIME, 4) == 4 * numbers
    assert "plain" not in Decoding(model, cache).kernel
    assert model.spec.cache_layout().state_bytes() == 0


def test_every_layer_reads_a_shared_cache():
    shared, whole = (model_spec(name, layers=4).cache_layout() for name in ("cla-4", "mha"))
    assert (4 * shared.stored_bytes(50), shared.read_bytes(50)) == (whole.stored_bytes(50),) * 2


UNFITTED = [  # Each format's kernels take many seconds to compile.
    pytest.param(name, marks=[] if name == "int8" else [pytest.mark.packed])
    for name, form in FORMATS.items()
    if not (form.engine or form.shared_bytes(1))
]


@pytest.mark.parametrize("form", UNFITTED)
@pytest.mark.parametrize("variant", [STREAM | {"cla": 2}, {"kind": "low-rank"}], ids=str)
def test_scoring_and_decoding_both_see_the_rounded_rows(variant, form):
    model, tokens = loud_model(variant | {"cache": form}), torch.randint(256, (2, TIME))
    expected, unpacked = literal_logits(model, tokens), loud_model(variant)
    unpacked.load_state_dict(model.state_dict())
    effect = (unpacked(tokens) - expected).abs().mean()
    # Rounding in float32 can move a number to the next code, so the logits are not all equal.
    for found in (model(tokens), cached_logits(model, tokens)):
        assert (found - expected).abs().mean() < 0.05 * effect


@pytest.mark.parametrize(
    "variant",
    [
        {"kind": "dsa", "cache": "int8"},
        pytest.param({"kind": "hybrid-kda", "cache": "int4"}, marks=pytest.mark.packed),
        pytest.param(
            {"kind": "q-gqa-2", "cache": "float8", "cla": 2, "unrotated_value": True} | STREAM,
            marks=pytest.mark.packed,
        ),
        pytest.param({"kind": "gta-2", "cache": "int4"}, marks=pytest.mark.packed),
    ],
    ids=str,
)
def test_packed_variants_pass_their_checks(variant):
    passed = {each.check: each.passed for each in check_model(model_spec(variant))}
    assert "fast decoding" in passed
    assert set(passed.values()) == {True}
    assert "packed decoding" in passed


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ({"sinks": 2}, "add `window`"),
        ({"window": 4, "sinks": 4}, "leave no room"),
        ({"kind": "low-rank", "rank": 129}, "only 128 numbers"),
        ({"kind": "low-rank", "share": "kv"}, "takes no `share`"),
        ("gta-3", "does not divide 4 heads"),
        ("cla-3", "in a model with 2 of one kind"),
        ({"kind": "mla", "cla": 2}, "only softmax attention"),
        ({"kind": "q=k-v", "cla": 2}, "queries of its own"),
        ({"kind": "mamba2", "cache": "int8"}, "only a fixed state"),
        ({"cache": "int1"}, '"int1" is no cache format; choose from int8, int4, '),
    ],
    ids=str,
)
def test_a_design_that_cannot_be_built_is_refused_with_the_reason(variant, words):
    with pytest.raises(InputError, match=words):
        model_spec(variant)

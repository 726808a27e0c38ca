"""Every format and every rule, alone and together, against their definitions token by token."""

from dataclasses import dataclass
from itertools import cycle

import pytest
import torch

from tests.support import loud_model, model_spec
from tests.workers.model.test_plugin_interface import SOURCE, resolve
from workers.backends.native import NativeBackend
from workers.cache.eviction import RULES, HeldRows, Queries, rule_named
from workers.cache.formats import FORMATS, PLACEHOLDERS
from workers.cache.reading import Reading
from workers.cache.tiers import TieredRows
from workers.errors import InputError
from workers.model.cache import storage_bytes
from workers.model.decoder import Decoder
from workers.model.decoding import Decoding, prefill
from workers.model.weights import initial_model

TOKENS, KEY_HEADS, WIDTH = 30, 2, 32
RAGGED = [1, 2, 6, 1, 1, 13, 1, 5]
EXACT = {"recent": 3, "sinks": 2}
BUDGET = {"keep": 12, "every": 4, "sinks": 2, "recent": 3}
METHODS = [
    *({"cache": name} | EXACT for name in FORMATS),
    *(BUDGET | {"evict": name} for name in RULES),
    *(BUDGET | {"evict": n, "cache": form} for n, form in zip(RULES, cycle(["int4", "q8_0"]))),
    {"cache": "int4", "recent": 1},
    {"cache": "int4", "sinks": 3},
    {"cache": "int4", "recent": 2 * TOKENS},
    {"cache": {"values": "int4"}} | EXACT,
    {"cache": "int4", "window": 9} | EXACT,
    {"cache": {"keys": "int4"}, "layers": [{"kv_heads": KEY_HEADS, "window": 9}]} | EXACT,
    BUDGET | {"evict": "h2o", "window": 16},
    BUDGET | {"evict": "h2o", "every": 1, "recent": 0, "sinks": 0},
    BUDGET | {"evict": "h2o", "every": 13, "keep": 8, "cache": "int4"},
    BUDGET | {"evict": "h2o", "keep": 2 * TOKENS},
]


@dataclass
class Row:
    position: int
    exact: dict
    packed: dict
    state: torch.Tensor


def by_definition(variant, forms, query, new):
    """One sequence's attention, with a list of rows for each head, for one token after another."""
    windowed = variant.get("layers", [variant])[0]
    window, window_sinks = windowed.get("window", TOKENS), windowed.get("sinks", 0)
    recent, sinks = variant.get("recent", 0), variant.get("sinks", 0)
    keep, every = variant.get("keep"), variant.get("every")
    rule = rule_named(variant["evict"]) if keep else None
    exact = {name: rows.half().float() if name in forms else rows for name, rows in new.items()}
    packed = exact | {name: form.rounded(exact[name][None])[0] for name, form in forms.items()}
    if "key" in forms:
        query = forms["key"].round_query(query)
    query = query.unflatten(0, (KEY_HEADS, -1)) * WIDTH**-0.5
    heads, outputs = [[] for _ in range(KEY_HEADS)], []
    head_state = torch.zeros(1, KEY_HEADS, rule.head_state(WIDTH) if rule else 0)

    def table(of_row):
        return torch.stack([torch.stack([of_row(row) for row in rows]) for rows in heads])

    def numbers(name, exact_from):
        return table(lambda r: (r.packed if sinks <= r.position < exact_from else r.exact)[name])

    def sees(t, row):
        return row.position > t - (window - window_sinks) or row.position < window_sinks

    for t in range(TOKENS):
        for head, rows in enumerate(heads):
            own = ({name: e[head, t] for name, e in tier.items()} for tier in (exact, packed))
            rows.append(Row(t, *own, torch.zeros(rule.row_state if rule else 0)))
        hidden = table(lambda row, t=t: torch.tensor(not sees(t, row)))
        scores = query[:, :, t] @ numbers("key", t - recent + 1).mT
        weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1)
        outputs.append((weights @ numbers("value", t - recent + 1)).flatten(0, 1))
        if not rule:
            continue
        shown = [numbers("key", TOKENS), numbers("value", TOKENS)]
        shown += [table(lambda row: torch.tensor(row.position)), table(lambda row: row.state)]
        held = HeldRows(*(each[None] for each in shown), head_state, 0)
        asked = query[None, :, :, t : t + 1], weights[None, :, :, None], torch.tensor([t])
        rule.observe(held, Queries(*asked, every))
        for rows, states in zip(heads, held.row_state[0], strict=True):
            for row, state in zip(rows, states, strict=True):
                row.state = state
        survivors = keep - every if every < keep else keep
        if (t + 1) % every == 0 and len(heads[0]) > survivors:
            spare = max(recent, keep // 4) if forms else recent
            for rows, worth in zip(heads, rule.score(held)[0].tolist(), strict=True):
                ranked = sorted(
                    (not sinks <= row.position <= t - spare, sees(t + 1, row), score, row.position)
                    for row, score in zip(rows, worth, strict=True)
                )
                stay = {rank[-1] for rank in ranked[-survivors:]}
                rows[:] = [row for row in rows if row.position in stay]
    return torch.stack(outputs, 1)


def attention_model(variant):
    heads = {} if "layers" in variant else {"kv_heads": KEY_HEADS}
    model = Decoder(model_spec(variant | heads, layers=1, heads=4, head_dim=WIDTH))
    model.matrices = PLACEHOLDERS
    return model


def attended(model, sizes, query, new, cache):
    """Give the layer's step these queries and rows, in passes of these sizes."""
    (slot, _), outputs, start = model.spec.cache_layout().slots, [], 0
    for size in sizes:
        part = slice(start, start := start + size)
        (step,) = model.steps(torch.zeros(len(query), size), cache)
        keys, values = (step.append(name, rows[:, :, part]) for name, rows in new.items())
        outputs.append(step.attend(query[:, :, part], keys, values, slot.limit, sinks=slot.sinks))
        step.finish()
    return torch.cat(outputs, 2)


@pytest.mark.parametrize("variant", METHODS, ids=str)
def test_any_split_into_passes_gives_what_the_method_is_defined_to(variant):
    torch.manual_seed(0)
    model, query = attention_model(variant), 2 * torch.randn(2, 4, TOKENS, WIDTH)
    new = {name: torch.randn(2, KEY_HEADS, TOKENS, WIDTH) for name in ("key", "value")}
    last = {name: rows[-1] for name, rows in new.items()}
    expected = by_definition(variant, model.slot_rules[0].forms, query[-1], last)
    for sizes in ([TOKENS], RAGGED, [1] * TOKENS):
        cache = model.new_cache(2, TOKENS) if len(sizes) > 1 else None
        found = attended(model, sizes, query, new, cache)[-1]
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    assert cache.measured_bytes() == 2 * model.spec.cache_layout().stored_bytes(TOKENS, 4)


def test_a_pass_of_many_blocks_equals_short_passes():
    model = attention_model({"cache": "int8", "window": 300} | EXACT)
    query, new = torch.randn(1, 4, 600, WIDTH), torch.randn(2, 1, KEY_HEADS, 600, WIDTH)
    new = {"key": new[0], "value": new[1]}
    short = attended(model, [100] * 6, query, new, model.new_cache(1, 600))
    torch.testing.assert_close(attended(model, [600], query, new, None), short)


@pytest.mark.parametrize("every", [4, 16])
def test_a_growing_cache_holds_only_what_its_budget_says(every):
    model = attention_model(BUDGET | {"every": every, "evict": "h2o", "cache": "int8"})
    layout, new = model.spec.cache_layout(), torch.randn(1, KEY_HEADS, 1, WIDTH)
    held = TieredRows(layout.slots, 0, 1, torch.bfloat16, "cpu")
    for length in range(1, 49):
        reading = Reading(held, 1, model.slot_rules[0].forms)
        for name in ("key", "value"):
            reading.append(name, new)
        (block,) = reading.blocks()
        assert block.visible.sum() <= (12 if every < 12 else 12 + every)
        reading.finish()
        size = storage_bytes(held.tensors.values())
        assert size <= layout.stored_bytes(length)
        if every < 12 or length % every == 0:
            assert size == layout.kept_bytes(length)


MIXERS = [
    *({"kind": kind} for kind in ("q-mqa", "q=k=v", "gated-mla", "gta-2", "low-rank")),
    {"kind": "dsa", "top_k": 7},
    {"kind": "q-gqa-2", "unrotated_value": True},
    {"kind": "gqa-2", "cla": 2},
    {"kind": "local-global", "window": 7},
    {"layers": ["lightning", {"window": 16}]},
]


def decoded(model, tokens):
    """A prefill, a longer pass, and then one token at a time."""
    decoding = Decoding(model, cache := model.new_cache(*tokens.shape), plain=True)
    logits = [prefill(model, cache, tokens[:, :5])[:, None], model(tokens[:, 5:18], cache)]
    return torch.cat(logits + [decoding.step(each) for each in tokens[:, 18:].split(1, 1)], 1)


@pytest.mark.parametrize("method", [EXACT, BUDGET | {"evict": "h2o"}], ids=["exact", "evicted"])
@pytest.mark.parametrize("mixer", MIXERS, ids=str)
@torch.inference_mode()
def test_every_mixer_decodes_as_it_is_scored(mixer, method, monkeypatch):
    monkeypatch.setattr("workers.model.decoding.PREFILL_TOKENS", {"cpu": 3})
    torch.manual_seed(0)
    # In float64, no number falls on the other side of a code's edge in another split.
    model = loud_model(mixer | method | {"cache": "int8"}).double()
    tokens = torch.randint(256, (2, 26))
    scored = model(tokens)
    torch.testing.assert_close(decoded(model, tokens), scored[:, 4:], atol=1e-4, rtol=0)
    torch.testing.assert_close(model(tokens[1:]), scored[1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mixer", MIXERS, ids=str)
@torch.inference_mode()
def test_a_method_changes_a_mixer_only_once_it_drops_or_packs_a_row(mixer):
    torch.manual_seed(0)
    whole, tokens = loud_model(mixer).double(), torch.randint(256, (1, 16))
    # 16 bits are nearly exact.
    for method, atol in ({"keep": 12, "every": 4}, 1e-5), ({"cache": "int4", "recent": 12}, 1e-2):
        model = Decoder(model_spec(mixer | method)).double().eval()
        model.load_state_dict(whole.state_dict())
        change = (model(tokens) - whole(tokens)).abs().amax((0, 2))
        assert change[:12].max() < atol < change[12:].max()


@pytest.mark.parametrize(
    ("own", "builtin"),
    [
        ({"kind": "own", "masked": True}, {"window": 9, "sinks": 2}),
        ({"layers": ["own", {"kind": "own", "back": 1}]}, {"cla": 2}),
    ],
    ids=["mask", "shared"],
)
def test_a_plug_in_has_recent_tokens_as_a_built_in_design_does(own, builtin):
    method = {"cache": "int8", "recent": 3}
    if "masked" in own:  # Its slot has no sinks to keep exact.
        own, method = {"layers": [own]}, method | {"sinks": 2}
    ours, theirs = (initial_model(resolve(e | method), seed=0).double() for e in (own, builtin))
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.data.copy_(mine.data.add_(0.1 * torch.randn_like(mine)))
    tokens = torch.randint(256, (2, 20))
    torch.testing.assert_close(ours(tokens), theirs(tokens), atol=1e-4, rtol=0)


ATTEND = "step.attend(query, keys, values, spec.window, sinks=spec.sinks, mask=mask)"
POSITIONS = "step.positions_of(keys, spec.sinks)"


@pytest.mark.parametrize(
    ("attend", "fault"),
    [
        (ATTEND, "asks for the positions"),
        ("(query @ keys.mT).softmax(-1) @ values", "mixes its rows itself"),
        ("step.attend(query, keys[:, :, ::2], values[:, :, ::2])", "attends to other rows"),
        ("step.attend(query, keys, values, mask=keys[0, 0, :, 0] > 0)", "makes a mask without"),
    ],
)
def test_a_plug_in_that_a_method_cannot_reach_is_refused(attend, fault):
    source = SOURCE if attend == ATTEND else SOURCE.replace(POSITIONS, "None")
    model = initial_model(resolve({"kind": "own", "keep": 8}, source.replace(ATTEND, attend)), 0)
    with pytest.raises(InputError, match=fault):
        model(torch.randint(256, (1, 12)))


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_a_pass_in_bfloat16_stays_near_that_in_float32(weights):
    torch.manual_seed(0)
    model = loud_model(BUDGET | {"evict": "random", "cache": {"keys": "int8"}})
    tokens = torch.randint(256, (1, 20))
    expected = NativeBackend(model).read(tokens)
    found = NativeBackend(model.to(weights), "bfloat16").read(tokens)
    assert (found - expected).abs().mean() < 0.03 * expected.abs().mean()

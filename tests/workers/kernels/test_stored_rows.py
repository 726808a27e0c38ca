"""The kernels for packed and unrotated rows, against their plain twins in `Step`."""

import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import cached_logits, loud_model
from workers.cache.formats import FORMATS
from workers.kernels.cpu.step import NumbaPositions, NumbaStep
from workers.kernels.cpu.tape import Tape
from workers.kernels.cpu.unpacking import unpacker
from workers.kernels.step import Positions, SlotRules, Step
from workers.kernels.stored import NoKernelError, StaticPositions
from workers.model.decoding import Decoding
from workers.spec.cache import Slot

# A fitted format needs its matrices, and is tested with them in test_tiers.py.
UNFITTED = [name for name, form in FORMATS.items() if not form.shared_bytes(8)]


def on_each_backend(forms):
    """Numba takes many seconds to compile each format, so the rarer ones have another target."""
    cases = [
        pytest.param(backend, form, marks=[pytest.mark.packed] if rare else [])
        for form in forms
        for backend in (FORMATS[form].kernels if form else ("numba", "triton"))
        for rare in [backend == "numba" and form != "int8"]
    ]
    return pytest.mark.parametrize(("backend", "form"), cases)


def fast_and_plain(backend, form, rows, position, sinks, operation, *inputs):
    """Return each step's result and its slots. `rows` has the unpacked content of each slot.

    `form` is the format of all slots, or a mapping with that of each.
    """
    forms = form if isinstance(form, dict) else dict.fromkeys(rows, form)
    stored = {n: FORMATS[forms[n]].pack(x) if forms[n] else x for n, x in rows.items()}
    found, index = [], torch.tensor([position])
    ring = {"growth": "window", "sinks": sinks}
    special = {
        name: Slot(
            name=name,
            heads=x.shape[1],
            limit=x.shape[2],
            width=x.shape[3],
            format=forms[name],
            **ring,
        )
        for name, x in rows.items()
    }
    for kind in (backend, "plain"):
        device = "cuda" if kind == "triton" and torch.cuda.is_available() else "cpu"
        slots = {name: x.to(device, copy=True) for name, x in stored.items()}
        rules, tape = SlotRules(special), Tape() if kind == "numba" else None
        if kind == "plain":
            step = Step(Positions(index), position, slots, rules)
        elif tape:
            step = NumbaStep(NumbaPositions(index, tape, capacity=position + 1), slots, tape, rules)
        else:
            positions = StaticPositions(index.to(device), capacity=position + 1)
            triton_step = pytest.importorskip("workers.kernels.cuda.step").TritonStep
            step = triton_step(positions, slots, rules)
        with torch.inference_mode():
            with tape or nullcontext():
                result = operation(step, *(x.to(device) for x in inputs))
            if tape:
                tape.replay()
        found.append((result.cpu(), {name: x.cpu() for name, x in slots.items()}))
    return found


@on_each_backend(UNFITTED)
@settings(max_examples=12)
@given(width=st.integers(2, 130), size=st.sampled_from([0, 1e-6, 1, 3e4]))
@example(width=75, size=1)
def test_a_row_is_packed_as_torch_packs_it(backend, form, width, size):
    width += -width % FORMATS[form].width_multiple
    new, rows = size * torch.randn(2, 2, 1, width) ** 3, {"key": torch.zeros(2, 2, 3, width)}

    def operation(step, new):
        step.append("key", new)
        return new

    found = fast_and_plain(backend, form, rows, 1, 0, operation, new)
    ours, theirs = (FORMATS[form].unpack(slots["key"], width)[:, :, 1:2] for _, slots in found)
    # These take sums in another order, which can move a code or a scale.
    if form in ("int4", "int3", "int2", "iq4_nl", "int4_per_token_head"):
        assert (ours - theirs).norm() <= 0.3 * (theirs - new).norm() + 1e-3 * new.norm()
    else:
        assert torch.equal(ours, theirs)


@pytest.mark.packed
@pytest.mark.parametrize("name", UNFITTED)
def test_a_reader_gives_the_numbers_that_its_format_decodes(name):
    form = FORMATS[name]
    for width in (n for n in (2, 32, 75, 96, 110) if not n % form.width_multiple):
        packed, found = form.encode(torch.randn(50, width) ** 3), torch.empty(50, width)
        unpacker(name)(packed.numpy(), found.numpy())
        torch.testing.assert_close(found, form.decode(packed, width))


@on_each_backend([None, *UNFITTED])
@settings(max_examples=12)
@given(
    group=st.integers(1, 5),
    pairs=st.integers(1, 40),
    size=st.integers(4, 300),
    position=st.integers(0, 400),
    sinks=st.integers(0, 3),
    use=st.sampled_from(
        ["own values", "leading columns", "other columns", "unrotated", "low rank"]
    ),
)
@example(group=1, pairs=32, size=700, position=650, sinks=0, use="own values")
@example(group=3, pairs=48, size=300, position=299, sinks=0, use="own values")
@example(group=1, pairs=16, size=70, position=65, sinks=0, use="leading columns")
@example(group=2, pairs=24, size=70, position=65, sinks=0, use="other columns")
@example(group=1, pairs=32, size=131, position=300, sinks=2, use="unrotated")
@example(group=3, pairs=32, size=130, position=300, sinks=2, use="unrotated")
@example(group=1, pairs=32, size=130, position=300, sinks=2, use="low rank")
def test_attention_reads_the_stored_rows(backend, form, group, pairs, size, position, sinks, use):
    if form:
        pairs += -pairs % max(1, FORMATS[form].width_multiple // 2)
        use = "own values" if use == "low rank" and FORMATS[form].query_format else use
    width, heads = 2 * pairs, 1 if use == "low rank" else 2
    rows = {name: torch.randn(2, heads, size, width) for name in ("key", "value")}
    # Zeros are packed alike by both steps, so that only the reading is compared.
    inputs = [torch.randn(2, 2 * group, 1, width), torch.zeros(2, heads, 1, width)]
    inputs += [torch.randn(2 * width, width) / width**0.5, torch.randn(2 * width)]

    def operation(step, query, new, weight, bias):
        keys = values = step.append("key", new)
        if use == "own values":
            values = step.append("value", new)
        elif use == "leading columns":
            values = keys[..., :pairs]
        elif use == "other columns":
            query, keys, values = query[..., :pairs], keys[..., 1 : pairs + 1], keys[..., pairs:]
        elif use == "low rank":
            keys = step.project_history(keys, weight, bias)[:, 0].unflatten(2, (2, -1))
            keys = step.rotate_history(keys.transpose(1, 2), width, sinks)
            values = values.expand(-1, 2, -1, -1)
        elif not form or FORMATS[form].basis(width) is None:
            keys = step.rotate_history(keys, pairs // 2 * 2, sinks)
        return step.attend(query, keys, values, size, sinks=sinks)

    found = fast_and_plain(backend, form, rows, position, sinks, operation, *inputs)
    torch.testing.assert_close(found[0][0], found[1][0], atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("form", ["int8", pytest.param("q4_0", marks=pytest.mark.packed)])
@pytest.mark.parametrize("group", [1, 3])
def test_weights_too_small_for_16_bits_still_count_beside_a_peak(form, group):
    """Each of 127 rows has a hundred-thousandth of the first one's weight, and the same value."""
    key = torch.randn(64)
    rows = {"key": torch.zeros(2, 2, 128, 64), "value": torch.randn(64).repeat(2, 2, 128, 1)}
    rows["key"][:, :, 0], rows["value"][:, :, 0] = key, torch.randn(64)
    query = (key * 8 * math.log(1e5) / key.dot(key)).repeat(2, 2 * group, 1, 1)

    def operation(step, query):
        zeros = torch.zeros_like(query[:, :2])
        return step.attend(query, *(step.append(name, zeros) for name in rows))

    (ours, _), (theirs, _) = fast_and_plain("numba", form, rows, 127, 0, operation, query)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=2e-5)


@on_each_backend(["int8", "int4"])
def test_an_indexer_chooses_among_packed_rows(backend, form):
    rows = {"index": torch.randn(2, 1, 90, 16), "latent": torch.randn(2, 1, 90, 40)}
    inputs = torch.randn(2, 3, 1, 16), torch.randn(2, 3, 1), torch.randn(2, 4, 1, 40)

    def operation(step, index_query, weights, query):
        keys, entries = (
            step.append(name, query.new_zeros(2, 1, 1, x.shape[-1])) for name, x in rows.items()
        )
        chosen = step.select(index_query, weights, keys, entries, 20)
        return step.attend(query, chosen, chosen[..., :32])

    (ours, _), (theirs, _) = fast_and_plain(backend, form, rows, 70, 0, operation, *inputs)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=2e-5)


PAIRS = [("int8", "int4"), ("int4", None), (None, "int8"), ("float16", "float8")]
ENGINES_PAIRS = [("q8_0", "q4_0"), ("q5_1", "iq4_nl")]


@pytest.mark.parametrize(
    ("backend", "key_form", "value_form"),
    [("triton", *pair) for pair in PAIRS]
    + [pytest.param("numba", *pair, marks=pytest.mark.slow) for pair in PAIRS + ENGINES_PAIRS],
)
@pytest.mark.parametrize("group", [1, 3])
def test_keys_and_values_may_have_different_formats(backend, key_form, value_form, group):
    rows = {"key": torch.randn(2, 2, 90, 64), "value": torch.randn(2, 2, 90, 32)}

    def operation(step, query):
        stored = (
            step.append(name, torch.zeros_like(query[:, :2, :, : x.shape[3]]))
            for name, x in rows.items()
        )
        return step.attend(query, *stored)

    forms, query = {"key": key_form, "value": value_form}, torch.randn(2, 2 * group, 1, 64)
    (ours, _), (theirs, _) = fast_and_plain(backend, forms, rows, 70, 0, operation, query)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("plain", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cache", [{"keys": "int8", "values": "int4"}, {"values": "int8"}], ids=str)
def test_a_model_with_two_formats_decodes_as_it_is_scored(cache, plain):
    model, exact = loud_model({"kv_heads": 2, "cache": cache}), loud_model("gqa-2")
    exact.load_state_dict(model.state_dict())
    tokens = torch.randint(256, (2, 40))
    effect = (exact(tokens) - model(tokens)).abs().mean()
    assert (cached_logits(model, tokens, plain) - model(tokens)).abs().mean() < 0.05 * effect
    assert Decoding(model, model.new_cache(1, 8), plain).kernel == ("plain" if plain else "numba")


def attend_to_packed_rows(use):
    def operation(step, query, new):
        rows = use(step.append("key", new), step)
        return step.attend(query[..., : rows.shape[-1]], rows, rows)

    inputs = torch.randn(2, 2, 1, 64), torch.zeros(2, 2, 1, 64)
    rows = {"key": torch.randn(2, 2, 9, 64)}
    return fast_and_plain("numba", "int8", rows, 5, 0, operation, *inputs)


@pytest.mark.parametrize(
    "use",
    [
        lambda rows, _: rows[:, :, :, 8:40][..., 8:],
        lambda rows, _: rows.chunk(2, dim=-1)[1],
        lambda rows, _: torch.split(rows, [24, 40], dim=3)[1],
        lambda rows, _: rows.narrow(-1, 5, rows.size(3) - 9).to(torch.float32),
    ],
)
def test_a_mixer_may_take_any_columns_of_packed_rows(use):
    (ours, _), (theirs, _) = attend_to_packed_rows(use)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    "use",
    [
        lambda rows, _: rows[:, 0].unflatten(2, (2, -1)).transpose(1, 2),
        lambda rows, _: rows[:, :1].expand(-1, 2, -1, -1),
        lambda rows, _: rows[:, :, :4],
        lambda rows, _: rows[..., ::2],
        lambda rows, _: rows[..., [1, 0, 3, 2]],
        lambda rows, _: (2 * rows).nan_to_num(),
        lambda rows, _: torch.cat([torch.ones(2, 2, 9, 1), rows[..., 1:]], dim=-1),
        lambda rows, step: step.swiglu(rows, rows),
    ],
)
def test_any_other_use_of_packed_rows_is_left_to_plain_torch(use):
    with pytest.raises(NoKernelError):
        attend_to_packed_rows(use)

"""Each fast decode kernel against its plain twin in `Step`.

Without a GPU, Triton's kernels run in its interpreter.
"""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support import loud_model, model_spec
from workers.kernels.cpu import selection
from workers.kernels.cpu.step import NumbaPositions, NumbaStep
from workers.kernels.cpu.tape import BLAS_ROWS, Tape
from workers.kernels.step import Positions, Step
from workers.kernels.stored import StaticPositions
from workers.model.decoding import Decoding
from workers.timing.bench import DecodeBenchmark

BACKENDS = [
    "numba",
    "interpreter",
    pytest.param("triton", marks=pytest.mark.gpu),
    pytest.param("triton-bfloat16", marks=pytest.mark.gpu),
]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
batches, heads, widths = st.integers(1, 3), st.integers(1, 3), st.integers(1, 80)


def assert_twins(backend, position, slots, inputs, operation):
    """`operation(step, *inputs)` gives the same result, and leaves the same cache."""
    if backend == "interpreter" and torch.cuda.is_available():
        pytest.skip("the kernels are compiled for the GPU here")
    device = "cuda" if backend.startswith("triton") else "cpu"
    dtype, tolerance = (torch.bfloat16, 3e-2) if "bfloat16" in backend else (torch.float32, 2e-5)
    slots = {n: x if n == "state" else x.to(dtype) for n, x in slots.items()}
    inputs = [x.to(dtype) for x in inputs]
    plain_slots = {name: x.float().clone() for name, x in slots.items()}
    plain = Step(Positions(torch.tensor([position])), position, plain_slots)
    expected = operation(plain, *(x.float() for x in inputs))

    slots = {name: x.to(device, copy=True) for name, x in slots.items()}
    positions, recording = StaticPositions(torch.tensor([position], device=device)), nullcontext()
    if backend == "numba":
        recording = Tape()
        step = NumbaStep(NumbaPositions(positions.index, recording), slots, recording)
    else:
        step = pytest.importorskip("workers.kernels.cuda.step").TritonStep(positions, slots)
    with torch.inference_mode(), recording:
        found = operation(step, *(x.to(device) for x in inputs))
    for ours, theirs in ((found, expected), *((slots[n], plain_slots[n]) for n in slots)):
        torch.testing.assert_close(
            ours.float().cpu(), theirs, atol=tolerance, rtol=tolerance, equal_nan=True
        )


def slot_with_tokens(batch, kv_heads, rows, width, position):
    """Rows past the position hold NaN, so that reading one shows."""
    slot = torch.randn(batch, kv_heads, rows, width)
    slot[:, :, position:] = torch.nan
    return slot


@every_backend
@given(
    batch=batches,
    kv_heads=heads,
    group=st.integers(1, 9),
    width=widths,
    rows=st.integers(1, 300),
    position=st.integers(0, 400),
    value=st.sampled_from(["own", "key", "latent"]),
)
@example(batch=1, kv_heads=1, group=40, width=160, rows=1100, position=1099, value="latent")
@example(batch=1, kv_heads=1, group=8, width=64, rows=1100, position=0, value="own")
@example(batch=2, kv_heads=3, group=1, width=64, rows=700, position=513, value="key")
@example(batch=1, kv_heads=1, group=33, width=530, rows=40, position=39, value="own")
def test_attention(backend, batch, kv_heads, group, width, rows, position, value):
    """A position past the rows makes the slot a window's ring."""
    slots = {n: slot_with_tokens(batch, kv_heads, rows, width, position) for n in ("key", "value")}
    new = torch.randn(batch, kv_heads * group, 1, width), *torch.randn(2, batch, kv_heads, 1, width)

    def operation(step, query, key, own):
        keys = step.append("key", key)
        shared = {"key": keys, "latent": keys[..., : max(1, width * 4 // 5)]}
        return step.attend(
            query, keys, step.append("value", own) if value == "own" else shared[value]
        )

    assert_twins(backend, position, slots, new, operation)


@every_backend
def test_attention_survives_scores_far_apart(backend):
    keys = torch.zeros(1, 1, 600, 16)
    keys[0, 0, :, 0] = torch.linspace(-30, 30, 600).roll(123).round()
    keys[..., 1:] = torch.randn(600, 15)
    query = F.pad(torch.full((1, 2, 1, 1), 64.0), (0, 15))

    def operation(step, query):
        return step.attend(query, step.cache["key"], step.cache["key"])

    assert_twins(backend, 599, {"key": keys}, [query], operation)


@every_backend
@given(batches, heads, widths, st.floats(0, 1), st.integers(0, 200), st.booleans())
def test_rotation(backend, batch, heads, width, fraction, position, inverse):
    x, turned = torch.randn(batch, heads, 1, width + 3), 2 * int(width * fraction / 2)
    assert_twins(
        backend, position, {}, [x], lambda step, x: step.rotate(x[..., 1:-2], turned, inverse)
    )


@every_backend
@given(batches, heads, widths, widths, st.booleans(), st.booleans())
def test_recurrence(backend, batch, heads, key_width, width, per_channel, delta):
    state = torch.randn(batch, heads, key_width, width)
    query, key = F.normalize(torch.randn(2, batch, heads, 1, key_width), dim=-1)
    log_decay = -torch.rand(batch, heads, 1, key_width if per_channel else 1)
    inputs = [query, key, torch.randn(batch, heads, 1, width), log_decay]
    inputs += [torch.rand(batch, heads, 1, 1)] if delta else []
    assert_twins(backend, 5, {"state": state}, inputs, lambda step, *x: step.recur("state", *x))


@every_backend
@given(
    batches, heads, st.integers(1, 20), st.integers(1, 300), st.integers(0, 299), st.integers(1, 90)
)
def test_selection(backend, batch, heads, width, rows, position, count):
    """Small whole numbers make many exact ties, and no rounding. Entries are their row numbers."""
    position = min(position, rows - 1)
    query, keys = (
        torch.randint(-1, 2, (batch, heads, 1, width)),
        torch.randint(-1, 2, (batch, 1, rows, width)),
    )
    weights = torch.randint(-2, 3, (batch, heads, 1))
    numbers = torch.stack((torch.arange(rows) // 16, torch.arange(rows) % 16), -1)
    scores = (weights * (query @ keys.mT)[:, :, 0].relu()).sum(1).tolist()
    best = [sorted(range(position + 1), key=lambda s: (row[s], s))[-count:] for row in scores]

    def operation(step, *inputs):
        chosen = step.select(*inputs, count)[:, 0, : position + 1].float()
        chosen = (16 * chosen[..., 0] + chosen[..., 1]).sort().values
        results.append(chosen)
        return chosen

    results = []
    assert_twins(
        backend, position, {}, [query, weights, keys, numbers.repeat(batch, 1, 1, 1)], operation
    )
    assert results[0].tolist() == [sorted(rows) for rows in best]


@pytest.mark.parametrize("changed", [False, True])
@given(batches, heads, widths, st.integers(1, 300), st.integers(0, 299), st.integers(1, 200))
@example(1, 1, 160, 300, 299, 200)
@example(1, 1, 160, 300, 0, 200)
def test_attention_to_selected_entries(changed, batch, kv_heads, width, rows, position, count):
    position = min(position, rows - 1)
    keys = torch.stack([1.0 + torch.randperm(rows) for _ in range(batch)]).view(batch, 1, rows, 1)
    slots = {"latent": slot_with_tokens(batch, kv_heads, rows, width, position), "index": keys}
    new = torch.randn(batch, 8 * kv_heads, 1, width), torch.randn(batch, kv_heads, 1, width)

    def operation(step, query, entry, ones):
        cached = step.append("index", ones * 1000), step.append("latent", entry)
        chosen = step.select(ones, ones[:, 0], *cached, count)
        if changed:
            chosen.mul_(2)
        return step.attend(query, chosen, chosen[..., : max(1, width * 4 // 5)])

    assert_twins("numba", position, slots, [*new, torch.ones(batch, 1, 1, 1)], operation)


def test_dsa_attends_to_its_chosen_rows_in_place(monkeypatch):
    calls = []
    for name in ("attend", "gather"):
        kernel = getattr(selection, name)
        monkeypatch.setattr(
            selection, name, lambda *args, n=name, run=kernel: (calls.append(n), run(*args))
        )
    model = loud_model("dsa", layers=3)
    decoding = Decoding(model, model.new_cache(2, 40))
    calls.clear()
    decoding.step()
    assert calls == ["attend"] * 3


def test_dsa_allocates_no_room_for_a_copy_of_its_chosen_rows():
    spec = model_spec({"kind": "dsa", "top_k": 512, "latent": 128}, context=1024)
    extra = DecodeBenchmark(spec, 1024, 4, "cpu", "float32").decoding_bytes()
    assert extra < 4 * 512 * 128 * 4 / 2


@pytest.mark.parametrize("sampled_rows_gain", [0, 100, -100])
def test_selection_is_exact_even_if_its_sample_misleads(sampled_rows_gain):
    scores = 200 + torch.randperm(3000) / 64
    scores[::16] += sampled_rows_gain
    inputs = [torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1), scores.view(1, 1, -1, 1)]

    def operation(step, query, weights, keys):
        return step.select(query, weights, keys, keys, 500).sort(2).values

    assert_twins("numba", 2999, {}, inputs, operation)


@every_backend
@given(batches, st.integers(1, 600))
def test_swiglu(backend, batch, width):
    joined = 3 * torch.randn(batch, 1, 2 * width)
    assert_twins(backend, 0, {}, [joined], lambda step, x: step.swiglu(*x.chunk(2, -1)))


@given(st.integers(1, BLAS_ROWS + 32), st.integers(1, 300), st.integers(1, 300), st.booleans())
@example(BLAS_ROWS - 1, 70, 203, True)
@example(BLAS_ROWS, 70, 203, True)
@example(BLAS_ROWS, 70, 203, False)
@example(BLAS_ROWS, 90, 203, True)  # BLAS takes only a matrix this large.
@example(BLAS_ROWS, 90, 203, False)
def test_linear_layers_and_norms(batch, width, outputs, biased):
    weight, bias = torch.randn(outputs, width) / width**0.5, torch.randn(outputs)

    def operation(step, x, weight, bias):
        y = F.linear(x[..., 1:], weight, bias if biased else None)
        z = F.rms_norm(x, [width + 1], None, 1e-2), F.layer_norm(y, [outputs], bias, bias, 1e-2)
        return torch.cat((y, *z), dim=-1)

    assert_twins("numba", 0, {}, [torch.randn(batch, 1, width + 1), weight, bias], operation)


@given(batches, st.integers(2, 5), widths)
def test_convolution(batch, taps, width):
    inputs = [torch.randn(batch, 1, width + 1), torch.randn(taps, width)]
    slots = {"conv": torch.randn(batch, 1, taps - 1, width)}
    assert_twins("numba", 0, slots, inputs, lambda step, x, w: step.convolve("conv", x[..., 1:], w))

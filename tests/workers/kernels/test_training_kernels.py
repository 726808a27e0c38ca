"""Training's kernels against plain formulas in float64, gradients included."""

import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from workers.kernels import fused, recurrence, softmax
from workers.kernels.cpu import causal, training
from workers.kernels.step import Positions, Step

small, widths = st.integers(1, 3), st.integers(1, 100)
wide = st.integers(1, 13).map(lambda lanes: 8 * lanes)


def assert_same_with_gradients(fast, formula, *inputs, tolerance=1e-4):
    results = []
    for function, dtype in ((fast, torch.float32), (formula, torch.float64)):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = function(*leaves)
        direction = torch.arange(out.numel()).cos().view(out.shape).to(dtype)
        results.append([out, *torch.autograd.grad(out, leaves, direction)])
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)


def literal_attention(query, key, value, window):
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    s, t = torch.arange(key.shape[2]), torch.arange(key.shape[2])[-query.shape[2] :, None]
    seen = (s <= t) & (s > t - (window or len(s)))
    return (0.3 * query @ key.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ value


@given(
    small, small, small, st.integers(1, 6), st.integers(1, 5), st.integers(1, 5), st.none() | widths
)
@example(1, 1, 2, 10, 11, 17, None)
@example(1, 2, 1, 10, 8, 8, 90)
def test_causal_attention(batch, kv_heads, group, blocks, key_lanes, value_lanes, window):
    time = 16 * blocks
    assert_same_with_gradients(
        lambda *x: causal.attend(*x, window, 0.3),
        lambda *x: literal_attention(*x, window),
        torch.randn(batch, time, kv_heads * group, 8 * key_lanes).transpose(1, 2),
        torch.randn(batch, kv_heads, time, 8 * key_lanes),
        torch.randn(batch, kv_heads, time, 8 * value_lanes),
    )


@given(small, st.integers(1, 150), st.integers(0, 70), st.integers(1, 12), st.none() | widths)
def test_plain_attention_aligns_its_queries_with_the_last_keys(group, time, past, width, window):
    assert_same_with_gradients(
        lambda *x: softmax.attend(*x, window, 0.3),
        lambda *x: literal_attention(*x, window),
        torch.randn(2, 2 * group, time, 12),
        torch.randn(2, 2, past + time, 12),
        torch.randn(2, 2, past + time, width),
    )


@given(small, wide)
def test_rms_norm(rows, width):
    assert_same_with_gradients(
        lambda x, gain: training.rms_norm(x, gain, 0.01),
        lambda x, gain: gain * x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt(),
        torch.randn(rows, 5, width).transpose(0, 1),
        torch.randn(width),
    )


@given(small, wide)
def test_swiglu(rows, width):
    assert_same_with_gradients(
        training.swiglu,
        lambda x: F.silu(x[..., :width]) * x[..., width:],
        4 * torch.randn(2, rows, 2 * width),
    )


def test_other_widths_are_left_to_torch():
    x, gain = torch.randn(3, 20, requires_grad=True), torch.randn(20)
    torch.testing.assert_close(fused.rms_norm(x, gain, 0.01), F.rms_norm(x, (20,), gain, 0.01))
    step = Step(Positions(torch.arange(3)))
    torch.testing.assert_close(step.swiglu_halves(x), F.silu(x[:, :10]) * x[:, 10:])


@given(widths, widths)
def test_cross_entropy(rows, vocab):
    targets = torch.randint(vocab, (rows,))
    assert_same_with_gradients(
        lambda x, weight: training.linear_cross_entropy(x, weight, targets),
        lambda x, weight: F.cross_entropy(x @ weight.T, targets),
        3 * torch.randn(rows, 7),
        torch.randn(vocab, 7),
    )


@given(st.integers(2, 80), st.booleans(), st.booleans(), st.sampled_from([0.01, 1.0, 30.0]))
def test_chunks_equal_the_recurrence_token_by_token(time, per_channel, delta, forgetting):
    """At 30 nats a token, a quotient of decays would overflow within three tokens."""

    def joined(out, state):
        return torch.cat((out, state), dim=2)

    def stepwise(state, *inputs):
        outputs = []
        for token in zip(*(x.split(1, dim=2) for x in inputs), strict=True):
            out, state = recurrence.recur_token(state, *token, *([] if delta else [None]))
            outputs.append(out)
        return joined(torch.cat(outputs, dim=2), state)

    assert_same_with_gradients(
        lambda *x: joined(*recurrence.recur_chunks(*x, *([] if delta else [None]))),
        stepwise,
        torch.randn(2, 2, 6, 5),
        *F.normalize(torch.randn(2, 2, 2, time, 6), dim=-1),
        torch.randn(2, 2, time, 5),
        -forgetting * torch.rand(2, 2, time, 6 if per_channel else 1),
        *([torch.rand(2, 2, time, 1)] if delta else []),
        tolerance=3e-4,
    )

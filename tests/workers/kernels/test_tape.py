import pytest
import torch
import torch.nn.functional as F

from workers.kernels.cpu.tape import Tape


@torch.inference_mode()
def test_a_replay_follows_its_inputs_through_views_copies_and_writes():
    x, weight, log = torch.randn(3, 4, 8), torch.randn(5, 3), torch.zeros(4)

    def step():
        y = F.linear(x.permute(1, 2, 0), weight)  # its rows are not dense, so they are copied
        running = torch.zeros(4).add_(y.max(-1).values.sum(-1))
        log.copy_(running)
        return y[:, torch.tensor([1, 0])] * y[:, :2] + 1

    with Tape() as tape:
        out = step()
    x.normal_()
    tape.replay()
    found, logged = out.clone(), log.clone()
    torch.testing.assert_close(found, step())
    torch.testing.assert_close(logged, log)


@torch.inference_mode()
def test_a_replay_looks_up_the_new_tokens_and_refuses_those_that_have_no_row():
    table, chosen = torch.randn(7, 5), torch.tensor([2, 0])
    tokens = torch.zeros(2, 3, dtype=torch.int64)
    with Tape() as tape:
        tokens[:, 1].copy_(chosen)
        out = F.embedding(tokens, table)
    chosen.copy_(torch.tensor([6, 4]))
    tape.replay()
    assert torch.equal(out, table[torch.tensor([[0, 6, 0], [0, 4, 0]])])
    for absent in (-1, 7):
        chosen.fill_(absent)
        with pytest.raises(IndexError):
            tape.replay()


SMALL = {
    "arithmetic": lambda x: (-x / 3 - x[:, :1].exp() * x + 2) / (x * x + 1).rsqrt(),
    "activations": lambda x: torch.stack((x.sigmoid(), F.silu(x), F.elu(x), F.softplus(30 * x))),
    "other options": lambda x: torch.add(F.elu(x, 0.5), F.softplus(x, 2), alpha=3),
    "transposed": lambda x: F.elu(x.transpose(0, 1)) + F.silu(x.permute(2, 0, 1)).permute(2, 1, 0),
    "copies": lambda x: torch.cat((x.mT.reshape(3, -1), x.repeat_interleave(2, 1).flatten(1)), -1),
    "sums": lambda x: F.pad(x.sum(1, keepdim=True), (0, 2), value=1.0).add_(1),
    "last sums": lambda x: x.sum(-1, keepdim=True) + x[..., :1].expand_as(x).sum(2, keepdim=True),
    "padding": lambda x: F.pad(x[..., ::2], (3, 1)) * F.pad(x[:, :1, :1], (0, 0)),
    "extremes": lambda x: torch.cat(((x * 200).exp(), (x * 0).rsqrt(), F.softplus(x / 0)), 1) > 1,
    "five dimensions": lambda x: x[:, None, :, None] - x[None, :, None, :],
    "writes": lambda x: x.new_zeros(x.shape[-1], 4, 3).permute(2, 1, 0).copy_(x[:1]),
    "constants": lambda x: x.new_full((3, 4, 1), 2.0).mul_(x[..., :1]),
    "products": lambda x: torch.bmm(torch.bmm(x[:, :2], x.mT), x),
}


@pytest.mark.parametrize("width", [5, 81])
@pytest.mark.parametrize("name", SMALL)
@torch.inference_mode()
def test_the_replacements_of_small_operations_compute_what_torch_does(name, width):
    x = torch.randn(3, 4, width)
    with Tape() as tape:
        out = SMALL[name](x)
    x.normal_()
    tape.replay()
    torch.testing.assert_close(out, SMALL[name](x), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("look", [int, bool, torch.nonzero, lambda x: x[x > 0]])
@torch.inference_mode()
def test_a_step_that_looks_at_a_value_cannot_be_recorded(look):
    position = torch.tensor([3])
    with pytest.raises(RuntimeError, match="cannot be replayed"), Tape():
        look(position)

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


@pytest.mark.parametrize("look", [int, bool, torch.nonzero, lambda x: x[x > 0]])
@torch.inference_mode()
def test_a_step_that_looks_at_a_value_cannot_be_recorded(look):
    position = torch.tensor([3])
    with pytest.raises(RuntimeError, match="cannot be replayed"), Tape():
        look(position)

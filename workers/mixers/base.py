"""The base class of mixers. A mixer is the part of a block that mixes tokens."""

from collections.abc import Iterable

from torch import Tensor, nn

from workers.kernels.step import Step


class Mixer(nn.Module):
    """The module that mixes a layer's tokens. `forward(x, step)` serves training and decoding."""

    replayable: bool = False
    """Whether a decode step may be recorded once and replayed with the fast kernels.

    Such a step sees whole preallocated slots, in ring order. So set this only if what
    `step.append` returns goes to `step.attend`, `select`, `rotate_history` or `project_history` and
    nowhere else, and nothing branches on a position or on a tensor's value.
    """

    def forward(self, x: Tensor, step: Step) -> Tensor:
        """[batch, time, width] -> [batch, time, width]"""
        raise NotImplementedError

    def initialise(self) -> None:
        """Change the initial weights. This is called after every linear layer has been given its
        own.
        """

    def auxiliary_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that learn from an auxiliary loss alone.

        Their gradient is clipped on its own, so that it cannot shrink the model's steps.
        """
        return ()

    def begin_step(self, progress: float) -> None:
        """Prepare for an optimiser step. `progress` is the share of the steps that is done."""

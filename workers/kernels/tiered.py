"""The step of a layer that keeps some tokens exact beside a format, or evicts."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from workers.cache.reading import Block, Reading, in_window
from workers.errors import InputError
from workers.kernels import rope, softmax
from workers.kernels.step import Positions, SlotRules, Step


def _refusal(fault: str) -> InputError:
    return InputError(
        f"`recent`, `sinks` and `keep` decide what each query sees inside `step.attend`, but the "
        f"mixer {fault}; use a format alone"
    )


class TieredStep(Step):
    """`append` returns the columns of a `Reading`, and `attend` knows which ones a query sees."""

    def __init__(
        self,
        positions: Positions,
        start: int,
        cache: Mapping[str, Tensor] | None,
        rules: SlotRules,
        reading: Reading,
        borrows: bool,
    ) -> None:
        super().__init__(positions, start, cache, rules)
        self._reading, self._borrows = reading, borrows
        self._has_attended = self._gave_positions = False

    @property
    def decoding(self) -> bool:
        """An indexer chooses among a block's columns, even for one token."""
        return super().decoding and not any(e.reads for e in self._reading.held.slots.values())

    def _seen(self, slot: str, rows: Tensor) -> Tensor:
        if self._has_attended:
            raise _refusal(f'appends to "{slot}" after it has attended')
        return self._reading.append(slot, rows)

    def positions_of(self, rows: Tensor, sinks: int = 0) -> Tensor:
        if self._reading.held.budget:
            raise _refusal("asks for the positions of its rows, which differ from head to head")
        self._gave_positions = True
        return self._reading.positions[0, 0]

    def rotate_history(self, rows: Tensor, width: int, sinks: int = 0) -> Tensor:
        if not width:
            return rows
        return rope.rotate(rows, rope.cos_sin(self._reading.positions, width, self._positions.rope))

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None = None,
        scale: float | None = None,
        *,
        sinks: int = 0,
        mask: Tensor | None = None,
    ) -> Tensor:
        if mask is not None and not self._gave_positions:
            raise _refusal("makes a mask without `positions_of`")

        def visible(block: Block) -> Tensor:
            seen = block.visible
            if window:
                seen = seen & in_window(
                    self.positions[block.queries], block.positions, window, sinks
                )
            if mask is not None:
                whole = mask.expand(*mask.shape[:-2], query.shape[2], keys.shape[2])
                seen = seen & whole[..., block.queries, :][..., block.columns[0, 0]]
            return seen

        return self.attend_blocks(self._rounded(query), keys, values, scale, visible)

    def attend_blocks(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        visible: Callable[[Block], Tensor],
    ) -> Tensor:
        """Attend in each block, to those of its columns that `visible` marks."""
        reading, scale, outputs = self._reading, scale or query.shape[-1] ** -0.5, []
        if (query.shape[2], keys.shape[2]) != (len(self.positions), reading.positions.shape[2]):
            raise _refusal("attends to other rows than those that `append` returned")
        if "key" in reading.read and reading.read["key"].shape == keys.shape:
            reading.read.setdefault("value", reading.read["key"])
            reading.read["key"] = keys  # Rules take keys after RoPE, wherever that is applied.
        for block in reading.blocks():
            asking, seen, mask = query[:, :, block.queries], block.take(keys), visible(block)
            if 1 < mask.shape[1] < query.shape[1]:
                mask = mask.repeat_interleave(query.shape[1] // mask.shape[1], 1)
            outputs.append(softmax.attend_masked(asking, seen, block.take(values), mask, scale))
            if reading.observes:
                with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
                    scaled = asking.float() * scale
                    scores = softmax.fold_groups(scaled, seen.shape[1]) @ seen.float().mT
                    scores = scores.view(*asking.shape[:3], -1).masked_fill(~mask, -torch.inf)
                    reading.observe(block, scaled, scores.softmax(-1))
        self._has_attended = True
        return torch.cat(outputs, dim=2)

    def select(
        self, query: Tensor, weights: Tensor, keys: Tensor, entries: Tensor, count: int
    ) -> Tensor:
        raise _refusal("selects rows itself")

    def finish(self) -> None:
        if not self._has_attended:
            raise _refusal("mixes its rows itself")
        if not self._borrows:
            self._reading.finish(store=self.cache is not None)
        del self._reading

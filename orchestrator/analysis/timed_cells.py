"""Which timed cells belong to a comparison, and what must be said with their speeds."""

from collections import Counter
from collections.abc import Sequence

from orchestrator.store.reader import DECODER_KINDS, AnyCell, DecodeResult, Run, ServingResult


def decode_conditions(cell: DecodeResult) -> str:
    size = f"context {cell.context:,}, batch {cell.batch}"
    return f"Decode at {size}, in {cell.dtype} on {cell.hardware}."


def speed_notes(cell: DecodeResult) -> list[str]:
    """Return the reasons not to take a speed at face value."""
    if cell.status != "done":
        return [f"decode {cell.status.replace('_', ' ')}"]
    doubts = {
        "noisy timing": cell.noisy,
        "speed is mostly overhead": cell.bound == "overhead",
        "faster than the measured roofline": (cell.roofline_fraction or 0) > 1,
        "plain kernels": "plain" in (cell.kernel or ""),
        "more sequences than max_batch would fit": isinstance(cell, ServingResult)
        and cell.has_room,
    }
    return [note for note, applies in doubts.items() if applies]


def cells_of(run: Run, cells: Sequence[AnyCell]) -> list[AnyCell]:
    """Return the cells that timed the models of this run's task and scale."""
    timed = run.task_kind in DECODER_KINDS
    return [cell for cell in cells if timed and (cell.scale, cell.vocab) == (run.scale, run.vocab)]


def headline_size(cells: Sequence[DecodeResult]) -> tuple[int, int] | None:
    """Return the largest context and batch, or memory, that the most variants finished."""
    done = Counter(cell.size for cell in cells if cell.status == "done")
    return max(done, key=lambda size: (done[size], size), default=None)

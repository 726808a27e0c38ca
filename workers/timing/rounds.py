"""Runs a timing job. The models take turns on one device, so that noise affects them all alike.

A shared CPU changes speed within a second. So the models that fit in its memory together take
their turn together, and alternate in bursts of a few steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, count, product

from workers.devices.ceilings import gauge
from workers.devices.hardware import free_memory_bytes, keep_freed_memory, probe, require_c_compiler
from workers.model.costs import timed_batch
from workers.spec.events import Ceilings, Event, Finished, Progress
from workers.spec.jobs import Placement, TimingJob
from workers.spec.turns import log_speed_ratio, turn_seconds
from workers.timing.bench import needed_bytes
from workers.timing.cell import CellTimer
from workers.timing.roofline import typical

BURSTS = 8  # in each turn
HELD_SHARE = 1 / 3  # of the free memory. The rest is left for a prefill, and for other programs.


def _held_together(job: TimingJob, cells: Sequence[CellTimer]) -> list[list[CellTimer]]:
    """Divide the cells into groups that fit in memory. A GPU is steady, and holds one at a time."""
    room = HELD_SHARE * free_memory_bytes() if job.hardware.device == "cpu" else 0
    groups: list[list[CellTimer]] = []
    held = math.inf
    for cell in cells:
        size = needed_bytes(cell.spec, cell.context, cell.batch, job.dtype)
        if held + size > room:
            groups.append([])
            held = 0
        groups[-1].append(cell)
        held += size
    return groups


def _take_turn(
    job: TimingJob, cells: Sequence[CellTimer], turn: int, ceilings: Callable[[], Ceilings]
) -> Iterator[float]:
    """Give every cell a turn, and yield the share of it that each part was."""
    running = [cell for cell in (cells if turn % 2 else cells[::-1]) if not cell.failure]
    for group in _held_together(job, running) if turn else ([cell] for cell in running):
        for cell in group:
            cell.begin_turn(turn)
            yield 0.5 / len(running)
        for _ in range(BURSTS if turn else 0):
            now = ceilings()
            for cell in group:
                cell.time_burst(now)
        for cell in group:
            cell.end_turn(turn)
            yield 0.5 / len(running)


def _needs_more_turns(job: TimingJob, cells: list[CellTimer]) -> bool:
    """Any variant may become the baseline, so every pair counts. One turn has no interval."""
    turns = [turn_seconds(cell.steps, cell.batch) for cell in cells if not cell.failure]
    if not (job.within and turns) or len(turns[0]) >= job.max_turns:
        return False
    widths = (log_speed_ratio(*pair)[1] or 0 for pair in combinations(turns, 2))
    return any(width > math.log1p(job.within / 100) for width in widths)


def time_round(job: TimingJob, placement: Placement) -> Iterator[Event]:
    if not (found := probe(placement.device, placement.threads)).is_as_fast_as(job.hardware):
        raise RuntimeError(f"this round is for ({job.hardware}), but was placed on ({found})")
    if placement.device == "cuda" and not job.plain_kernels:
        require_c_compiler()
    keep_freed_memory()  # A training job may have done so in this process, and rounds must agree.
    ceilings = gauge(placement.device, job.dtype)
    measured = [ceilings()]
    grid = list(product(job.contexts, job.batches))
    # For the progress estimate, half of the time is the same for each cell, and half follows size.
    mean_tokens = sum(context * batch for context, batch in grid) / len(grid)
    done, errors = 0.0, []
    for context, batch in grid:
        cells = [
            CellTimer(job, spec, context, timed_batch(job, spec, context, batch))
            for spec in job.models
        ]
        share = (1 + context * batch / mean_tokens) / 2 / len(grid) / (job.turns + 1)
        for turn in count():
            if turn > job.turns and not _needs_more_turns(job, cells):
                break
            for part in _take_turn(job, cells, turn, ceilings):
                done += part * share * (turn <= job.turns)
                yield Progress(min(done, 1.0))
        measured += [each for cell in cells for each, _ in cell.bursts]
        yield typical(measured)
        for result in (cell.result() for cell in cells):
            errors += [result.error] if result.status == "failed" else []
            yield result
    yield Finished("failed", error=errors[0]) if errors else Finished("done")

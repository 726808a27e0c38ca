"""A variant's decode speed as a ratio to the baseline's, with its 95% interval over the turns."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace

from orchestrator.analysis.number_format import form_of_interval, format_number
from orchestrator.analysis.statistics import Estimate, estimate_columns
from orchestrator.store.reader import AnyCell, DecodeResult
from workers.spec.turns import log_speed_ratio


def paired_with(cells: Sequence[AnyCell], baseline: str) -> list[AnyCell]:
    """Pair the cells of one scale with another baseline than their suite's."""
    turns = {cell.size: cell.turns for cell in cells if cell.variant == baseline}
    return [
        replace(cell, baseline=baseline, baseline_turns=turns.get(cell.size, ())) for cell in cells
    ]


def speed_ratio(cell: DecodeResult) -> Estimate | None:
    if cell.variant == cell.baseline or not 0 < len(cell.turns) == len(cell.baseline_turns):
        return None
    mean, half = log_speed_ratio(cell.turns, cell.baseline_turns)
    ends = () if half is None else (mean - half, mean + half)
    return Estimate(mean, *ends).through(math.exp)


def cell_record(cell: DecodeResult) -> dict[str, object]:
    """Return a cell's figures in full, for a program."""
    own = {key: value for key, value in vars(cell).items() if not key.startswith("baseline_")}
    return own | {"turns": len(cell.turns)} | estimate_columns(speed_ratio(cell), "speed_ratio")


def speed_verdict(ratio: Estimate) -> str:
    if ratio.low is None or ratio.high is None:
        return "no interval"
    return "faster" if ratio.low > 1 else "slower" if ratio.high < 1 else "not distinguishable"


def _figures(ratio: Estimate) -> list[str]:
    form = form_of_interval(ratio.low, ratio.high, ".2f", null=1)
    return [format_number(value, form) for value in astuple(ratio)]


def format_ratio(ratio: Estimate | None) -> str:
    if ratio is None:
        return ""
    mean, low, high = _figures(ratio)
    return f"{mean}× ({low} to {high})" if low else f"{mean}×"


def ratio_in_words(ratio: Estimate, other: str) -> str:
    """Return a phrase that calls a variant faster or slower only if its interval does."""
    mean, low, high = _figures(ratio)
    if not low:
        return f"{mean} times the speed of {other} in one turn, so with no interval"
    figures = f"{mean} times, 95% interval {low} to {high}"
    if (verdict := speed_verdict(ratio)) == "not distinguishable":
        return f"not distinguishable in speed from {other} ({figures})"
    return f"{verdict} than {other} ({figures})"

"""A variant's decode speed as a ratio to the baseline's, with its 95% interval over the turns."""

import math
from dataclasses import astuple

from orchestrator.analysis.number_format import form_of_interval, format_number
from orchestrator.analysis.statistics import Estimate, estimate_columns
from orchestrator.store.reader import DecodeResult
from workers.spec.turns import log_speed_ratio


def speed_ratio(cell: DecodeResult) -> Estimate | None:
    """Return the quotient of the two speeds, with the interval of their paired turns.

    Each speed is a median over all turns, so the quotient can lie outside that interval. The
    interval is then widened to hold it, and so never contradicts the two speeds.
    """
    own, theirs = cell.tokens_per_second, cell.baseline_tokens_per_second
    is_paired = cell.variant != cell.baseline and 0 < len(cell.turns) == len(cell.baseline_turns)
    if not (is_paired and own and theirs):
        return None
    ratio, (mean, half) = own / theirs, log_speed_ratio(cell.turns, cell.baseline_turns)
    if half is None:
        return Estimate(ratio)
    return Estimate(ratio, min(ratio, math.exp(mean - half)), max(ratio, math.exp(mean + half)))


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

"""Rounded numbers for people to read."""

import re
from itertools import chain


def format_number(value: float | None, form: str) -> str:
    """Format a number, or None as "". A number that rounds to zero has no sign, so no "-0.0".

    From a million on, a form without thousands separators gives a power of ten.
    """
    if value is None:
        return ""
    if abs(value) >= 1e6 and "," not in form:
        form = re.sub(r"\.\d+f", ".2e", form)
    return re.sub(r"^[-+](?=[0.]+%?$)", "", format(value, form))


def form_of_interval(low: float | None, high: float | None, form: str, null: float = 0) -> str:
    """Return `form`, with more digits where rounding would change what an interval says.

    An interval that excludes `null` never reads as reaching it. Its ends also read as different
    numbers, if up to three more digits can show that.
    """
    if low is None or high is None:
        return form
    flags, _, precision = form.partition(".")

    def ends(candidate: str) -> set[float]:
        return {float(format_number(end, candidate)) for end in (low, high)}

    def keeps_its_side(candidate: str) -> bool:
        return low <= null <= high or null not in ends(candidate)

    finer = [f"{flags}.{int(precision[:-1]) + more}{precision[-1]}" for more in range(4)]
    apart = [each for each in finer if len(ends(each)) == 2]
    significant = (f"{flags}.{digits}g" for digits in range(2, 18))
    return next(filter(keeps_its_side, chain(apart, finer, significant)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"

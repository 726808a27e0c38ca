"""Budgets as people type them, which is often by copying a rounded figure from a table."""

from collections.abc import Callable, Collection

from orchestrator.units import Units, read_amount, split_amount

Writer = Callable[[float, int], str]
"""Writes a cost with its unit, and with this many more digits than usual."""
_MORE_DIGITS = range(13)


def printed_as(
    text: str, costs: Collection[float], write: Writer, units: Units, whole: float
) -> list[float]:
    """Return the costs that are printed as `text`, and that such a budget must therefore admit.

    A share of `whole` is taken as rounded only if it has decimals, so "50%" is exactly a half.
    """
    if text.strip().endswith("%"):
        decimals = sum(map(str.isdigit, text.partition(".")[2]))
        shares = {cost: f"{cost / whole:.{decimals}%}" for cost in costs if whole and decimals}
        return [cost for cost, share in shares.items() if split_amount(share) == split_amount(text)]

    def figure(amount: str) -> object:
        """Its number is a part of it, since "33,554,432 B" is exact and "32 MiB" may be rounded."""
        return read_amount(amount, units), (split_amount(amount) or ())[:1]

    return [c for c in costs if figure(text) in (figure(write(c, more)) for more in _MORE_DIGITS)]


def more_digits(limit: float, outside: Collection[float], write: Writer, units: Units) -> int:
    """Return how many more digits it takes for no cost `outside` a limit to read as that limit."""
    for more in _MORE_DIGITS:
        shown = {read_amount(write(cost, more), units) for cost in outside}
        if read_amount(write(limit, more), units) not in shown:
            break
    return more

"""Rounded numbers for people to read."""

import re


def format_number(value: float | None, form: str) -> str:
    """Format a number, or None as "". A number that rounds to zero has no sign, so no "-0.0"."""
    return "" if value is None else re.sub(r"^[-+](?=[0.]+%?$)", "", format(value, form))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"

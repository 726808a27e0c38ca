"""Reads the numbers and amounts that people type, such as "32k", "80GB" and "3.35 TB/s".

Text that could be read in two ways is refused. The caller adds the name of the option to an error.
"""

import re
from collections.abc import Mapping
from fractions import Fraction

from workers.errors import InputError

Units = Mapping[str, int | Fraction]
"""The value of each unit, by its spelling in lower case and without spaces."""

METRIC_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
COUNT_UNITS: Units = METRIC_PREFIXES | {"b": 10**9}
# A number alone is not a size, because 80 means gigabytes to some people and bytes to others.
BYTE_UNITS: Units = (
    {f"{prefix}b": size for prefix, size in METRIC_PREFIXES.items()}
    | {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
    | {"byte": 1, "bytes": 1}
)
LARGEST_AMOUNT = 10**18
LARGEST_COUNT = 10**12
# Contexts are named in powers of two: a model with a context of 128k reads 131,072 tokens.
_COUNT_PREFIXES = {"": 1, "k": 2**10, "ki": 2**10, "m": 2**20, "mi": 2**20}

# Thousands may be separated by a comma, an underscore, an apostrophe or any kind of space.
_SEPARATOR = r"[,_'’\s]"
_AMOUNT = re.compile(
    rf"\+?(?P<number>(?:[1-9][0-9]{{0,2}}(?:{_SEPARATOR}[0-9]{{3}}){{1,5}}|[0-9]{{1,18}})"
    r"(?:\.[0-9]{1,9})?(?:e\+?[0-9]{1,2})?)\s*(?P<unit>.*)",
    re.IGNORECASE,
)


def split_amount(text: str) -> tuple[Fraction, str] | None:
    """Return the number that the text starts with and the unit after it, or None."""
    found = _AMOUNT.fullmatch(text.strip())
    if not found:
        return None
    return Fraction(re.sub(_SEPARATOR, "", found["number"])), "".join(found["unit"].split())


def read_amount(text: str, units: Units) -> Fraction | None:
    """Return the value of a number followed by one of `units`, or None for any other text.

    An amount that no machine comes near, such as "1e99 GB", is no amount.
    """
    amount = split_amount(text)
    if not amount or amount[1].lower() not in units:
        return None
    value = amount[0] * units[amount[1].lower()]
    return value if value <= LARGEST_AMOUNT else None


def read_count(text: str) -> int:
    """Return the positive whole number in text such as "32768", "32,768" or "32k"."""
    number, unit = split_amount(text) or (Fraction(0), "")
    number *= _COUNT_PREFIXES.get(unit.lower().removesuffix("tokens"), 0)
    # In much of Europe, 32.000 is thirty-two thousand.
    if not number or number.denominator > 1 or re.search(r"\.000(?!\d)", text):
        raise InputError(
            f"cannot read {text!r:.40}; write a positive whole number, such as 4096 or 32k"
        )
    if number > LARGEST_COUNT:
        raise InputError(f"{text!r:.40} is too large; give at most {LARGEST_COUNT:,}")
    return int(number)

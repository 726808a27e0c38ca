"""The suite's key `match`, which makes variants equal to the baseline in cache or in parameters."""

from typing import Annotated, Literal

from pydantic import TypeAdapter

from workers.spec.base import one_form
from workers.spec.settings import Distinct

Matched = Literal["cache", "parameters"]
NOTHING_CHOSEN = "none"
_LISTED: TypeAdapter[tuple[Matched, ...]] = TypeAdapter(Distinct[Matched])


def _read(value: object) -> object:
    """The value is hashed into a comparison's id, so equal meanings get one form."""
    if isinstance(value, list):
        value = [word.lower() if isinstance(word, str) else word for word in value]
    words = sorted(_LISTED.validate_python(value))
    return words[0] if len(words) == 1 else tuple(words)


Match = Annotated[Matched | Distinct[Matched], one_form(_read)]


def cache_gap(cache_bytes: int, baseline_bytes: int, baseline: str) -> str:
    """Say how far a cache is from the baseline's. Unlike a share, a gap never rounds to equal."""
    percent = float(f"{100 * abs(cache_bytes / baseline_bytes - 1):.3g}")
    way = "larger" if cache_bytes > baseline_bytes else "smaller"
    return f"{percent:,g}% {way} than that of {baseline}"

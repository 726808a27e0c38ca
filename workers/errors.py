"""The one error that stands for a user's mistake, and the means to say where it is."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the place, the value and the way out."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a file name or a key in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The way out of a misspelling: the nearest choice, or else all of them."""
    known = list(choices)
    near = get_close_matches(word.lower(), known, n=1)
    return f'did you mean "{near[0]}"?' if near else f"choose from {', '.join(known)}"

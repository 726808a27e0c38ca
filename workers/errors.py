"""The error that stands for a user's mistake, and functions that help to word an error."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from typing import Any

HEADLINE_LENGTH = 300
_GROUP_MARGIN = re.compile(r"^ *(\| ?|\+ (?=Exception Group)|\+-.*)", re.MULTILINE)
_FRAMES = re.compile(
    r"(Exception Group )?Traceback \(most recent call last\):"
    r'|^( +)(File ".*", line \d+.*(\n\2 .*)*|\[Previous line repeated.*)',
    re.MULTILINE,
)
_CHAIN = re.compile(r"^(?:The above exception was|During handling of the above).*:$", re.MULTILINE)


class InputError(ValueError):
    """Bad input. The message says where the mistake is, what was found and how to fix it."""


class UnsuitedError(InputError):
    """A variant cannot run on a task. The suite skips that combination and says why."""

    @property
    def reason(self) -> str:
        """The message, without the file names and keys that `located` put before it."""
        return self.__context__.reason if isinstance(self.__context__, UnsuitedError) else str(self)


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a file name or a key in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Suggest the choice that is nearest to a misspelt word, or else list all choices."""
    known = list(choices)
    near = get_close_matches(word.lower(), known, n=1)
    return f'did you mean "{near[0]}"?' if near else f"choose from {', '.join(known)}"


def _in_one_line(error: str) -> str:
    """Join an exception's lines, without its frames. The first line is never cut."""
    message = _FRAMES.sub("", error).strip()
    whole, room = " ".join(message.split()), max(HEADLINE_LENGTH, len(message.partition("\n")[0]))
    return whole if len(whole) <= room else f"{whole[:room]}…"


def headline(error: str | None) -> str:
    """Return one line that says what went wrong, from a message or a traceback.

    Of chained exceptions it gives the last, and then the one that began the chain.
    """
    chain = list(map(_in_one_line, _CHAIN.split(_GROUP_MARGIN.sub("", error or ""))))
    return chain[-1] if chain[0] in chain[-1] else f"{chain[-1]} (after {chain[0]})"


def require_extra(module: str, extra: str) -> Any:
    """Import a library that only some users need."""
    if not find_spec(module):
        raise InputError(f"this needs {module}; run `pip install 'qkvbench[{extra}]'`")
    return import_module(module)

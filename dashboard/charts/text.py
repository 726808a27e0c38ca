"""Measuring, shortening and wrapping the text on a chart. Widths are in pixels.

Text is only ever cut between grapheme clusters, which are what a reader sees as one character.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from itertools import accumulate, count

import regex

FONT_SIZE, SMALL, LINE_HEIGHT = 12, 11, 15
MINUS = "\N{MINUS SIGN}"
# Upper bounds on the widths of Helvetica's characters, regular or bold, in ems.
_EMS = (
    dict.fromkeys("ijlI.,'|/\\ ", 0.28)
    | dict.fromkeys("ftr()-[]{}:;!`*", 0.39)
    | dict.fromkeys("aceksvxyzJ0123456789_$#", 0.56)
    | {MINUS: 0.59}
    | dict.fromkeys("mwMW%@…", 1.02)
)


def _graphemes(text: str) -> list[str]:
    found: list[str] = regex.findall(r"\X", text)
    return found


def _ems(character: str) -> float:
    if character.isascii() or character in _EMS:
        return _EMS.get(character, 0.78 if character.isupper() or character == "&" else 0.62)
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):  # accents and joiners
        return 0
    # A font that lacks a joined emoji draws each of its parts, so they all count.
    return 1.3 if unicodedata.east_asian_width(character) in "WF" else 1.0


def text_width(text: str, font_size: float = FONT_SIZE) -> float:
    """Return an upper estimate of the width of text in the charts' font."""
    return font_size * sum(map(_ems, text))


def _how_many_fit(graphemes: Sequence[str], width: float) -> int:
    return sum(total <= width for total in accumulate(map(text_width, graphemes)))


def shortened(name: str, width: float = 200) -> str:
    """Cut the middle out of a name that is too wide, since names often differ only at the ends."""
    if text_width(name) <= width:
        return name
    graphemes, half = _graphemes(name), (width - text_width("…")) / 2
    head, tail = _how_many_fit(graphemes, half), _how_many_fit(graphemes[::-1], half)
    return "".join([*graphemes[:head], "…", *graphemes[len(graphemes) - tail :]])


def short_names(names: Iterable[str], width: float = 200) -> dict[str, str]:
    """Return a different label for each name. Names that shorten to the same text are numbered."""
    labels: dict[str, str] = {}
    for name in dict.fromkeys(names):
        numbered = (f" ({number})" if number > 1 else "" for number in count(1))
        options = (shortened(name, width - text_width(end)) + end for end in numbered)
        labels[name] = next(label for label in options if label not in labels.values())
    return labels


def wrapped(paragraph: str, width: float) -> list[str]:
    """Break a paragraph into lines at spaces, or inside a word that is longer than a line."""
    printable = regex.sub(r"[\p{Cc}\p{Cs}\uFFFE\uFFFF]", " ", paragraph)  # XML cannot hold these
    rest, lines = _graphemes(printable), []
    while rest:
        end = max(1, _how_many_fit(rest, width))
        if end < len(rest):
            end = next((n for n in range(end, 0, -1) if rest[n] == " "), end)
        lines.append("".join(rest[:end]).strip())
        rest = rest[end:]
    return lines

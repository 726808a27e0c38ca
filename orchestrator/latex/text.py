"""Escaping text for LaTeX. The result is ASCII that every engine sets without a package."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable

FONT_POINTS = 8
_SIGNS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # else a \\ before it takes it
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    '"': r'\texttt{"}',
    "−": "$-$",
    "Δ": r"$\Delta$",
    "×": r"$\times$",
    "≠": r"$\neq$",
    "±": r"$\pm$",
    "→": r"$\to$",
    "µ": r"$\mu$",
    "…": r"\dots{}",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "’": "'",
    "\xa0": "~",
    **{
        letter: f"\\{name}{{}}"
        for letter, name in zip("ßæÆœŒøØłŁ", "ss ae AE oe OE o O l L".split(), strict=True)
    },
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)

# No character of Computer Modern Roman at 8 pt is wider than this, in em. Most take 0.6.
_EMS = {
    character: ems
    for characters, ems in (
        ("il.,:;!'[]", 0.3),
        (" -()fjrstI", 0.42),
        ("0123456789acegoz", 0.535),
        ("ABCDEFGHKLNOPQRSTUVXYZw+=−<>&@", 0.84),
        ("mM%#×±≠", 0.98),
        ("W—→", 1.1),
        ("…", 1.45),
    )
    for character in characters
}
_MINUS = re.compile(r"(?:^|(?<=[\s(\[])|(?<=\de))-(?=\.?\d)")


def _character(character: str) -> str:
    if unicodedata.category(character) == "Cc":
        return " "
    if character in _SIGNS or character.isascii():
        return _SIGNS.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # the standard fonts have no such letter


def _normal(text: str) -> str:
    return _MINUS.sub("−", unicodedata.normalize("NFC", text))


def latex_text(text: str) -> str:
    """Escape text. The hyphen of a negative number becomes a minus sign."""
    escaped = "".join(map(_character, _normal(text)))
    return escaped.replace("--", "-{}-").replace("--", "-{}-")  # these would join to a dash


def is_numeric(texts: Iterable[str]) -> bool:
    return all(re.match(r"\[?[-+]?\d|$", text) for text in texts)


def _ems(character: str) -> float:
    if character in _EMS or character.isascii():
        return _EMS.get(character, 0.6)
    return 5.5 if "U+" in _character(character) else 1.1


def width(text: str) -> float:
    """Return a width, in points, that the text does not exceed in a table."""
    return FONT_POINTS * sum(map(_ems, _normal(text)))


def wrapped(text: str, points: float) -> list[str]:
    """Break a text into lines of this width: at spaces, and within a word only if that is wider."""
    lines: list[str] = []
    for word in text.split():
        if lines and width(joined := f"{lines[-1]} {word}") <= points:
            lines[-1] = joined
        else:
            sizes = range(len(word), 0, -1)
            tried = (textwrap.wrap(word, size) for size in sizes)
            lines += next((own for own in tried if max(map(width, own)) <= points), word)
    return lines


def breakable(text: str, points: float) -> str:
    """Escape text, and let TeX break each word that is wider than `points`."""
    words = (wrapped(word, points) for word in unicodedata.normalize("NFC", text).split())
    return " ".join(r"\allowbreak{}".join(map(latex_text, pieces)) for pieces in words)

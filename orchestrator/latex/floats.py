"""Tables and figures as LaTeX floats that fit one column of a two-column paper.

A table needs no package, so TeX cannot scale it. It is set at a fixed size instead, and laid out
here for the narrowest columns and the widest type in common use: ACL's, and Computer Modern.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from orchestrator.latex.text import FONT_POINTS, breakable, is_numeric, latex_text, width, wrapped
from workers.errors import InputError

COLUMN_POINTS, PAGE_POINTS = 218, 452
LEAST_GAP, USUAL_GAP = 5, 12  # between two columns, in points
LEAST_NAME_POINTS = 46
LONGEST_WORD_POINTS = 145  # in a caption, whose type is up to half as large again
MOST_LINES = 30  # of rows, which leaves room on a page for the caption and the notes
FLOATS_AT_A_TIME = 16  # LaTeX stops when a few dozen wait for a place


def key_of(text: str) -> str:
    """Return a name that can be typed as a column, and is safe in a label."""
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))


@dataclass(frozen=True)
class Column:
    head: str
    cells: Sequence[str]
    is_wrapped: bool = False
    """Whether its cells break at their spaces."""

    @property
    def points(self) -> float:
        """Its width. The head breaks at its spaces, to be no wider than the cells if it can."""
        words = (word for cell in self.cells for word in cell.split())
        return max(map(width, (*self.head.split(), *(words if self.is_wrapped else self.cells))))

    @property
    def side(self) -> str:
        return "r" if is_numeric(self.cells) else "l"

    def _stacked(self, text: str, end: str) -> str:
        lines = list(map(latex_text, wrapped(text, self.points)))
        if len(lines) < 2:
            return "".join(lines)
        body = r"\\".join(lines)
        return rf"\begin{{tabular}}[{end}]{{@{{}}{self.side}@{{}}}}{body}\end{{tabular}}"

    def latex(self) -> list[str]:
        return [self._stacked(self.head, "b"), *(self._stacked(cell, "t") for cell in self.cells)]


def _room(columns: Sequence[Column], points: float) -> float:
    return points - sum(each.points + LEAST_GAP for each in columns)


def _fitted(columns: Sequence[Column], points: float) -> Sequence[Column] | None:
    """Return the columns within this width, with as few of them wrapped as it takes."""
    fitted = list(columns)
    narrow = [Column(each.head, each.cells, True) for each in columns]
    for place in sorted(range(len(fitted)), key=lambda n: narrow[n].points - columns[n].points):
        if _room(fitted, points) < 0:
            fitted[place] = narrow[place]
    return fitted if _room(fitted, points) >= 0 else None


def _float(kind: str, *lines: str) -> str:
    place = "tp" if kind.endswith("*") else "htbp"
    return "\n".join([rf"\begin{{{kind}}}[{place}]", r"\centering", *lines, rf"\end{{{kind}}}", ""])


def _caption(text: str, label: str) -> str:
    return f"\\caption{{{breakable(text, LONGEST_WORD_POINTS)}}}\n\\label{{{label}}}"


@dataclass(frozen=True)
class Table:
    """A row for each variant, and all the columns that can be chosen for it."""

    name: str
    """What its label is made from."""
    caption: str
    variants: Sequence[str]
    columns: Mapping[str, Column]
    usual: Sequence[Sequence[str]]
    """Unless columns are chosen, it shows the first of these sets that fits, or else the last."""
    notes: Sequence[str] = ()

    def _layout(self, chosen: Sequence[str]) -> tuple[Sequence[Column], float]:
        """Return the columns, and the width that they need: a column's if possible, or a page's."""
        least = min(self._longest_name, LEAST_NAME_POINTS)
        for keys in [chosen] if self.columns.keys() & chosen else self.usual:
            wanted = [self.columns[key] for key in dict.fromkeys(keys) if key in self.columns]
            if _room(wanted, COLUMN_POINTS) >= least:
                break
        for points in (COLUMN_POINTS, PAGE_POINTS):
            if (columns := _fitted(wanted, points - least)) is not None:
                return columns, points
        raise InputError(f"{len(wanted)} columns are too wide for a page; choose fewer")

    @property
    def _longest_name(self) -> float:
        return max(map(width, ("variant", *self.variants)))

    def _parts(self, columns: Sequence[Column], room: float) -> list[list[int]]:
        """Split the rows' numbers into parts that each fit the height of a page."""
        heights = (
            max([len(wrapped(name, room)), *(len(wrapped(c.cells[n], c.points)) for c in columns)])
            for n, name in enumerate(self.variants)
        )
        parts: dict[int, list[int]] = {}
        for number, lines in enumerate(accumulate(heights)):
            parts.setdefault((lines - 1) // MOST_LINES, []).append(number)
        return list(parts.values())

    def floats(self, chosen: Sequence[str], label: str) -> Iterator[str]:
        """Yield the table, with those of the chosen columns that it has, in one or more floats."""
        columns, points = self._layout(chosen)
        room, longest = _room(columns, points), self._longest_name
        gap = min(USUAL_GAP, LEAST_GAP + max(0, room - longest) / max(1, len(columns)))
        side, start = ("l", "") if longest <= room else (f"p{{{room:.1f}pt}}", r"\raggedright ")
        names = ["variant", *(start + breakable(name, room) for name in self.variants)]
        cells = zip(names, *(each.latex() for each in columns), strict=True)
        end = r" \\" if columns else r" \tabularnewline"  # \raggedright redefines \\
        head, *rows = (" & ".join(row) + end for row in cells)
        notes, parts = (
            breakable(" ".join(self.notes), LONGEST_WORD_POINTS),
            self._parts(columns, room),
        )
        for part in parts:
            continued = rf"\caption{{Table~\ref{{{label}}}, continued.}}"
            yield _float(
                "table" if points == COLUMN_POINTS else "table*",
                _caption(self.caption, label) if part is parts[0] else continued,
                rf"\medskip\fontsize{{{FONT_POINTS}}}{{{FONT_POINTS + 3}}}\selectfont"
                rf"\setlength{{\tabcolsep}}{{{gap / 2:.1f}pt}}",
                rf"\begin{{tabular}}{{@{{}}{side}{''.join(each.side for each in columns)}@{{}}}}",
                *(r"\hline", head, r"\hline", *(rows[n] for n in part), r"\hline"),
                r"\end{tabular}",
                *(
                    [rf"\par\smallskip\raggedright {notes}\par"]
                    if notes and part is parts[-1]
                    else ()
                ),
            )


def latex_tables(tables: Sequence[Table], columns: Sequence[str] = ()) -> str:
    """Return the tables, each with a label of its own. Each column must be in at least one."""
    known = dict.fromkeys(key for table in tables for key in table.columns)
    chosen = [key for key in map(key_of, columns) if key not in ("", "variant")]
    if unknown := [key for key in chosen if key not in known]:
        raise InputError(f'no table has a column "{unknown[0]}"; choose from {", ".join(known)}')
    labels, floats = set[str](), list[str]()
    for number, table in enumerate(tables, 1):
        label = f"tab:{key_of(table.name)}"
        label += f"-{number}" if label in labels else ""
        labels.add(label)
        floats += table.floats(chosen, label)
    starts = range(0, len(floats), FLOATS_AT_A_TIME)
    return "\\clearpage\n".join("\n".join(floats[at : at + FLOATS_AT_A_TIME]) for at in starts)


def latex_figure(file: str, caption: str, label: str) -> str:
    """Return a float that shows an image at the width of a column. It needs `graphicx`."""
    image = rf"\includegraphics[width=\linewidth]{{{file}}}"
    return _float("figure", image, _caption(caption, f"fig:{label}"))

"""The forms that give each variant a row of its own: intervals or bars, and a grid of cells."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle

from dashboard.charts.axes import OFF_SCALE, Axis, Row
from dashboard.charts.canvas import Canvas
from dashboard.charts.palette import GREY
from dashboard.charts.text import FONT_SIZE, MINUS, SMALL, short_names, text_width

NAMES_SHARE = 0.36  # of a chart's width, at most


def _names(names: Sequence[str], width: float) -> tuple[dict[str, str], float]:
    """Return the label of each row, and the width of their column."""
    labels = short_names(names, min(220, NAMES_SHARE * width))
    return labels, max(map(text_width, labels.values())) + 8


def in_rows(
    rows: Sequence[Row],
    axis: Axis,
    width: float,
    levels: Mapping[str, float] | None = None,
    heading: str = "",
) -> Canvas:
    """Return a mark and an interval for each row, and a bar if the axis starts at zero.

    A row has the palette's fields, a `y`, a `tip`, and a `text` for the right edge. It may have an
    interval from `low` to `high`, a `label`, a `divider` to write above it, and `dots` to mark at
    their `x`. An outlier's `amount` is written beside it. `levels` are dashed lines, and
    `heading` stands above the texts.
    """
    canvas, levels = Canvas(width), levels or {}
    canvas.paragraph(heading, align="right")
    seeds = [seed | {"y": seed["x"]} for row in rows for seed in row.get("dots", ())]
    axis = axis.fitted([*rows, *seeds], levels.values())
    rows = [{"label": row["variant"]} | row for row in rows]
    labels, left = _names([row["label"] for row in rows], width)
    right = width - max(text_width(row["text"], SMALL) for row in rows) - 12
    sides = {axis.beyond(row["y"]) for row in (*rows, *seeds)}
    axis = axis.on(left + 2 * OFF_SCALE * (-1 in sides), right - 2 * OFF_SCALE * (1 in sides))
    for words in filter(None, levels):  # each on a line of its own, so that close ones stay apart
        left_end = min(axis.pixel(levels[words]) - 4, width - text_width(words))
        canvas.paragraph(words, left_end - 1)
    top = y = canvas.height + 2
    step = min(28, max(16, 350 // len(rows)))
    for row, shaded in zip(rows, cycle((True, False))):
        if divider := row.get("divider"):
            canvas.reference([(0, y + 9), (width - text_width(divider, SMALL) - 4, y + 9)])
            canvas.text(divider, (width, y + 9), "right")
            y += 18
        middle, y, x = y + step / 2, y + step, axis.pixel(row["y"])
        if shaded:
            canvas.add("bars", {"colour": GREY, "opacity": 0.07}, (0, y - step), (width, y))
        canvas.label(row, labels[row["label"]], (left - 8, middle), "right")
        canvas.text(row["text"].replace("-", MINUS), (width - 2, middle), "right")
        if axis.from_zero and axis.kind == "linear":
            bar = {"colour": row["colour"], "opacity": 0.45}
            canvas.add("bars", bar, (axis.start, middle - 4), (x, middle + 4))
        canvas.interval(row, axis, middle, 8 if seeds else 3)
        if (side := axis.beyond(row["y"])) and row.get("amount"):
            canvas.text(row["amount"], (x - 9 * side, middle), "right" if side > 0 else "left")
        for seed in row.get("dots", ()):
            canvas.mark(seed | {"opacity": 0.8}, (axis.pixel(seed["x"]), middle), 45)
        if seeds:
            canvas.rule((x, y - step + 1), (x, y - 1), row["colour"], weight=2)
        else:
            canvas.mark(row, (x, middle))
    for value in levels.values():
        canvas.reference([(axis.pixel(value), top), (axis.pixel(value), y)])
    canvas.across(axis, top, y)
    canvas.paragraph(axis.title, left if text_width(axis.title) < width - left else 0, "center")
    return canvas


def grid(cells: Sequence[Row], heading: str, width: float) -> Canvas:
    """Return a heat map, whose columns go on in a further block if they do not fit the width.

    Each cell has a `column`, `row`, `text`, `tip`, `colour` and a `strength` from 0 to 1. A tab in
    a column's name starts a new line.
    """
    canvas = Canvas(width)
    canvas.paragraph(heading)
    labels, left = _names([cell["row"] for cell in cells], width)
    heads = {cell["column"]: cell["column"].split("\t") for cell in cells}
    lines = [line for head in heads.values() for line in head]
    widest_head = min(130, max(text_width(line, SMALL) for line in lines))
    least = 6 + max(widest_head, *(text_width(cell["text"], SMALL) for cell in cells))
    blocks = math.ceil(len(heads) / max(1, (width - left) // least))
    across = math.ceil(len(heads) / blocks)
    step, height = min(150, (width - left) / across), 24 if len(labels) <= 12 else 19
    short = short_names(lines, (step - 2) * FONT_SIZE / SMALL)
    for first in range(0, len(heads), across):
        lefts = {name: left + step * n for n, name in enumerate([*heads][first : first + across])}
        top = canvas.height + 8 + 13 * max(len(heads[name]) for name in lefts)
        for name, x in lefts.items():
            for number, line in enumerate(reversed(heads[name])):
                canvas.text(short[line], (x + step / 2, top - 9 - 13 * number), "center")
        own = [cell for cell in cells if cell["column"] in lefts]
        present = sorted({cell["row"] for cell in own}, key=[*labels].index)
        tops = {name: top + height * n for n, name in enumerate(present)}
        for name, y in tops.items():
            canvas.label({}, labels[name], (left - 8, y + height / 2), "right")
        for cell in own:
            x, y = lefts[cell["column"]], tops[cell["row"]]
            shade = {"opacity": 0.07 + 0.5 * cell["strength"]}
            canvas.add("tiles", cell | shade, (x + 1, y + 1), (x + step - 1, y + height - 1))
            canvas.text(cell["text"].replace("-", MINUS), (x + step / 2, y + height / 2), "center")
        canvas.height = top + height * len(tops) + 2
    return canvas

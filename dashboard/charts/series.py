"""Each variant's values along an x axis, in the form that hides none of them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np

from dashboard.charts import tables
from dashboard.charts.axes import OFF_SCALE, Axis, Row
from dashboard.charts.canvas import DASHED, DOTTED, Canvas, Point
from dashboard.charts.labels import Box
from dashboard.charts.palette import BLUE, GREY, Palette
from dashboard.charts.text import LINE_HEIGHT, short_names, shortened, text_width
from orchestrator.analysis.display import listed

MOST_LINES = 9  # in one plot
FEW = 5  # with at most this many values of x, every mark must be seen, and a grid can list them
LINE_GAP, MARK_GAP = 3, 7  # the pixels within which a line or a mark hides another
PLOT_HEIGHT, PANEL_HEIGHT, LEAST_PANEL_WIDTH, PANEL_GAP = 270, 80, 80, 20


def _stretches(rows: Sequence[Row]) -> list[list[Row]]:
    """Split one variant's rows into unbroken lines. A row without a value leaves a gap."""
    ordered = sorted(rows, key=lambda row: (row.get("line", 0), row["x"]))
    parts = groupby(ordered, lambda row: (row.get("line", 0), row["y"] is None))
    return [list(part) for (_, is_gap), part in parts if not is_gap]


def _point(row: Row, x: Axis, y: Axis) -> Point:
    """Return a row's pixel. Without a value, it is at the upper edge."""
    return x.pixel(row["x"]), y.stop if row["y"] is None else y.pixel(row["y"])


def _spread(heights: Sequence[float], top: float, bottom: float) -> list[float]:
    """Return ascending heights that are a line of text apart, and near the given ones."""
    down, up, step = list(heights), list(heights), LINE_HEIGHT - 1
    for n in range(1, len(heights)):
        down[n], up[-n - 1] = max(down[n], down[n - 1] + step), min(up[-n - 1], up[-n] - step)
    return [
        min(max((one + other) / 2, top + step * n), bottom - step * (len(heights) - 1 - n))
        for n, (one, other) in enumerate(zip(down, up, strict=True))
    ]


@dataclass(frozen=True)
class Series:
    """Rows with a `variant`, `x`, `y` and `tip`, drawn as bars, lines, a grid or small panels.

    A row may have an interval from `low` to `high`, which is a `band` or else a bar. Other optional
    fields are `bare` for no mark, `hollow`, `ring`, a `sign` beside the mark, `line` to number a
    variant's several lines, and `dashed`. Only rows with a `text` of their value can form a grid.
    """

    rows: Sequence[Row]
    palette: Palette
    x: Axis
    y: Axis
    levels: Mapping[str, float] = field(default_factory=dict)
    """Dashed lines at values of y, by their labels. `limits` are at values of x."""
    limits: Mapping[str, float] = field(default_factory=dict)
    guides: Mapping[str, Sequence[Point]] = field(default_factory=dict)
    """Dashed lines through points."""
    is_categorical: bool = False
    """Whether x only numbers the names in `x.marked`, all of which must be shown."""

    @cached_property
    def _variants(self) -> dict[str, list[Row]]:
        variants = defaultdict(list)
        for row in self.rows:
            variants[row["variant"]].append(row | self.palette.of(row["variant"]))
        return variants

    def draw(self, width: float) -> Canvas:
        columns = sorted({row["x"] for row in self.rows})
        if len(columns) == 1 and len(self.rows) == len(self._variants):
            rows = [{"text": f"{row['y']:z.4g}"} | row for (row,) in self._variants.values()]
            at = f"{self.x.name.partition(' (')[0].lower()} {self.x.label(columns[0])}"
            kind = "linear" if self.y.from_zero else self.y.kind
            y = replace(self.y, name=f"{self.y.name} at {at}", kind=kind)
            return tables.in_rows(rows, y, width, self.levels)
        sides = [-0.3, len(self.x.marked) - 0.7] if self.is_categorical else []
        x = self.x.covering([*columns, *self.limits.values(), *sides])
        others = [*self.levels.values(), *(at for line in self.guides.values() for _, at in line)]
        y = self.y.fitted(self.rows, others)
        far = {row["variant"] for row in self.rows if row["y"] is not None and y.beyond(row["y"])}
        is_few = len(columns) <= FEW
        if not far and (canvas := self._lines(x, y, width, is_few)):
            return canvas
        if is_few and all("text" in row for row in self.rows):
            return self._grid(y, width)
        return self._panels(x, y, width, far)

    def _hides_any(self, x: Axis, y: Axis, is_few: bool) -> bool:
        """Return whether others cover a third of a variant's line, or a mark that must be seen."""
        along, names, heights, spans = np.linspace(x.start, x.stop, 60), [], [], []
        for name, rows in self._variants.items():
            for row in rows:
                if is_few or len(rows) == 1 or "ring" in row:
                    at, height = _point(row, x, y)
                    ends = [y.pixel(row[end], 0) for end in ("low", "high") if row.get(end)]
                    spans.append((name, Box.around((at, height), (at, height), MARK_GAP / 2)))
                    spans += [(name, Box.around((at, ends[0]), (at, ends[-1]), 1))] if ends else []
            for stretch in _stretches(rows):
                xs, ys = zip(*(_point(row, x, y) for row in stretch), strict=True)
                names.append(name)
                heights.append(np.interp(along, xs, ys, np.nan, np.nan))
        owners, lines = np.array(names), np.array(heights)
        for name, line in zip(names, heights, strict=True):
            covered = (np.abs(lines[owners != name] - line) < LINE_GAP).any(0)
            if 3 * covered.sum() > np.isfinite(line).sum():
                return True
        return any(a != b and one.overlaps(other) for a, one in spans for b, other in spans)

    def _named(self, x: Axis) -> Axis:
        """Number the categories if their names do not all fit, and list them in the title."""
        if not self.is_categorical or len(x.ticks()) == len(x.marked):
            return x
        names = ", ".join(f"{n + 1}={name}" for n, name in x.marked.items())
        return replace(x, name=f"{x.name}: {names}", marked={n: f"{n + 1}" for n in x.marked})

    def _references(self, canvas: Canvas, x: Axis, y: Axis, labelled: bool) -> None:
        lines = {
            words: [(x.pixel(a), y.pixel(b)) for a, b in at] for words, at in self.guides.items()
        } | {words: y.level(at, x) for words, at in self.levels.items()}
        for number, (words, points) in enumerate(lines.items()):
            canvas.reference(points, words if labelled else "", at_end=number % 2 == 1)
        for words, at in self.limits.items():
            canvas.reference(x.level(at, y), words if labelled else "", at_end=True)

    def _plot(self, canvas: Canvas, rows: Sequence[Row], x: Axis, y: Axis, size: float) -> None:
        """Draw one variant. A mark that would cover another variant's keeps only its tooltip."""
        taken = [(row["px"], row["py"]) for row in canvas.layers["marks"] if row["opacity"]]
        for stretch in _stretches(rows):
            first, style = stretch[0], {"dash": DASHED} if stretch[0].get("dashed") else {}
            points = [_point(row, x, y) for row in stretch]
            canvas.line(points, first["colour"], variant=first["variant"], **style)
            band = {"colour": first["colour"], "opacity": 0.16, "path": len(canvas.layers["bands"])}
            for row, (left, _) in zip(stretch, points, strict=True):
                if row.get("band"):
                    low, high = y.pixel(row["low"], 0), y.pixel(row["high"], 0)
                    canvas.add("bands", band, (left, low), (left, high))
                else:
                    canvas.interval(row, y, left, 1.5)
        for row in (row for row in rows if not row.get("bare")):
            at = _point(row, x, y)
            is_covering = any(math.dist(at, other) < MARK_GAP for other in taken)
            canvas.mark(row | {"opacity": 0} if is_covering else row, at, size)
            if row.get("ring"):
                canvas.add("rings", {"colour": row["colour"]}, at)
            if sign := row.get("sign"):
                inwards = "right" if x.share(row["x"]) > 0.5 else "left"
                height = at[1] + (12 if at[1] < y.stop + OFF_SCALE else -12)
                canvas.text(sign, (at[0], height), inwards if sign[2:] else "center")

    def _lines(self, x: Axis, y: Axis, width: float, is_few: bool) -> Canvas | None:
        """Return one plot with each line named at its end, or None if a variant would be hidden."""
        variants, has_bands = self._variants, any(row.get("band") for row in self.rows)
        if len(variants) > (2 if has_bands else MOST_LINES):
            return None
        canvas, labels = Canvas(width), short_names(variants, min(150, width / 3))
        y = y.on(6 + min(PLOT_HEIGHT, 0.62 * width), 6)
        left, right = canvas.upright_title(y), width - max(map(text_width, labels.values())) - 14
        x = self._named(x.on(left, right))
        if self._hides_any(x, y, is_few):
            return None
        canvas.upright(y, left, right)
        canvas.across(x, y.stop, y.start)
        self._references(canvas, x, y, labelled=True)
        ends = []
        for rows in variants.values():
            self._plot(canvas, rows, x, y, 50 if is_few else 34)
            last = max(rows, key=lambda row: (row["y"] is not None, row["x"]))
            ends.append((*_point(last, x, y), last))
        ends.sort(key=itemgetter(1))
        heights = _spread([height for _, height, _ in ends], y.stop, y.start)
        for (at, height, row), moved in zip(ends, heights, strict=True):
            leader = [(at + 5, height), (max(at + 5, right - 6), height), (right + 9, moved)]
            canvas.line(leader, row["colour"], weight=1, dash=DOTTED)
            canvas.label(row, labels[row["variant"]], (right + 12, moved))
        canvas.paragraph(x.title, 0, "center")
        return canvas

    def _grid(self, y: Axis, width: float) -> Canvas:
        cells = [
            row
            | {"row": row["variant"], "column": self.x.label(row["x"])}
            | {"colour": BLUE, "strength": y.share(row["y"])}
            for row in sorted(self.rows, key=itemgetter("x"))
        ]
        return tables.grid(cells, f"{y.name}, by {self.x.name[0].lower()}{self.x.name[1:]}", width)

    def _panels(self, x: Axis, y: Axis, width: float, far: set[str]) -> Canvas:
        """Return a panel for each variant. The outliers come last, on a scale of their own."""
        canvas, variants = Canvas(width), self._variants
        first = next(name for name in variants if name not in far)
        dashed = list(filter(None, [*self.guides, *self.levels, *self.limits]))
        behind = [] if "" in self.levels else _stretches(variants[first])  # "" is the baseline's
        key = f" Grey: {shortened(first)}." if behind else ""
        key += f" Dashed: {listed(dashed)}." if dashed else ""
        canvas.paragraph(f"{y.title}.{key}" if key else y.title)
        wide = self.y.fitted(self.rows, [y.low, y.high] if far else [], trim=False)
        scales = {False: y.on(PANEL_HEIGHT, 0), True: wide.on(PANEL_HEIGHT, 0)}
        left = max(scales[name in far].label_width for name in variants)
        least = max(LEAST_PANEL_WIDTH, min(max(map(text_width, variants)) - 10, 130))
        most = max(1, int((width - left) // (least + PANEL_GAP)))
        across = math.ceil(len(variants) / math.ceil(len(variants) / most))
        step = (width - left + PANEL_GAP / 2) / across
        labels = short_names(variants, step - PANEL_GAP / 2)
        x = self._named(x.on(0, step - PANEL_GAP))
        for is_far, scale in scales.items():
            names, top = [name for name in variants if (name in far) == is_far], 0.0
            if is_far and names:
                canvas.paragraph("On a wider scale:")
            for number, name in enumerate(names):
                top = top if number % across else canvas.height + LINE_HEIGHT + 8
                start = left + step * (number % across)
                own_x, own_y = x.on(start, start + x.stop), scale.on(top + PANEL_HEIGHT, top)
                canvas.label({}, labels[name], (start, top - 10))
                canvas.upright(own_y, start, own_x.stop, labelled=number % across == 0)
                canvas.across(own_x, top, own_y.start, labelled=number >= len(names) - across)
                self._references(canvas, own_x, own_y, labelled=False)
                for stretch in behind if name != first else ():
                    canvas.line((_point(row, own_x, own_y) for row in stretch), GREY, opacity=0.45)
                self._plot(canvas, variants[name], own_x, own_y, 16 if variants[name][8:] else 32)
        canvas.paragraph(x.title, 0, "center")
        return canvas

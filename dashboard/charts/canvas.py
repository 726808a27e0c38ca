"""A chart as marks at pixels, counted from the upper left, and the Vega-Lite spec that draws them.

Charts are laid out here and not by Vega, since their form depends on which marks would hide others.
Users' names appear only in the rows of the spec, where they are never read as expressions.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dashboard.charts.axes import OFF_SCALE, Axis, Row
from dashboard.charts.palette import GREY, INK
from dashboard.charts.text import FONT_SIZE, LINE_HEIGHT, SMALL, wrapped

Point = tuple[float, float]
ARROWHEAD = "M-.9,1.3L0,0L.9,1.3"  # open and pointing up, unlike any variant's shape
DASHED, DOTTED = (4, 3), (1, 2)
_STROKE = "stroke:colour strokeWidth:weight strokeDash:dash"
_TEXT = {"type": "text", "baseline": "middle"} | {
    key: {"expr": f"datum.{key}"}
    for key in ("align", "angle", "fontSize", "fontWeight", "fontStyle")
}
# From back to front: each layer's mark, and its channels beside the position and the opacity.
_LAYERS: dict[str, tuple[Row, str]] = {
    "bands": ({"type": "area", "orient": "vertical"}, "y2:py2 fill:colour detail:path"),
    "bars": ({"type": "rect"}, "x2:px2 y2:py2 fill:colour"),
    "rules": ({"type": "rule"}, f"x2:px2 y2:py2 {_STROKE}"),
    "tiles": ({"type": "rect", "cornerRadius": 2}, "x2:px2 y2:py2 fill:colour description:tip"),
    "images": ({"type": "image"}, "x2:px2 y2:py2 url:image description:tip"),
    "lines": ({"type": "line", "strokeJoin": "round"}, f"{_STROKE} detail:path order:order"),
    "arrows": ({"type": "point", "shape": ARROWHEAD, "size": 110}, "stroke:colour angle:angle"),
    "rings": ({"type": "point", "size": 240, "strokeWidth": 1}, "stroke:colour"),
    "marks": (
        {"type": "point", "strokeWidth": 1.3},
        "fill:fill stroke:outline shape:shape size:size description:tip",
    ),
    "texts": (_TEXT, "text:words"),
    "labels": (_TEXT, "text:words description:role"),
}
_NUMERIC = "x y x2 y2 opacity strokeWidth size angle order".split()


def _layer(kind: str, rows: Sequence[Row]) -> Row:
    mark, channels = _LAYERS[kind]
    fields = dict(pair.split(":") for pair in f"x:px y:py opacity:opacity {channels}".split())
    fields |= {"tooltip": "tip"} if fields.get("description") == "tip" else {}
    encoding: Row = {}
    for channel, name in fields.items():
        encoding[channel] = {"field": name}
        if channel not in ("x2", "y2"):
            encoding[channel]["type"] = "quantitative" if channel in _NUMERIC else "nominal"
        if channel not in "x2 y2 detail order url text tooltip description".split():
            encoding[channel]["scale"] = None
    if kind == "bands":
        encoding["y"]["stack"] = None
    # As JSON text, the rows reach the browser without passing through pandas.
    data = {"values": json.dumps(rows), "format": {"type": "json"}}
    return {"data": data, "mark": mark | {"aria": "description" in fields}, "encoding": encoding}


@dataclass
class Canvas:
    """A chart that grows downwards. `height` is the lower edge of what it holds so far."""

    width: float
    height: float = 0
    key: list[str] = field(default_factory=list)
    """Sentences for the caption, which say how to read the form that the chart took."""
    layers: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))

    def add(self, layer: str, row: Row, at: Point, to: Point | None = None) -> None:
        names = ("px", "py", "px2", "py2")
        pixels = {
            name: round(each, 1) for name, each in zip(names, (*at, *(to or ())), strict=False)
        }
        self.layers[layer].append({"opacity": 1} | row | pixels)

    def rule(self, at: Point, to: Point, colour: str = GREY, **style: Any) -> None:
        """Draw a straight line. `style` may hold its `weight`, `dash` and `opacity`."""
        self.add("rules", {"colour": colour, "weight": 1, "dash": (1, 0)} | style, at, to)

    def line(self, points: Iterable[Point], colour: str, **style: Any) -> None:
        row = {"colour": colour, "weight": 1.6, "dash": (1, 0), "path": len(self.layers["lines"])}
        for order, point in enumerate(points):
            self.add("lines", row | style | {"order": order}, point)

    def mark(self, row: Row, at: Point, size: float = 64) -> None:
        """Draw a row's `shape` in its `colour`, unfilled if it is `hollow`, with its `tip`."""
        paints = (row["colour"], "transparent")[:: -1 if row.get("hollow") else 1]
        self.add("marks", row | {"fill": paints[0], "outline": paints[1], "size": size}, at)

    def text(
        self, words: str, at: Point, align: str = "left", size: float = SMALL, **style: Any
    ) -> None:
        """Write text that is centred on the height of `at`."""
        font = {"fontSize": size, "fontWeight": 400, "fontStyle": "normal", "angle": 0}
        layer = "labels" if "role" in style else "texts"
        self.add(layer, {"words": words, "align": align} | font | style, at)

    def label(self, row: Row, words: str, at: Point, align: str = "left") -> None:
        """Write a variant's name, in the row's `font` and `opacity` if it has them."""
        style = row.get("font", {}) | {"opacity": max(0.65, row.get("opacity", 1))}
        self.text(words, at, align, **({"size": FONT_SIZE, "role": "label"} | style))

    def paragraph(self, words: str, left: float = 0, align: str = "left") -> None:
        """Write a title or a note below all else, between `left` and the right edge."""
        x = {"left": left, "center": (left + self.width) / 2, "right": self.width}[align]
        for line in wrapped(words, self.width - left):
            self.text(line, (x, self.height + LINE_HEIGHT / 2), align, FONT_SIZE)
            self.height += LINE_HEIGHT

    def upright_title(self, y: Axis) -> float:
        """Write an upright axis's title at the left edge, and return where the plot can start."""
        lines = wrapped(y.title, y.start - y.stop + 30)
        for number, line in enumerate(lines):
            at = LINE_HEIGHT * (number + 0.5), (y.start + y.stop) / 2
            self.text(line, at, "center", FONT_SIZE, angle=270)
        return LINE_HEIGHT * len(lines) + 2 + y.label_width

    def across(self, x: Axis, top: float, bottom: float, labelled: bool = True) -> None:
        """Draw a level axis at `bottom`, with its grid lines."""
        self.rule((x.start, bottom), (x.stop, bottom))
        for value, words in x.ticks().items():
            self.rule((x.pixel(value), top), (x.pixel(value), bottom + 3), opacity=0.2)
            if labelled:
                self.text(words, (x.label_pixel(value, words), bottom + 12), "center")
        self.height = max(self.height, bottom + (24 if labelled else 4))

    def upright(self, y: Axis, left: float, right: float, labelled: bool = True) -> None:
        self.rule((left, y.start), (left, y.stop))
        for value, words in y.ticks().items():
            self.rule((left - 3, y.pixel(value)), (right, y.pixel(value)), opacity=0.2)
            if labelled:
                self.text(words, (left - 6, y.pixel(value)), "right")

    def reference(self, points: Sequence[Point], words: str = "", at_end: bool = False) -> None:
        """Draw a dashed line, with the words above its first or its last point."""
        self.line(points, INK, weight=1, dash=DASHED, opacity=0.5)
        (x, y), align = (points[-1], "right") if at_end else (points[0], "left")
        if words:
            self.text(words, (x + (0 if at_end else 4), y - 8), align, opacity=0.75)

    def interval(self, row: Row, axis: Axis, cross: float, weight: float = 2) -> None:
        """Draw a row's interval along an axis, at the pixel `cross` of the other one.

        An arrowhead marks an end that is out of range, or stands past the mark of an outlier.
        """
        style = {"variant": row["variant"], "colour": row["colour"]}

        def point(value: float, off_scale: float) -> Point:
            along = axis.pixel(value, off_scale)
            return (cross, along) if axis.is_upright else (along, cross)

        if axis.beyond(row["y"]):
            ends, past = [row["y"]], 2 * OFF_SCALE
        elif row.get("low") is not None:
            ends, past = [row["low"], row["high"]], 0
            self.rule(point(ends[0], 0), point(ends[1], 0), weight=weight, opacity=0.45, **style)
        else:
            return
        for end in filter(axis.beyond, ends):
            angle = (0 if axis.is_upright else 90) + (0 if axis.beyond(end) > 0 else 180)
            self.add("arrows", style | {"angle": angle}, point(end, past))
            self.key.append(
                "An arrowhead points to a value, or to an interval's end, off the scale."
            )

    def spec(self) -> Row:
        layers = [_layer(kind, self.layers[kind]) for kind in _LAYERS if self.layers[kind]]
        return {"layer": layers, "width": self.width, "height": round(self.height)}

"""A chart with its title, caption and data, laid out for a page, a phone or print."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from dashboard.charts.axes import Row
from dashboard.charts.canvas import Canvas
from dashboard.charts.palette import INK
from dashboard.charts.text import FONT_SIZE, wrapped
from orchestrator.analysis.csv_text import csv_text

FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
NARROW, HALF_WIDTH, FULL_WIDTH = 340, 540, 890
PADDING = 3
POINTS_PER_PIXEL = 0.68  # in print, which makes the smallest type 7.5 points
STYLE = {
    "font": FONT,
    "view": {"stroke": None},
    "title": {"color": INK, "fontSize": FONT_SIZE, "fontWeight": "normal", "anchor": "start"},
    "text": {"color": INK},
}


@dataclass(frozen=True)
class Figure:
    title: str
    draw: Callable[[float], Canvas]
    """Lays the chart out for a width in pixels."""
    rows: Sequence[Row]
    """The data that the chart shows, at full precision."""
    about: str
    """The part of the caption that holds whichever form the chart takes."""
    notes: Sequence[str] = ()
    """The answer and warnings that a page shows around the figure. A download includes them."""
    width: float = HALF_WIDTH
    banner: str = ""
    """A warning inside the chart, which stays with it wherever it is pasted."""
    points: float | None = None
    """The width of its files, if it is laid out for print."""

    def narrow(self) -> Self:
        """Return the figure as it is laid out for a phone."""
        return replace(self, width=NARROW)

    def printed(self, points: float) -> Self:
        """Return the figure as it is laid out for print, at this width in points."""
        return replace(self, width=int(points / POINTS_PER_PIXEL) - 2 * PADDING, points=points)

    @cached_property
    def canvas(self) -> Canvas:
        return self.draw(self.width)

    @property
    def caption(self) -> str:
        return " ".join([*dict.fromkeys(self.canvas.key), self.about])

    @cached_property
    def chart_spec(self) -> Row:
        spec = {"$schema": "https://vega.github.io/schema/vega-lite/v6.json"} | self.canvas.spec()
        if lines := wrapped(self.banner, self.width):
            spec["title"] = lines if lines[1:] else lines[0]
        return spec

    def spec(self, background: str = "transparent") -> Row:
        """Return the Vega-Lite spec. The plot keeps the size that it was laid out for."""
        padding = dict.fromkeys(("left", "top", "right", "bottom"), PADDING)
        frame = {"background": background, "autosize": {"type": "pad"}, "padding": padding}
        return self.chart_spec | frame | {"config": STYLE}

    def csv(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        return csv_text(columns, ([row.get(name) for name in columns] for row in self.rows))

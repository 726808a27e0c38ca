"""A chart with its title, caption and data, and the style that all charts share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import altair as alt
from altair.utils.schemapi import disable_debug_mode

from dashboard.charts.palette import INK
from dashboard.charts.text import FONT_SIZE
from orchestrator.analysis.csv_text import csv_text

Row = dict[str, Any]
FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
_TEXT = {"labelColor": INK, "labelFont": FONT, "labelFontSize": FONT_SIZE}
_TEXT |= {"titleColor": INK, "titleFont": FONT, "titleFontSize": 13}
_TEXT |= {"labelLimit": 0, "titleLimit": 0}  # Vega must cut no text: see text.py
STYLE = {
    "font": FONT,
    "view": {"stroke": None},
    "axis": _TEXT
    | {"titleFontWeight": "normal", "titlePadding": 10, "maxExtent": 400}
    | {"gridColor": "#888", "gridOpacity": 0.18, "domainColor": "#888", "tickColor": "#888"},
    "legend": _TEXT | {"titleFontWeight": "normal"},
    "title": {"color": INK, "fontSize": 12, "fontWeight": "normal", "anchor": "end"},
    "text": {"color": INK},
    "rule": {"color": INK},
}

# Validating every part of a chart takes most of a page's time. The tests validate whole charts.
disable_debug_mode()
# Keep the data inside each layer. Streamlit passes named data through pandas, which changes types.
alt.data_transformers.consolidate_datasets = False


@dataclass(frozen=True)
class Figure:
    title: str
    chart: alt.LayerSpec
    rows: Sequence[Row]
    """The data that the chart shows, at full precision."""
    caption: str
    notes: Sequence[str] = ()
    """The answer and warnings that a page shows around the figure. A download includes them."""

    points: float | None = None
    """The width of its files, if it is laid out for print."""

    def narrow(self) -> Self:
        """Return the figure as it is laid out for a phone."""
        return self

    def printed(self, points: float) -> Self:
        """Return the figure as it is laid out for print, at this width in points."""
        return replace(self, points=points)

    @cached_property
    def chart_spec(self) -> dict[str, Any]:
        layers = self.chart.to_dict(validate=False, context={"top_level": False})
        return {"$schema": alt.SCHEMA_URL} | layers

    def spec(self, background: str = "transparent") -> dict[str, Any]:
        """Return the Vega-Lite spec. The plot keeps the size that its labels were placed for."""
        frame = {
            "background": background,
            "autosize": {"type": "pad"},
            "padding": dict.fromkeys(("left", "top", "right", "bottom"), 6),
        }
        return self.chart_spec | frame | {"config": STYLE}

    def csv(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        return csv_text(columns, ([row.get(name) for name in columns] for row in self.rows))

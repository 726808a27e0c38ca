"""The axes, marks and legends that charts are built from.

Users' names may appear only in rows, scale domains and axis titles. Vega-Lite pastes a field's
title and a sort order into expressions, where a name would be run as code.

Encoding channels are passed as objects, because Altair searches its whole schema for each string.
"""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import altair as alt

from dashboard.charts.figure import Row
from dashboard.charts.palette import Palette
from dashboard.charts.text import short_names, text_width

HALF_WIDTH, FULL_WIDTH, HEIGHT = 400, 960, 280
LEGEND_LINE = 15
ARROWHEAD = "M-.9,1.3L0,0L.9,1.3"  # open and pointing up, unlike any variant's shape
_BYTES = (
    "".join(
        f"datum.value >= {size} ? format(datum.value / {size}, '.4~r') + ' {unit}' : "
        for size, unit in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"))
    )
    + "datum.value < 0 ? '' : datum.value + ' B'"
)
COLOUR = alt.Color("colour:N", scale=None)
TIP: dict[str, Any] = {"tooltip": alt.Tooltip("tip:N"), "description": alt.Description("tip:N")}


def source(rows: Sequence[Row]) -> alt.Chart:
    """Return a chart of the rows. As JSON text they avoid Altair's row limit and deep copies."""
    return alt.Chart({"values": json.dumps(rows), "format": {"type": "json"}})


def layered(layers: Iterable[Any], width: float, height: float, **keys: Any) -> alt.LayerSpec:
    """Return the layers as one chart.

    A `LayerChart` would copy each layer, and move shared rows to where Streamlit parses them.
    """
    return alt.LayerSpec(layer=list(layers), width=width, height=height, **keys)


def bytes_axis(title: str, octaves: tuple[float, float] | None, most_ticks: int = 8) -> alt.Axis:
    """Return an axis in bytes: logarithmic between these exponents of two, or else linear."""
    if octaves is None:
        return alt.Axis(title=title, labelExpr=_BYTES, tickCount=most_ticks)
    low, high = octaves
    stride = max(1, math.ceil((high - low) / most_ticks))
    ticks = [2.0**n for n in range(math.ceil(low), math.floor(high) + 1, stride)]
    return alt.Axis(title=f"{title} (log scale)", labelExpr=_BYTES, values=ticks, labelOverlap=True)


def bytes_y(title: str, sizes: Sequence[float]) -> alt.Y:
    """Return a y axis in bytes, logarithmic unless a size is zero."""
    if min(sizes) <= 0:
        return alt.Y("y:Q", axis=bytes_axis(title, None))
    low, high = math.floor(math.log2(min(sizes)) - 0.1), math.ceil(math.log2(max(sizes)) + 0.1)
    scale = alt.Scale(type="log", domain=[2.0**low, 2.0**high], nice=False)
    return alt.Y("y:Q", scale=scale, axis=bytes_axis(title, (low, high)))


def exact_scale(low: float, high: float) -> alt.Scale:
    """Return a linear scale with exactly these ends."""
    return alt.Scale(domain=[low, high], nice=False, zero=False)


def log_ticks(values: Sequence[float], sparse_from: int) -> list[float]:
    """Return ticks at 1, 2 and 5 times the powers of ten, or with many powers at those alone."""
    powers = range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)
    steps = (1, 2, 5) if len(powers) < sparse_from else (1,)
    return [step * 10.0**n for n in powers for step in steps]


def y_axis(title: str, zero: bool = False) -> alt.Y:
    """Return a linear y axis."""
    return alt.Y(
        "y:Q", scale=alt.Scale(zero=zero, padding=0 if zero else 8), axis=plain_axis(title)
    )


def auto_log_y_axis(title: str, values: Sequence[float], zero: bool = False) -> alt.Y:
    """Return a y axis that is logarithmic if the values span more than a factor of ten."""
    if not 0 < 10 * min(values) < max(values):
        return y_axis(title, zero)
    ticks = log_ticks(values, 6)
    axis = alt.Axis(title=f"{title}, log scale", values=ticks, format=",~g", labelOverlap=True)
    return alt.Y("y:Q", scale=alt.Scale(type="log", nice=False, padding=10), axis=axis)


def plain_axis(title: str) -> alt.Axis:
    return alt.Axis(title=title, tickCount=6)


def x_axis(title: str) -> alt.X:
    """Return a linear x axis for whole numbers."""
    axis = alt.Axis(title=title, tickCount=6, tickMinStep=1, format=",d")
    return alt.X("x:Q", scale=alt.Scale(zero=False, nice=False, padding=12), axis=axis)


def log_across(title: str, ticks: Iterable[float], form: str = ",") -> alt.X:
    """Return a logarithmic x axis with these ticks."""
    axis = alt.Axis(
        title=f"{title}, log scale",
        values=sorted(set(ticks)),
        format=form,
        labelOverlap="greedy",
        labelSeparation=8,
    )
    return alt.X("x:Q", scale=alt.Scale(type="log", nice=False, padding=14), axis=axis)


def names_y(labels: Iterable[str], title: str | None = None, **scale: Any) -> alt.Y:
    """Return a y axis that lists each row's `label`, which should come from `short_names`."""
    axis = alt.Axis(title=title, ticks=False, domain=False, labelPadding=8)
    return alt.Y("label:N", scale=alt.Scale(domain=list(labels), **scale), axis=axis)


def points(chart: alt.Chart, filled: bool = True, size: int = 70, opacity: float = 1) -> alt.Chart:
    """Return a mark for each row, in its variant's colour and shape."""
    marks: alt.Chart = chart.mark_point(
        filled=filled, size=size, opacity=opacity, strokeWidth=1.6
    ).encode(color=COLOUR, shape=alt.Shape("shape:N", scale=None), **TIP)
    return marks


def legend(entries: Sequence[Row], plot_width: float) -> list[alt.Chart]:
    """Return a legend to the right of the plot, for entries with a `label`, colour and shape.

    It is drawn mark by mark, because Vega's own legend separates colours from shapes in a layered
    chart. An entry may be `hollow`.
    """
    rows = [
        entry
        | {"left": plot_width + 18, "top": LEGEND_LINE * (line + 0.5)}
        | {"fill": "transparent" if entry.get("hollow") else entry["colour"]}
        for line, entry in enumerate(entries)
    ]
    base = source(rows).encode(x=alt.X("left:Q", scale=None), y=alt.Y("top:Q", scale=None))
    symbols = base.mark_point(size=55, strokeWidth=1.2, opacity=1, aria=False).encode(
        fill=alt.Fill("fill:N", scale=None),
        stroke=alt.Stroke("colour:N", scale=None),
        shape=alt.Shape("shape:N", scale=None),
    )
    texts = base.mark_text(align="left", dx=10, fontSize=12, aria=False)
    return [symbols, texts.encode(text=alt.Text("label:N"), tooltip=alt.Tooltip("variant:N"))]


def with_legend(
    layers: Sequence[Any], rows: Sequence[Row], palette: Palette, **keys: Any
) -> alt.LayerSpec:
    """Return the layers as a chart of half width, with a legend of the rows' variants."""
    labels = short_names((row["variant"] for row in rows), 140)
    entries = [palette.of(name) | {"label": label} for name, label in labels.items()]
    height = max(HEIGHT, LEGEND_LINE * len(entries))
    return layered([*layers, *legend(entries, HALF_WIDTH)], HALF_WIDTH, height, **keys)


def intervals(
    rows: Sequence[Row], x: alt.X, y: alt.Y, along: str, ends: tuple[float, float], **style: Any
) -> list[alt.Chart]:
    """Return a bar from each row's `low` to its `high`, along the channel "x" or "y".

    A bar is cut at the `ends` of the axis, where an arrowhead shows that the interval goes on.
    """
    (low, high), upwards = ends, 90 if along == "x" else 0
    known = [row for row in rows if row["low"] is not None]
    bars = [row | {along: max(row["low"], low), "end": min(row["high"], high)} for row in known]
    arrows = [row | {along: high, "angle": upwards} for row in known if row["high"] > high]
    arrows += [row | {along: low, "angle": upwards + 180} for row in known if row["low"] < low]
    end = alt.X2("end:Q") if along == "x" else alt.Y2("end:Q")
    layers = [source(bars).mark_rule(aria=False, **style).encode(x, y, end, COLOUR)] if bars else []
    if arrows:
        heads = source(arrows).mark_point(shape=ARROWHEAD, size=150, opacity=1, aria=False)
        layers.append(heads.encode(x, y, COLOUR, alt.Angle("angle:Q", scale=None)))
    return layers


def reference(channel: str, value: float, text: str = "") -> list[alt.Chart]:
    """Return a dashed, labelled line at a value of the channel "x" or "y"."""
    along: Any = alt.X("x:Q") if channel == "x" else alt.Y("y:Q")
    at = source([{channel: value, "text": text}]).encode(along)
    rule = at.mark_rule(strokeDash=[3, 3], opacity=0.55, aria=False)
    corner: dict[str, Any] = (
        {"y": 0, "dy": -7, "angle": 90} if channel == "x" else {"x": 0, "dy": -7}
    )
    label = at.mark_text(align="left", dx=4, fontSize=11, opacity=0.75, aria=False, **corner)
    return [rule, label.encode(text=alt.Text("text:N"))] if text else [rule]


def line_chart(
    rows: Sequence[Row],
    palette: Palette,
    x: alt.X,
    y: alt.Y,
    extras: Sequence[alt.Chart] = (),
    **keys: Any,
) -> alt.LayerSpec:
    """Return a chart with a line for each variant, through the `x` and `y` of its rows.

    A row's `tip` is its tooltip. Optional fields are `hollow` for an unfilled mark, `bare` for no
    mark, `sign` for a character beside the mark, and `line` to number a variant's several lines.
    """
    rows = [row | palette.of(row["variant"]) for row in rows]
    marked = [row for row in rows if not row.get("bare")]
    plain = [{key: row.get(key) for key in ("variant", "line", "colour", "x", "y")} for row in rows]
    lines = source(plain).encode(x, y).mark_line(strokeWidth=1.6, opacity=0.85, aria=False)
    layers = [
        lines.encode(color=COLOUR, detail=[alt.Detail("variant:N"), alt.Detail("line:N")]),
        *extras,
    ]
    for hollow in (False, True):
        if own := [row for row in marked if bool(row.get("hollow")) == hollow]:
            layers.append(points(source(own).encode(x, y), filled=not hollow))
    if signed := [row for row in marked if row.get("sign")]:
        signs = source(signed).mark_text(align="left", dx=8, dy=-11, fontSize=15, aria=False)
        layers.append(signs.encode(x, y, text=alt.Text("sign:N"), color=COLOUR))
    return with_legend(layers, rows, palette, **keys)


def grid_chart(cells: Sequence[Row], x_title: str, y_title: str | None = None) -> alt.LayerSpec:
    """Return a heat map.

    Each cell has a `column`, `row`, `text`, `tip`, `colour` and a `strength` from 0 to 1. A tab in
    a column's name starts a new line.
    """
    columns = list(dict.fromkeys(cell["column"] for cell in cells))
    head_lines = [line for column in columns for line in column.split("\t")]
    readable = min(max(map(text_width, head_lines)) + 4, 130)
    step = round(max(64, readable, min(190, FULL_WIDTH // len(columns))))
    short_lines, labels = short_names(head_lines, step - 2), short_names(c["row"] for c in cells)
    heads = {name: "\t".join(short_lines[line] for line in name.split("\t")) for name in columns}
    # The heads are above the map, so that they are on the first screen. Vega hangs their further
    # lines downwards, so those need padding.
    line_height = 14
    axis = alt.Axis(
        title=x_title,
        orient="top",
        ticks=False,
        domain=False,
        labelAngle=0,
        labelLineHeight=line_height,
        labelExpr="split(datum.value, '\\t')",
        labelPadding=6 + line_height * max(column.count("\t") for column in columns),
    )
    drawn = [
        cell
        | {"head": heads[cell["column"]], "label": labels[cell["row"]]}
        | {"opacity": 0.07 + 0.53 * cell["strength"]}
        for cell in cells
    ]
    base = source(drawn).encode(
        x=alt.X("head:N", scale=alt.Scale(domain=[*heads.values()], paddingInner=0.02), axis=axis),
        y=names_y(labels.values(), y_title, paddingInner=0.08),
    )
    tiles = base.mark_rect(cornerRadius=3).encode(
        color=COLOUR, opacity=alt.Opacity("opacity:Q", scale=None), **TIP
    )
    texts = base.mark_text(fontSize=12, aria=False).encode(
        text=alt.Text("text:N"), tooltip=alt.Tooltip("tip:N")
    )
    return layered([tiles, texts], step * len(columns), 28 * len(labels))

"""The chart of quality against a cost, with intervals, labels, the Pareto front and the budget."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import altair as alt

from dashboard.charts import guessing, marks
from dashboard.charts.figure import Figure, Row
from dashboard.charts.labels import FONT_SIZE, GAP, LINE_HEIGHT, Box, Point, place_labels
from dashboard.charts.marks import FULL_WIDTH
from dashboard.charts.measure import Measure, axis_ends, far_behind
from dashboard.charts.palette import Palette
from dashboard.charts.text import short_names, text_width
from orchestrator.analysis.cost_axes import Cost
from orchestrator.analysis.display import capitalised, lost_notes
from orchestrator.analysis.published import SOURCE, Published
from orchestrator.analysis.statistics import estimate_columns
from orchestrator.analysis.tradeoff import TradeOff

DODGE = 14  # pixels between variants that have the same cost
OVER_BUDGET_OPACITY = 0.5
FADED = alt.Opacity("opacity:Q", scale=None)
FONTS: dict[str, dict[str, Any]] = {
    "plain": {"fontSize": FONT_SIZE},
    "best": {"fontSize": FONT_SIZE, "fontWeight": 700},
    "published": {"fontStyle": "italic", "fontSize": FONT_SIZE - 2},
}


@dataclass(frozen=True)
class PixelScale:
    """Converts between values and pixels. On a log scale, `low` and `high` are exponents of two."""

    low: float
    high: float
    pixels: float
    log: bool = False

    def pixel(self, value: float) -> float:
        place = math.log2(value) if self.log else value
        return (place - self.low) / (self.high - self.low) * self.pixels

    def value(self, pixel: float) -> float:
        place = self.low + pixel / self.pixels * (self.high - self.low)
        return 2**place if self.log else place

    @property
    def scale(self) -> alt.Scale:
        domain = [self.value(0), self.value(self.pixels)]
        if self.log:
            return alt.Scale(type="log", domain=domain, nice=False)
        return marks.exact_scale(*domain)


class KlScale(PixelScale):
    """KL spans many powers of ten, and the released model's is 0, so this is linear only near 0."""

    LINEAR_BELOW = 1e-4

    @classmethod
    def up_to(cls, most: float, pixels: float) -> "KlScale":
        high = math.log1p(10 ** math.ceil(math.log10(max(most / cls.LINEAR_BELOW, 1))))
        return cls(-0.05 * high, 1.05 * high, pixels)

    def pixel(self, value: float) -> float:
        return super().pixel(math.copysign(math.log1p(abs(value) / self.LINEAR_BELOW), value))

    def value(self, pixel: float) -> float:
        place = super().value(pixel)
        return math.copysign(math.expm1(abs(place)) * self.LINEAR_BELOW, place)

    @property
    def scale(self) -> alt.Scale:
        domain = [self.value(0), self.value(self.pixels)]
        return alt.Scale(type="symlog", constant=self.LINEAR_BELOW, domain=domain, nice=False)


def _cost_scale(tradeoff: TradeOff, costs: Sequence[float], label_width: float) -> PixelScale:
    """Return the x scale. It has room for labels, and for the budget unless that is far away."""
    log = tradeoff.axis.cost is Cost.CACHE and min(costs) > 0
    places = [math.log2(cost) if log else cost for cost in costs]
    least = 1.0 if log else 0.02 * max(places) or 1.0
    if tradeoff.budget:
        limit = math.log2(tradeoff.budget) if log else tradeoff.budget
        near = max(max(places) - min(places), least)
        if min(places) - near <= limit <= max(places) + near:
            places.append(limit)
    left, right = max(70, label_width + 4 * GAP), label_width + 2 * GAP
    per_pixel = max(max(places) - min(places), least) / (FULL_WIDTH - left - right)
    low = min(places) - left * per_pixel
    return PixelScale(low, low + FULL_WIDTH * per_pixel, FULL_WIDTH, log)


def _dodged(rows: Sequence[Row], scale: PixelScale, budget: float | None) -> dict[str, float]:
    """Return each variant's x in pixels, moving variants of equal cost apart.

    The first is exactly at the cost, and the others are to its left. They use at most half of the
    gap there, so that none passes another cost or the budget.
    """
    sharing = defaultdict(list)
    for row in rows:
        sharing[row["cost"]].append(row["variant"])
    stops = [scale.pixel(cost) for cost in (*sharing, *filter(None, [budget]))]
    pixels: dict[str, float] = {}
    for cost, names in sharing.items():
        exact = scale.pixel(cost)
        gap = min(exact - stop for stop in (-50, *stops) if stop < exact)
        step = min(DODGE, gap / 2 / max(1, len(names) - 1))
        pixels |= {name: exact - step * place for place, name in enumerate(names)}
    return pixels


def _rows(tradeoff: TradeOff, measure: Measure, published: Published | None) -> list[Row]:
    """Return the figure's data, with the best variant first."""
    rows = [
        {"variant": name, "cost": tradeoff.axis.values[name]}
        | estimate_columns(estimate)
        | {f"{measure.unit}s": measure.samples(result), "verdict": result.verdict}
        | {"on_front": name in tradeoff.front, "within_budget": tradeoff.fits(name)}
        | ({"published": published.changes.get(name)} if published else {})
        for name, result in tradeoff.placed.items()
        if (estimate := measure.of(result))
    ]
    return sorted(rows, key=lambda row: row["mean"], reverse=measure.metric.higher_is_better)


def _steps(front: Sequence[Point], sign: int) -> list[Point]:
    """Return the corners of the Pareto front's steps, starting from the cheapest variant."""
    ordered = sorted(front, key=lambda point: sign * point[0])
    corners = [point for (_, y), (x, then) in pairwise(ordered) for point in ((x, y), (x, then))]
    return [*ordered[:1], *corners]


def _points(tradeoff: TradeOff, measure: Measure, rows: Sequence[Row]) -> list[Row]:
    """Return a point for each of our results, followed by the published ones."""
    labels = short_names(row["variant"] for row in rows)
    ours: list[Row] = [
        row
        | {"y": row["mean"], "label": labels[row["variant"]], "hollow": False}
        | {"tip": f"{row['variant']}: {tradeoff.axis.amount(row['cost'])}; {measure.in_words(row)}"}
        | {"font": "best" if row["variant"] == tradeoff.best else "plain"}
        | {"opacity": 1.0 if row["within_budget"] else OVER_BUDGET_OPACITY}
        for row in rows
    ]
    return ours + [
        row
        | {"y": row["published"], "label": f"{row['label']} (paper)", "hollow": True}
        | {"tip": f"{row['variant']}, published: {measure.amount(row['published'])}"}
        | {"low": None, "high": None, "on_front": False, "font": "published"}
        for row in ours
        if row.get("published") is not None
    ]


def _fitted(
    points: Sequence[Row], measure: Measure, levels: Sequence[float], height: float
) -> tuple[list[Row], PixelScale]:
    """Return the points and the y scale, with those that are far behind moved to its upper edge.

    A failed conversion can have ten times the perplexity of variants that differ by a per cent.
    Accuracy and BLEU are bounded, so they are always drawn where they are.
    """
    ours = [row for row in points if not row["hollow"]]
    if measure.metric.column.startswith("kl") and min(row["y"] for row in ours) >= 0:
        return list(points), KlScale.up_to(max(row["high"] or row["y"] for row in ours), height)
    far = [] if measure.metric.higher_is_better else far_behind(ours)
    near = [row for row in points if row not in far]
    others = [*(row["y"] for row in near), *levels]
    low, high = axis_ends([row for row in ours if row not in far], others)
    margin = (high - low) * 2 * LINE_HEIGHT / height if far else 0
    edge = high + 0.2 * margin
    moved = [
        row
        | {"y": edge, "low": edge, "high": row["mean"]}
        | {"label": f"{row['label']} at {measure.amount(row['mean'])}"}
        for row in far
    ]
    return near + moved, PixelScale(low, high + margin, height)


def _label_layers(
    points: Sequence[Row],
    across: PixelScale,
    up: PixelScale,
    steps: Sequence[Point],
    x: alt.X,
    y: alt.Y,
) -> list[alt.Chart]:
    """Return a label beside each point that has room for one, and a legend of the others."""
    points = sorted(points, key=lambda row: row["font"] != "best")
    centres = [(across.pixel(row["x"]), up.pixel(row["y"])) for row in points]
    lines = [Box.around(*ends, 1) for ends in pairwise(steps)] + [
        Box.around((left, up.pixel(row["low"])), (left, up.pixel(row["high"])), 1)
        for row, (left, _) in zip(points, centres, strict=True)
        if row["low"] is not None
    ]
    plot = Box(0, across.pixels, 0, up.pixels)
    texts, variants = ([row[key] for row in points] for key in ("label", "variant"))
    placements = place_labels(texts, centres, plot, lines, variants)
    crowded, leaders, groups = [], [], defaultdict(list)
    for row, centre, at in zip(points, centres, placements, strict=True):
        if at is None:
            crowded.append(row)
            continue
        label_x, label_y = across.value(at.x), up.value(at.y)
        groups[row["font"], at.align].append(row | {"x": label_x, "y": label_y})
        if math.dist(centre, (at.x, at.y)) > 1.5 * GAP:
            leaders.append(row | {"label_x": label_x, "label_y": label_y})
    layers = [
        marks.source(rows)
        .mark_text(align=align, **FONTS[font])
        .encode(x, y, alt.Text("label:N"), FADED, alt.DescriptionValue("label"))
        for (font, align), rows in groups.items()
    ]
    if leaders:
        rules = marks.source(leaders).mark_rule(strokeWidth=0.8, opacity=0.7, aria=False)
        layers.append(rules.encode(x, y, alt.X2("label_x:Q"), alt.Y2("label_y:Q"), marks.COLOUR))
    return layers + (marks.legend(crowded, across.pixels) if crowded else [])


def _chart(
    tradeoff: TradeOff, measure: Measure, rows: Sequence[Row], palette: Palette
) -> alt.LayerSpec:
    axis, points = tradeoff.axis, _points(tradeoff, measure, rows)
    height = max(290, 21 * len(points) + LINE_HEIGHT)
    levels = guessing.nearby_levels(tradeoff.comparison, measure.paired)
    points, up = _fitted(points, measure, [*levels.values()], height)
    widest = max(text_width(row["label"], FONT_SIZE) for row in points)
    across = _cost_scale(tradeoff, [row["cost"] for row in rows], widest)
    pixels = _dodged(rows, across, tradeoff.budget)
    points = [
        row | palette.of(row["variant"]) | {"x": across.value(pixels[row["variant"]])}
        for row in points
    ]

    counted = alt.Axis(title=axis.title, format=",~r" if axis.cost.is_speed else "~s")
    octaves = (across.low, across.high) if across.log else None
    ticks = marks.bytes_axis(axis.title, octaves, 12) if axis.cost is Cost.CACHE else counted
    x = alt.X("x:Q", scale=across.scale, axis=ticks)
    marked = alt.Axis(title=measure.title, tickCount=8)
    if isinstance(up, KlScale):
        powers = [0, *(10.0**n for n in range(-4, 3))]
        marked = alt.Axis(title=f"{measure.title}, log scale", values=powers, format="~r")
    y = alt.Y("y:Q", scale=up.scale, axis=marked)

    front = [(across.pixel(row["cost"]), up.pixel(row["y"])) for row in points if row["on_front"]]
    steps = _steps(front, axis.sign)
    corners = [{"x": across.value(a), "y": up.value(b), "n": n} for n, (a, b) in enumerate(steps)]
    dashed = marks.source(corners).mark_line(color="#888", strokeDash=[6, 4], aria=False)
    layers = [dashed.encode(x, y, alt.Order("n:Q")), *guessing.lines("y", levels)]
    layers += marks.intervals(
        points, x, y, "y", (up.value(0), up.value(height)), strokeWidth=2, opacity=0.45
    )
    if tradeoff.budget and 0 <= across.pixel(tradeoff.budget) <= FULL_WIDTH:
        text = f"budget: {axis.amount(tradeoff.budget)}"
        rule, label = marks.reference("x", tradeoff.budget, text)
        layers += [rule, label.mark_text(y=0, dy=-8, fontSize=12, aria=False)]
    layers += _label_layers(points, across, up, steps, x, y)
    for hollow in (True, False):
        if own := [row for row in points if row["hollow"] == hollow]:
            layers.append(marks.points(marks.source(own), not hollow, 130).encode(x, y, FADED))
    return marks.layered(layers, FULL_WIDTH, height)


def tradeoff_figure(
    tradeoff: TradeOff,
    paired: bool,
    palette: Palette,
    data: str,
    published: Published | None = None,
) -> Figure | None:
    """Return the figure, or None with nothing to draw. Published changes need `paired`."""
    measure, axis = Measure.of_comparison(tradeoff.comparison, paired), tradeoff.axis
    published = published if measure.paired else None
    if not (rows := _rows(tradeoff, measure, published)):
        return None
    corner = f"{'Upper' if measure.metric.higher_is_better else 'Lower'} "
    corner += "right" if axis.sign < 0 else "left"
    caption = (
        f"{corner} is better. The dashed steps are the Pareto front, and variants of equal cost "
        f"are drawn side by side. Data: {data}. {tradeoff.comparison.conditions} {axis.conditions} "
        f"{measure.conditions}{guessing.in_words(tradeoff.comparison)}"
    )
    if published:
        absent = [
            f"{name} {measure.amount(change)}"
            for name, change in published.changes.items()
            if name not in tradeoff.placed
        ]
        caption += f" Hollow marks are drawn at the cost of our variant. {published.caveat}"
        caption += f" Also published: {', '.join(absent)}." if absent else ""
    caption = " ".join([caption, *lost_notes([tradeoff.comparison])])
    title = f"{capitalised(measure.metric.noun)} against {axis.cost}"
    units = {"cost_is": axis.title, "mean_is": measure.title}
    chart = _chart(tradeoff, measure, rows, palette)
    if published and published.changes.keys() & tradeoff.placed:
        chart.title = f"Hollow marks ({published.name}): published by {SOURCE}, not measured here"
    return Figure(title, chart, [row | units for row in rows], caption)

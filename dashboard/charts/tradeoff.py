"""The chart of quality against a cost, with intervals, labels, the Pareto front and the budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from dashboard.charts import guessing, tables
from dashboard.charts.axes import OFF_SCALE, Axis, Row
from dashboard.charts.canvas import Canvas, Point
from dashboard.charts.figure import FULL_WIDTH, Figure
from dashboard.charts.labels import MARK_SIZE, Box, place_labels
from dashboard.charts.measure import Measure
from dashboard.charts.palette import GREY, Palette
from dashboard.charts.text import LINE_HEIGHT, SMALL, short_names, text_width
from orchestrator.analysis.cost_axes import Cost
from orchestrator.analysis.display import capitalised, listed, lost_notes
from orchestrator.analysis.published import SOURCE, Published
from orchestrator.analysis.statistics import estimate_columns
from orchestrator.analysis.tradeoff import TradeOff

EQUAL = 1.05  # costs within this factor of one another count as equal in choosing the form
SHIFTS = sorted(range(-20, 21), key=abs)  # pixels from its cost to where a mark may stand
LEAST_WIDTH = 25  # pixels of a scatter plot for each mark
OVER_BUDGET_OPACITY = 0.5
BEST_FONT, PUBLISHED_FONT = {"fontWeight": 700}, {"fontStyle": "italic", "size": SMALL}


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
    ours: list[Row] = [
        row
        | {"y": row["mean"], "label": row["variant"], "hollow": False}
        | {"tip": f"{row['variant']}: {tradeoff.axis.amount(row['cost'])}; {measure.in_words(row)}"}
        | {"text": tradeoff.axis.amount(row["cost"]).removesuffix(f" {tradeoff.axis.cost}")}
        | {"font": BEST_FONT if row["variant"] == tradeoff.best else {}}
        | {"opacity": 1.0 if row["within_budget"] else OVER_BUDGET_OPACITY}
        for row in rows
    ]
    return ours + [
        row
        | {"y": row["published"], "label": f"{row['label']} (paper)", "hollow": True}
        | {"tip": f"{row['variant']}, published: {measure.amount(row['published'])}"}
        | {"low": None, "high": None, "on_front": False, "font": PUBLISHED_FONT}
        for row in ours
        if row.get("published") is not None
    ]


def _bar(row: Row, at: float, y: Axis) -> list[Box]:
    """Return the box of a row's interval at the pixel `at`, unless its own mark covers it."""
    low, high = (y.pixel(row["y" if row[end] is None else end]) for end in ("low", "high"))
    return [Box(at - 1.5, at + 1.5, high, low)] if low - high >= MARK_SIZE else []


@dataclass(frozen=True)
class _Chart:
    tradeoff: TradeOff
    measure: Measure
    points: Sequence[Row]

    @property
    def _levels(self) -> dict[str, float]:
        return guessing.nearby_levels(self.tradeoff.comparison, self.measure.paired)

    @property
    def _budget(self) -> str:
        return f"budget: {self.tradeoff.axis.amount(self.tradeoff.budget or 0)}"

    def draw(self, width: float) -> Canvas:
        """Return a scatter plot, unless the costs are alike or the marks too crowded to name."""
        costs = sorted(row["cost"] for row in self.points if not row["hollow"])
        distinct = 1 + sum(higher > EQUAL * lower for lower, higher in pairwise(costs))
        is_spread = distinct > 2 or distinct == len(costs) == 2
        has_room = width >= LEAST_WIDTH * len(self.points)
        return (self._scatter(width) if is_spread and has_room else None) or self._in_rows(width)

    def _in_rows(self, width: float) -> Canvas:
        axis, measure = self.tradeoff.axis, self.measure
        variants = [row["variant"] for row in self.points]
        rows = [row | {"amount": measure.amount(row["y"])} for row in self.points]
        rows.sort(key=lambda row: (axis.sign * row["cost"], variants.index(row["variant"])))
        if outside := [row for row in rows if not row["within_budget"]]:
            outside[0]["divider"] = self._budget
        levels = {"": 0.0} if measure.paired else self._levels
        canvas = tables.in_rows(rows, measure.axis, width, levels, axis.title)
        canvas.key.insert(0, f"{'Right' if measure.metric.higher_is_better else 'Left'} is better.")
        return canvas

    def _cost_axis(self) -> Axis:
        """Return the x axis, which covers the budget too unless that is far away."""
        cost, budget = self.tradeoff.axis, self.tradeoff.budget
        axis = Axis(cost.title, "auto", from_zero=cost.cost.is_speed)
        if cost.cost is Cost.CACHE:
            axis = Axis(cost.title, "log", unit="bytes")
        costs = [row["cost"] for row in self.points]
        is_near = budget and min(costs) / 2 <= budget <= 2 * max(costs)
        return axis.covering([*costs, budget] if budget and is_near else costs)

    def _centres(self, x: Axis, y: Axis) -> list[Point] | None:
        """Return each mark's pixel, or None if there is no room for all.

        A mark stands at its cost unless it, or its interval, would hide another. It never crosses
        the budget.
        """
        budget, centres, bars = self.tradeoff.budget, list[Point](), list[Box]()
        for row in self.points:
            exact, height = x.pixel(row["cost"]), y.pixel(row["y"])
            inward = self.tradeoff.axis.sign * (-1 if row["within_budget"] else 1)
            places = (
                at
                for at in (exact + shift for shift in SHIFTS)
                if x.start <= at <= x.stop and (not budget or (at - x.pixel(budget)) * inward >= 0)
                if all(math.dist((at, height), other) >= MARK_SIZE - 1 for other in centres)
                if not any(bar.overlaps(other) for bar in _bar(row, at, y) for other in bars)
            )
            if (at := next(places, None)) is None:
                return None
            centres.append((at, height))
            bars += _bar(row, at, y)
        return centres

    def _scatter(self, width: float) -> Canvas | None:
        tradeoff, measure, points, canvas = self.tradeoff, self.measure, self.points, Canvas(width)
        x, y = self._cost_axis(), measure.axis.fitted(points, self._levels.values())
        has_budget = tradeoff.budget is not None and not x.beyond(tradeoff.budget)
        top = LINE_HEIGHT + 2 if has_budget else 4
        bottom = top + min(370, max(220, 0.36 * width, 24 * len(points)))
        room = [2 * OFF_SCALE * any(y.beyond(row["y"]) == s for row in points) for s in (-1, 1)]
        y = y.on(bottom - room[0], top + room[1])
        x = x.on(canvas.upright_title(y), width - 12)
        if not (centres := self._centres(x, y)):
            return None
        placed = list(zip(points, centres, strict=True))
        moved = [row["label"] for row, at in placed if at[0] != x.pixel(row["cost"])]
        if 3 * len(moved) > len(points):
            return None
        front = [(x.pixel(row["cost"]), y.pixel(row["y"])) for row in points if row["on_front"]]
        steps = _steps(front, tradeoff.axis.sign)
        lines = [*pairwise(steps)]
        if tradeoff.budget is not None and has_budget:
            at, half = x.pixel(tradeoff.budget), text_width(self._budget, SMALL) / 2
            lines.append(((at, top), (at, bottom)))
            canvas.reference(lines[-1])
            canvas.text(self._budget, (min(max(at, half), width - half), top - 9), "center")
        for number, (words, value) in enumerate(self._levels.items()):
            canvas.reference(y.level(value, x), words, at_end=number % 2 == 1)
            lines.append(((x.start, y.pixel(value) - 14), (x.stop, y.pixel(value))))
        avoided = [Box.around(*ends, 1) for ends in lines]
        avoided += [bar for row, at in placed for bar in _bar(row, at[0], y)]
        names = short_names((row["label"] for row in points), min(200, width / 3))
        texts = [
            names[row["label"]] + (f" at {measure.amount(row['y'])}" if y.beyond(row["y"]) else "")
            for row in points
        ]
        plot = Box(x.start + 2, width, top, bottom)
        if not (placements := place_labels(texts, centres, plot, avoided)):
            return None
        canvas.upright(y, x.start, x.stop)
        canvas.across(x, top, bottom)
        canvas.paragraph(x.title, x.start, "center")
        canvas.line(steps, GREY, weight=1.2, opacity=0.6)
        corner = f"{'Upper' if measure.metric.higher_is_better else 'Lower'} "
        corner += "right" if tradeoff.axis.sign < 0 else "left"
        canvas.key.append(f"{corner} is better.")
        canvas.key += ["The grey steps are the Pareto front."] if steps[1:] else []
        for (row, centre), text, label in zip(placed, texts, placements, strict=True):
            canvas.interval(row, y, centre[0])
            canvas.mark(row, centre, 100)
            canvas.label(row, text, (label.x, label.y), label.align)
            if label.leader:
                canvas.rule(label.leader[0], label.leader[-1], row["colour"], weight=0.8)
        if moved:
            canvas.key.append(f"Moved sideways, so as not to hide another: {listed(moved)}.")
        return canvas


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
    caption = (
        f"{measure.conditions} Data: {data}. {tradeoff.comparison.conditions} {axis.conditions}"
        f"{guessing.in_words(tradeoff.comparison)}"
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
    units = {"cost_is": axis.title, "mean_is": measure.axis.name}
    points = [row | palette.of(row["variant"]) for row in _points(tradeoff, measure, rows)]
    banner = ""
    if published and published.changes.keys() & tradeoff.placed:
        banner = f"Hollow marks ({published.name}): published by {SOURCE}, not measured here"
    draw, rows = _Chart(tradeoff, measure, points).draw, [row | units for row in rows]
    return Figure(title, draw, rows, caption, width=FULL_WIDTH, banner=banner)

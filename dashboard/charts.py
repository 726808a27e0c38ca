"""Charts, as plain functions from a comparison to Altair."""

import math
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import altair as alt

from dashboard.labels import CHARACTER_WIDTH, GAP, LINE_HEIGHT, place_labels
from orchestrator.comparison import Comparison, Standing
from orchestrator.display import format_bytes, format_interval
from orchestrator.statistics import Estimate

# Okabe and Ito's colours, which colour-blind readers can tell apart. With five shapes, 30 pairs.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"]
SHAPES = ["circle", "square", "diamond", "triangle-up", "triangle-down"]
WIDTH = 900  # labels are laid out for this; a wider chart only moves them apart
AXIS_HEIGHT = 60
DODGE = 9  # pixels between variants that have the same cache


class Quality(StrEnum):
    CHANGE = "Change against the baseline"
    PERPLEXITY = "Perplexity"


@dataclass(frozen=True)
class Axis:
    """A linear map between values and pixels."""

    low: float
    high: float
    pixels: float

    def pixel(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) * self.pixels

    def value(self, pixel: float) -> float:
        return self.low + pixel / self.pixels * (self.high - self.low)


def _cache_axis(sizes: list[int], longest_name: int) -> Axis:
    """In octaves, with room on the right for the last labels."""
    low, high = math.log2(min(sizes)), math.log2(max(sizes))
    span = max(high - low, 1.0)
    room = min(WIDTH / 2, GAP + DODGE * Counter(sizes)[max(sizes)] + CHARACTER_WIDTH * longest_name)
    low -= span / 12
    return Axis(low, low + (span + span / 12) * WIDTH / (WIDTH - room - GAP), WIDTH)


def _quality_axis(estimates: list[Estimate], height: float) -> Axis:
    """It covers the intervals, but one wild interval is cut off before it flattens the means."""
    means = [each.mean for each in estimates]
    ends = means + [end for each in estimates for end in (each.low, each.high) if end is not None]
    reach = 3 * (max(means) - min(means)) or math.inf
    low, high = max(min(ends), min(means) - reach), min(max(ends), max(means) + reach)
    margin = 0.06 * (high - low) or 1.0
    return Axis(low - margin, high + margin, height)


def _rows(points: list[tuple[Standing, Estimate]], across: Axis, up: Axis) -> list[dict[str, Any]]:
    """The best variant of a size stands exactly at it, and the others just to its right."""
    sizes = Counter(standing.run.cache_bytes for standing, _ in points)
    seen: Counter[int] = Counter()
    rows, marks, labels = [], [], []
    for standing, estimate in sorted(points, key=lambda point: point[1].mean):
        run, size = standing.run, standing.run.cache_bytes
        exact, y = across.pixel(math.log2(max(1, size))), up.pixel(estimate.mean)
        marks.append((exact + DODGE * seen[size], y))
        labels.append((run.variant, exact + DODGE * (sizes[size] - 1) + GAP, y))
        seen[size] += 1
        rows.append(
            {
                "variant": run.variant,
                "x": 2 ** across.value(marks[-1][0]),
                "mean": estimate.mean,
                "low": estimate.low,
                "high": estimate.high,
                "front": standing.on_front,
                "cache": format_bytes(size),
                "interval": format_interval(estimate, ".3f") or "none",
                "verdict": standing.verdict,
                "seeds": standing.seeds,
            }
        )
    front = [mark for mark, row in zip(marks, rows, strict=True) if row["front"]]
    for row, box in zip(rows, place_labels(labels, marks, up.pixels, front), strict=True):
        row |= {"label_x": 2 ** across.value(box.left), "label_y": up.value(box.middle)}
    return rows


def _cache_encoding(across: Axis, title: str) -> alt.X:
    stride = math.ceil((across.high - across.low) / 10)
    ticks = [2**n for n in range(math.ceil(across.low), math.floor(across.high) + 1, stride)]
    names = " : ".join(f"datum.value == {tick} ? '{format_bytes(tick)}'" for tick in ticks)
    return alt.X(
        "x:Q",
        title=title,
        scale=alt.Scale(type="log", domain=[2**across.low, 2**across.high], nice=False),
        axis=alt.Axis(values=ticks, labelExpr=f"{names} : ''", grid=True),
    )


def tradeoff_chart(
    comparison: Comparison, quality: Quality, dark: bool = False
) -> alt.LayerChart | None:
    """Quality against cache, with intervals, labels and the front; None if there is no point."""
    paired = quality is Quality.CHANGE
    estimates = ((each, each.change if paired else each.quality) for each in comparison.standings)
    points = [(standing, estimate) for standing, estimate in estimates if estimate]
    if not points:
        return None
    names, setting = [each.run.variant for each in comparison.standings], comparison.setting
    height = max(380, 24 * len(points) + LINE_HEIGHT)
    across = _cache_axis([max(1, each.run.cache_bytes) for each, _ in points], max(map(len, names)))
    up = _quality_axis([estimate for _, estimate in points], height)

    title = f"Perplexity against {setting.baseline} (%)" if paired else "Test perplexity"
    x_title = f"Cache of one sequence at context {setting.context:,} (log scale)"
    x = _cache_encoding(across, x_title)
    y = alt.Y(
        "mean:Q", title=title, scale=alt.Scale(domain=[up.low, up.high], nice=False, zero=False)
    )
    base = alt.Chart(alt.InlineData(values=_rows(points, across, up))).encode(x=x, y=y)
    colour = alt.Color("variant:N", scale=alt.Scale(domain=names, range=COLOURS), legend=None)
    shape = alt.Shape("variant:N", scale=alt.Scale(domain=names, range=SHAPES), legend=None)
    tooltip = [
        alt.Tooltip("mean:Q", title=title, format=".3f"),
        "interval:N",
        "verdict:N",
        "seeds:Q",
    ]
    chart: alt.LayerChart = alt.LayerChart(
        layer=[
            base.transform_filter("datum.front").mark_line(
                interpolate="step-after", strokeDash=[5, 4], strokeWidth=1.5, color="#888"
            ),
            base.transform_filter("isValid(datum.low)")
            .mark_rule(strokeWidth=2, opacity=0.55, clip=True)
            .encode(y=alt.Y("low:Q", title=title), y2="high:Q", color=colour),
            base.mark_rule(strokeWidth=0.75, color="#888").encode(x2="label_x:Q", y2="label_y:Q"),
            base.transform_filter("datum.front").mark_point(
                size=380, strokeWidth=1.2, color="#888", aria=False
            ),
            base.mark_point(filled=True, size=120, opacity=1).encode(
                color=colour, shape=shape, tooltip=["variant:N", "cache:N", *tooltip]
            ),
            base.mark_text(
                align="left", dx=2, fontSize=13, color="#eee" if dark else "#222"
            ).encode(
                x=alt.X("label_x:Q", title=x_title),
                y=alt.Y("label_y:Q", title=title),
                text="variant:N",
            ),
        ],
        height=height + AXIS_HEIGHT,
    )
    return chart

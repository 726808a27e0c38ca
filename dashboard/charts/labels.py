"""Placing a label beside each mark of a scatter plot. Positions and sizes are in pixels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Literal, Self

from dashboard.charts.canvas import Point
from dashboard.charts.text import text_width

LABEL_HEIGHT = 14
MARK_SIZE = 11
GAP = 9  # from the centre of a mark to a label that is level with it
CLEARLY_NEARER = 4  # how much nearer a label must be to its own mark than to any other
REACH = 60  # from a mark to the farthest place for its label, across or upwards
BESIDE = 14  # a label that is farther from its mark than this has a line that leads to it
# The offsets from a mark to the near end of its label, best first. Level and to the right is best.
_OFFSETS = sorted(
    product((GAP, -GAP, 4, -4, 20, -20, 36, -36, REACH, -REACH), range(-REACH, REACH + 1, 5)),
    key=lambda offset: math.hypot(offset[0], 1.3 * offset[1]) + 4 * (offset[0] < 0),
)


@dataclass(frozen=True)
class Box:
    left: float
    right: float
    bottom: float
    top: float

    @classmethod
    def around(cls, one: Point, other: Point, margin: float) -> Self:
        (left, right), (bottom, top) = (sorted(pair) for pair in zip(one, other, strict=True))
        return cls(left - margin, right + margin, bottom - margin, top + margin)

    def overlaps(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.bottom < other.top and other.bottom < self.top

    def contains(self, other: "Box") -> bool:
        across = self.left <= other.left and other.right <= self.right
        return across and self.bottom <= other.bottom and other.top <= self.top

    def distance(self, point: Point) -> float:
        x, y = point
        return math.hypot(
            max(self.left - x, 0, x - self.right), max(self.bottom - y, 0, y - self.top)
        )


@dataclass(frozen=True)
class Placement:
    x: float
    """The end of the label that is nearer to its mark."""
    y: float
    align: Literal["left", "right"]
    """The side of the label that is at `x`."""
    box: Box
    leader: list[Point]
    """Points on the line from the mark to the label, if it needs one."""


def _candidates(text: str, mark: Point) -> Iterator[Placement]:
    width = text_width(text)
    for dx, dy in _OFFSETS:
        x, y, length = mark[0] + dx, mark[1] + dy, math.hypot(dx, dy)
        left = x if dx > 0 else x - width
        box = Box(left, left + width, y - LABEL_HEIGHT / 2, y + LABEL_HEIGHT / 2)
        steps = range(7, int(length), 4) if length > BESIDE else ()
        leader = [(mark[0] + dx * step / length, mark[1] + dy * step / length) for step in steps]
        yield Placement(x, y, "left" if dx > 0 else "right", box, leader)


def place_labels(
    texts: Sequence[str], marks: Sequence[Point], plot: Box, lines: Sequence[Box] = ()
) -> list[Placement] | None:
    """Return a place for each mark's label, or None if the marks are too crowded for that.

    A label covers no mark, label or leader. It is clearly nearer to its own mark than to any other,
    or else it has a leader and stands beside no other mark. It avoids the `lines` if it can.
    """
    taken = [Box.around(mark, mark, MARK_SIZE / 2) for mark in marks]

    def allowed(own: int) -> Iterator[Placement]:
        reach = Box.around(marks[own], marks[own], REACH + BESIDE + text_width(texts[own]))
        boxes = [box for n, box in enumerate(taken) if n != own and box.overlaps(reach)]
        others = [*marks[:own], *marks[own + 1 :]]
        for at in _candidates(texts[own], marks[own]):
            limit = BESIDE if at.leader else at.box.distance(marks[own]) + CLEARLY_NEARER
            if (
                plot.contains(at.box)
                and not any(map(at.box.overlaps, [taken[own], *boxes]))
                and all(at.box.distance(mark) >= limit for mark in others)
                and all(box.distance(point) for point in at.leader for box in boxes)
            ):
                yield at

    def cost(at: Placement) -> int:
        return bool(at.leader) + 2 * any(map(at.box.overlaps, lines))

    placed = {}
    # The marks with the most neighbours have the least choice, so they go first.
    crowding = [sum(1 / (1 + math.dist(one, other)) for other in marks) for one in marks]
    for own in sorted(range(len(marks)), key=lambda n: -crowding[n]):
        if not (best := list(islice(allowed(own), 12))):
            return None
        placed[own] = chosen = min(best, key=cost)
        taken += [chosen.box, *(Box.around(point, point, 2) for point in chosen.leader)]
    return [placed[own] for own in range(len(marks))]

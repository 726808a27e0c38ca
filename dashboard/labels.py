"""Placing direct labels clear of each other, the marks and the front's steps. Sizes are pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise

LINE_HEIGHT = 15
CHARACTER_WIDTH = 7
GAP = 14  # between a mark and its label
MARK = 12


@dataclass(frozen=True)
class Box:
    left: float
    right: float
    middle: float
    height: float = LINE_HEIGHT

    def overlaps(self, other: "Box") -> bool:
        near = abs(self.middle - other.middle) < (self.height + other.height) / 2
        return near and self.left < other.right and other.left < self.right


def place_labels(
    labels: Sequence[tuple[str, float, float]],
    marks: Sequence[tuple[float, float]],
    height: float,
    front: Sequence[tuple[float, float]] = (),
) -> list[Box]:
    """For each text, x and y: the free box that starts at x and lies nearest to y."""
    taken = [Box(x - MARK / 2, x + MARK / 2, y, MARK) for x, y in marks]
    taken += [Box(x, end, y, 2) for (x, y), (end, _) in pairwise(sorted(front))]
    placed = []
    for text, x, y in labels:
        for distance in count(0, 2):
            boxes = (Box(x, x + CHARACTER_WIDTH * len(text), y + way * distance) for way in (-1, 1))
            inside = (box for box in boxes if 0 < box.middle < height or distance > height)
            if free := next((box for box in inside if not any(map(box.overlaps, taken))), None):
                break
        assert free
        taken.append(free)
        placed.append(free)
    return placed

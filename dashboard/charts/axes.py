"""An axis: the range that it covers, the pixel of a value, and its ticks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median
from typing import Any, Literal, Self

from dashboard.charts.text import MINUS, SMALL, text_width
from orchestrator.analysis.display import format_bytes

Row = dict[str, Any]
FAR = 4  # an outlier lies beyond the others by more than this many times their range
OFF_SCALE = 14  # pixels from the end of an axis to the mark of an outlier
OVERHANG = 6  # pixels by which a label may pass the end of a level axis
LEAST_LOG = 1e-6  # below it lies the rounding of float32, which would stretch a log axis


def _number(value: float, largest: float) -> str:
    """Return a tick's label with no needless digit. `largest` chooses a suffix such as k."""
    text = f"{value:,.7f}".rstrip("0").rstrip(".") if largest < 1e15 else f"{value:.3g}"
    for size, suffix in ((1e3, "k"), (1e6, "M"), (1e9, "G"), (1e12, "T")):
        if 1e4 <= largest < 1e15 and abs(value) >= size:
            text = f"{value / size:.7g}{suffix}"
    return text.replace("-", MINUS)


@dataclass(frozen=True)
class Axis:
    """Say what an axis shows, then call `covering` or `fitted` for its range and `on` to place it.

    A "log" axis that holds zero or negative values is linear near zero. An "auto" axis is
    logarithmic if its values span more than a factor of ten.
    """

    name: str
    kind: Literal["linear", "log", "auto"] = "linear"
    from_zero: bool = False
    unit: Literal["real", "whole", "bytes"] = "real"
    marked: Mapping[float, str] = field(default_factory=dict)
    """The only values that may have a tick, with their labels."""
    negligible: float = 0
    """A range too small to be worth cutting an outlier off for."""
    linear_below: float = 0
    low: float = 0
    """`low` and `high` are places, which on a log axis are powers of ten."""
    high: float = 1
    start: float = 0
    stop: float = 1

    @classmethod
    def at(cls, name: str, values: Iterable[float], form: str = ",") -> Self:
        """Return a log axis whose ticks are among the values, such as the contexts of a timing."""
        return cls(name, "log", marked={value: format(value, form) for value in sorted(values)})

    @property
    def title(self) -> str:
        return f"{self.name}, log scale" if self.kind == "log" else self.name

    def _place(self, value: float) -> float:
        if self.kind != "log":
            return value
        if self.linear_below:
            return math.copysign(math.log10(1 + 9 * abs(value) / self.linear_below), value)
        return math.log10(value) if value > 0 else -math.inf

    def _value(self, place: float) -> float:
        if self.kind != "log":
            return place
        if self.linear_below:
            return math.copysign((10 ** min(abs(place), 300) - 1) * self.linear_below / 9, place)
        return 10 ** min(place, 300)

    def covering(self, values: Sequence[float], ends: Iterable[float] = ()) -> Self:
        """Cover the values, and the ends of their intervals unless those would squeeze them."""
        if not values:
            return self
        is_log = self.kind == "log" or (self.kind == "auto" and 0 < 10 * min(values) < max(values))
        axis = replace(self, kind="log" if is_log else "linear", linear_below=0)
        if is_log and min(values) < LEAST_LOG:
            least = max(LEAST_LOG, min((abs(each) for each in values if each), default=1))
            axis = replace(axis, linear_below=10.0 ** math.floor(math.log10(least)))
            ends = [end for end in ends if end > 0 or min(values) < 0]
        from_zero = self.from_zero and not is_log
        places = [*map(axis._place, values), *([0] if from_zero else [])]
        reach = [*places, *filter(math.isfinite, map(axis._place, ends))]
        room = 1.5 * (max(places) - min(places)) or math.inf
        low, high = max(min(reach), min(places) - room), min(max(reach), max(places) + room)
        margin = 0.06 * (high - low)
        if margin <= 1e-7 * max(1, abs(high)):
            margin = 0.35 if is_log else max(1.0, 0.01 * abs(high))
        return replace(axis, low=0 if from_zero else low - margin, high=high + margin)

    def fitted(
        self, rows: Iterable[Row], others: Iterable[float] = (), trim: bool = True
    ) -> "Axis":
        """Cover each row's `y`, `low` and `high`, and the other values, and `trim` outliers.

        An outlier is a variant that would flatten the rest, which are three or more and about two
        thirds of all. A log axis has room for everything.
        """
        variants = defaultdict(list)
        for row in (rows := [row for row in rows if row["y"] is not None]):
            variants[row["variant"]].append(row)

        def cover(own: Sequence[Row], more: Iterable[float] = ()) -> Axis:
            ends = [row[end] for row in own for end in ("low", "high") if row.get(end) is not None]
            return self.covering([*(row["y"] for row in own), *more], ends)

        if (whole := cover(rows, others := list(others))).kind == "log" or not (rows and trim):
            return whole
        middle = median(row["y"] for row in rows)
        ordered = sorted(variants.values(), key=lambda own: max(abs(r["y"] - middle) for r in own))
        for count in range(max(3, 2 * len(ordered) // 3), len(ordered)):
            near = cover(kept := [row for own in ordered[:count] for row in own])
            gap = max(max(row["y"] - near.high, near.low - row["y"]) for row in ordered[count])
            if gap > FAR * max(near.high - near.low, self.negligible):
                return cover(kept, others)
        return whole

    def on(self, start: float, stop: float) -> Self:
        """Put the low end at the pixel `start`, and the high end at `stop`."""
        return replace(self, start=start, stop=stop)

    @property
    def is_upright(self) -> bool:
        return self.start > self.stop

    def share(self, value: float) -> float:
        return min(1, max(0, (self._place(value) - self.low) / (self.high - self.low)))

    def beyond(self, value: float) -> int:
        """Return 1 for a value above the range, -1 for one below it, and otherwise 0."""
        return (self._place(value) > self.high) - (self._place(value) < self.low)

    def pixel(self, value: float, off_scale: float = OFF_SCALE) -> float:
        """Return a value's pixel, which is `off_scale` past the end if it is out of range."""
        length = self.stop - self.start
        past = self.beyond(value) * math.copysign(off_scale, length)
        return self.start + self.share(value) * length + past

    def level(self, value: float, other: "Axis") -> list[tuple[float, float]]:
        """Return the ends of the line at a value, which runs along the other axis."""
        at, ends = self.pixel(value), (other.start, other.stop)
        return [(end, at) if self.is_upright else (at, end) for end in ends]

    def _tick_choices(self) -> Iterator[Sequence[float]]:
        """Yield lists of round values, from dense to sparse."""
        for stride in range(1, len(self.marked) + 1):
            yield list(self.marked)[::stride]
        if self.marked:
            return
        low, high = self._value(self.low), self._value(self.high)
        base, steps = (2.0, (1.0, 1.5)) if self.unit == "bytes" else (10.0, (1.0, 2.0, 5.0))
        if self.kind == "log":
            first = math.floor(math.log(self.linear_below or low, base) + 1e-9)
            powers = range(first, math.ceil(math.log(max(-low, high), base)) + 1)
            for own, stride in ((steps, 1), *(((1,), stride) for stride in (1, 2, 3, 5, 10, 50))):
                sizes = [step * base**n for n in powers if n % stride == 0 for step in own]
                yield [*(-size for size in sizes[::-1]), 0, *sizes]
        power = math.floor(math.log((high - low) / 10, base))
        for size in (
            step * base**n for n in range(power, power + 5) for step in steps if step != 1.5
        ):
            if size >= (1e-7 if self.unit == "real" else 1):
                yield [n * size for n in range(math.ceil(low / size), math.floor(high / size) + 1)]

    def label(self, value: float, largest: float = 0) -> str:
        if value in self.marked:
            return self.marked[value]
        return format_bytes(value) if self.unit == "bytes" else _number(value, largest)

    def label_pixel(self, value: float, label: str) -> float:
        """Return the middle of a label under a level axis. It overhangs the ends only a little."""
        inset = text_width(label, SMALL) / 2 - OVERHANG
        return min(max(self.pixel(value), self.start + inset), self.stop - inset)

    def ticks(self) -> dict[float, str]:
        """Return the densest ticks whose labels stay apart."""
        fewest: dict[float, str] = {}
        gap = 0 if self.marked else min(max(abs(self.stop - self.start) / 10, 18), 60)

        def apart(one: tuple[float, str], other: tuple[float, str]) -> bool:
            if self.is_upright:
                return self.pixel(one[0]) - self.pixel(other[0]) >= gap
            needed = text_width(one[1] + other[1], SMALL) / 2 + 8
            return self.label_pixel(*other) - self.label_pixel(*one) >= max(gap, needed)

        for choice in self._tick_choices():
            held = [value for value in choice if not self.beyond(value)]
            largest = max(map(abs, held), default=0)
            ticks = {value: self.label(value, largest) for value in held}
            if len(ticks) > 1 and all(apart(*pair) for pair in pairwise(ticks.items())):
                return ticks
            fewest = dict([*ticks.items()][-1:]) or fewest
        return fewest

    @property
    def label_width(self) -> float:
        """The room that an upright axis needs for the labels of its ticks."""
        return 8 + max((text_width(each, SMALL) for each in self.ticks().values()), default=0)

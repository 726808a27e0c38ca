"""Estimates the elapsed time of jobs on some devices, by starting them as the driver does."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from heapq import heappop, heappush
from itertools import count


@dataclass(frozen=True, eq=False)
class Round:
    """Jobs that are alike. They are queued once all the rounds in `after` have ended."""

    jobs: int
    hours: float
    """The elapsed time of one job."""
    devices: Fraction
    """The devices that one job takes, or its share of one."""
    after: Sequence["Round"] = ()


def elapsed_hours(rounds: Sequence[Round], devices: float) -> float:
    """Jobs are queued longest first and start in that order, so a wide one holds up the rest."""
    followers = defaultdict[Round, list[Round]](list)
    for each in rounds:
        for earlier in each.after:
            followers[earlier].append(each)
    awaited = {each: len(each.after) for each in rounds}
    unfinished = {each: max(1, each.jobs) for each in rounds}
    queue, running, order = deque[Round](), list[tuple[float, int, Round]](), count()
    ready, now, busy = [each for each in rounds if not each.after], 0.0, Fraction(0)
    while ready or queue or running:
        for each in sorted(ready, key=lambda each: -each.hours):
            queue.extend([each] * each.jobs)
            if not each.jobs:  # it ends at once
                heappush(running, (now, next(order), each))
        while queue and busy + queue[0].devices <= devices:
            busy += queue[0].devices
            heappush(running, (now + queue[0].hours, next(order), queue.popleft()))
        ready, now = [], running[0][0]
        while running and running[0][0] == now:
            ended = heappop(running)[2]
            busy -= ended.devices if ended.jobs else 0
            unfinished[ended] -= 1
            for each in () if unfinished[ended] else followers[ended]:
                awaited[each] -= 1
                ready += [] if awaited[each] else [each]
    return now

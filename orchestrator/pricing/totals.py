"""Adds up a plan's prices for each kind of device: its work, its elapsed time and its cost."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from orchestrator.plan.jobs import Plan
from orchestrator.plan.runs import Training
from orchestrator.pricing.duration import training_flops
from orchestrator.pricing.prices import Price, Pricer
from orchestrator.pricing.schedule import Round, elapsed_hours
from workers.spec.jobs import Hardware

Prices = Mapping[Training, Price | None]


@dataclass(frozen=True)
class Work:
    """What a suite asks of one kind of device, if its search ends earliest or else latest."""

    left: Sequence[Round]
    timing_hours: float
    """The timings that are left. They run last, one at a time."""
    done_hours: float
    flops: float

    @property
    def hours_left(self) -> float:
        return self.timing_hours + sum(e.jobs * e.hours * e.devices for e in self.left)

    @property
    def hours(self) -> float:
        return self.done_hours + self.hours_left

    @property
    def fewest_devices(self) -> int:
        return max((math.ceil(each.devices) for each in self.left if each.jobs), default=1)

    def elapsed_hours(self, devices: float) -> float:
        return elapsed_hours(self.left, devices) + self.timing_hours


def distinct_trainings(plan: Plan, at_most: bool) -> dict[Training, int]:
    """Return the jobs that each training ends with, once for the variants that share weights."""
    same = defaultdict[object, dict[Training, int]](dict)
    for each, search in plan.searches.items():
        key = each.comparison, each.job().weights_id, each.entry.setting.unprepared_task
        same[key][each] = search.most_jobs if at_most else search.least_jobs
    return dict(max(group.items(), key=lambda each: each[1]) for group in same.values())


def work_by_device(
    plan: Plan, pricer: Pricer, prices: Prices, done: Collection[str], at_most: bool
) -> dict[Hardware, Work]:
    """`done` has the ids of the jobs that need no more training or timing."""
    rounds = defaultdict[Hardware, list[Round]](list)
    timing, spent, flops = (defaultdict[Hardware, float](float) for _ in range(3))
    by_setting = defaultdict[str, list[tuple[Training, Price]]](list)
    for training in (distinct := distinct_trainings(plan, at_most)):
        if (price := prices[training]) and price.hours:
            by_setting[training.entry.setting.place].append((training, price))
    for priced in by_setting.values():
        hardware, last, seed_rounds = priced[0][0].hardware, list[Round](), list[list[int]]()
        for training, price in priced:
            search, hours = plan.searches[training], price.hours or 0
            finished = sum(training.run(*each).job.id in done for each in search.trials)
            spent[hardware] += finished * hours * price.devices
            flops[hardware] += distinct[training] * training_flops(price.job)
            after: list[Round] = []
            for jobs in (len(search.trials) - finished, *search.tuning_rounds(at_most)):
                rounds[hardware] += (after := [Round(jobs, hours, price.devices, after)])
            last += after
            seed_rounds.append(search.seed_rounds() if at_most else [])
        # Seeds are added against the baseline, so at worst a round waits for the whole setting.
        for number in range(max(map(len, seed_rounds))):
            barrier = Round(0, 0, Fraction(0), last)
            last = [
                Round(sum(own[number : number + 1]), each.hours, each.devices, [barrier])
                for own, each in zip(seed_rounds, last, strict=True)
            ]
            rounds[hardware] += [barrier, *last]
    for job_id, each in {each.job.id: each for each in plan.timings}.items():
        if timed := pricer.timing_hours(each):
            (spent if job_id in done else timing)[each.job.hardware] += timed
    return {
        device: Work(rounds[device], timing[device], spent[device], flops[device])
        for device in dict.fromkeys([*rounds, *timing, *spent])
    }

"""The columns and the remarks in which `plan` says what a suite will cost."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from orchestrator.analysis.display import listed
from orchestrator.plan.jobs import Plan
from orchestrator.plan.runs import Training
from orchestrator.pricing.devices import known_gpu
from orchestrator.pricing.duration import GPU_UTILISATION, training_flops
from orchestrator.pricing.fit import layout_in_words
from orchestrator.pricing.memory import training_bytes
from orchestrator.pricing.prices import Price, Pricer
from workers.spec.jobs import Hardware

UNKNOWN = "unknown"
PRICE_COLUMNS = ("train_flops", "train_hours", "train_memory_bytes", "train_layout")
Prices = Mapping[Training, Price | None]


def _duration(hours: float) -> str:
    amount, unit = (hours, "hours") if hours >= 1.5 else (60 * hours, "minutes")
    if hours < 1.5 / 60:
        amount, unit = max(2, 3600 * hours), "seconds"
    return f"{float(f'{amount:.2g}'):,g} {unit}" if amount < 100 else f"{amount:,.0f} {unit}"


def price_columns(price: Price | None, jobs: int) -> dict[str, object]:
    if price is None:
        return dict.fromkeys(PRICE_COLUMNS, UNKNOWN)
    hours = UNKNOWN if price.hours is None else float(f"{jobs * price.hours:.3g}")
    job, placement = price.job, price.placement
    memory, layout = training_bytes(job, placement), layout_in_words(job, placement)
    figures = jobs * training_flops(job), hours, memory, layout
    return dict(zip(PRICE_COLUMNS, figures, strict=True))


def _assumptions(pricer: Pricer, prices: list[Price]) -> Iterator[str]:
    if measured := sum(each.is_measured for each in prices):
        yield f"{measured} of {len(prices)} rows use stored speeds of runs at their shape."
    if prices and measured == len(prices):
        return
    for (hardware, dtype), speed in pricer.speeds.items():
        if speed is None:
            yield "The GPU's speed and memory are unknown; name it with --device, such as H100."
        elif hardware.device == "cpu":
            yield (
                f"The estimate assumes {hardware.threads} idle cores, each with the "
                f"{speed.flops_per_second / 1e9:.3g} GFLOP/s in {dtype} that one has just reached."
            )
        else:
            origin = "its data sheet's" if known_gpu(hardware.name) else "the measured"
            yield (
                f"The estimate for {hardware.name} assumes at most {GPU_UTILISATION:.0%} of "
                f"{origin} {speed.flops_per_second / 1e12:,.0f} TFLOP/s in {dtype}, and no loss "
                "between ranks. Run a short suite there, and `plan` will use its speed."
            )


@dataclass
class _Total:
    """The work on one device. A search may end with the `least` or the `most` hours."""

    least: float = 0
    most: float = 0
    done: float = 0
    flops: float = 0

    def add(self, hours: float, least: int, most: int, done: int, flops: float = 0) -> None:
        self.least += hours * least
        self.most += hours * most
        self.done += hours * done
        self.flops += flops * least

    def in_words(self, device: Hardware) -> str:
        is_open = self.most > self.least
        span = _duration(self.least) + (f" to {_duration(self.most)}" if is_open else "")
        unit = f"one {device.name}" if device.device == "cuda" else "this machine"
        text = f"The whole suite takes about {span} of {unit}"
        if self.flops:
            text += f", for {'at least ' if is_open else ''}{self.flops:.2g} FLOPs of training"
        if 0 < self.done < self.least:
            left = _duration(self.least - self.done)
            text += f"; {'at least' if is_open else 'about'} {left} of that are left"
        return f"{text}."


def _totals(plan: Plan, pricer: Pricer, prices: Prices, left: set[str]) -> list[str]:
    totals = defaultdict[Hardware, _Total](_Total)
    for training, least, most in plan.distinct_trainings:
        if (price := prices[training]) and price.hours is not None:
            runs = (training.run(*each) for each in plan.searches[training].trials)
            done = sum(run.is_known and run.job.id not in left for run in runs)
            totals[training.hardware].add(price.hours, least, most, done, training_flops(price.job))
    for job_id, timing in {each.job.id: each for each in plan.timings}.items():
        if hours := pricer.timing_hours(timing):
            totals[timing.job.hardware].add(hours, 1, 1, job_id not in left)
    return [total.in_words(device) for device, total in totals.items()]


def price_remarks(plan: Plan, pricer: Pricer, prices: Prices, left: set[str]) -> list[str]:
    known = list(filter(None, prices.values()))
    total = _totals(plan, pricer, prices, left)
    omitted = {
        "rows whose size depends on data that is not prepared yet": len(known) < len(prices),
        "the scoring and conversion of released models": any(
            entry.setting.released and entry.setting.tests for entry in plan.entries
        ),
        "further test sets": any(e.setting.tests and not e.setting.released for e in plan.entries),
        "the preparation of data": not all(run.is_known for run in plan.expected_runs),
    }
    if total and (missing := [what for what, applies in omitted.items() if applies]):
        total.append(f"That leaves out {listed(missing)}.")
    sources = (training.entry.setting.source for training, price in prices.items() if price)
    if any(source and source.unknown == "sizes" for source in sources):
        total.append(
            "Until a tokenizer has been fetched, the scale's `vocab` stands in for its own."
        )
    return [*total, *_assumptions(pricer, known)]

"""The columns and the remarks in which `plan` says what a suite will cost."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

from orchestrator.analysis.display import listed
from orchestrator.plan.jobs import Plan
from orchestrator.plan.runs import Training
from orchestrator.plan.timings import PlannedTiming
from orchestrator.pricing.devices import known_gpu
from orchestrator.pricing.duration import GPU_UTILISATION
from orchestrator.pricing.memory import USABLE, decoding_bytes
from orchestrator.pricing.prices import Price, Pricer
from orchestrator.resolution.entries import Entry
from workers.spec.jobs import Hardware, TimingJob

UNKNOWN = "unknown"
PRICE_COLUMNS = ("train_flops", "train_hours", "train_memory_bytes", "train_layout")
Prices = Mapping[Training, Price | None]


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _duration(hours: float) -> str:
    amount, unit = (hours, "hours") if hours >= 1.5 else (60 * hours, "minutes")
    if hours < 1.5 / 60:
        amount, unit = max(2, 3600 * hours), "seconds"
    return f"{float(f'{amount:.2g}'):,g} {unit}" if amount < 100 else f"{amount:,.0f} {unit}"


def _layout(price: Price) -> str:
    placement = price.placement
    ranks = f"{placement.ranks} {'sharded ' * placement.shard}ranks" * (placement.ranks > 1)
    parts = f"micro-batch {placement.micro_batch_of(price.job)}", ranks
    return ", ".join(filter(None, (*parts, "recomputed" * placement.recompute)))


def price_columns(price: Price | None, jobs: int) -> dict[str, object]:
    if price is None:
        return dict.fromkeys(PRICE_COLUMNS, UNKNOWN)
    hours = UNKNOWN if price.hours is None else float(f"{jobs * price.hours:.3g}")
    figures = jobs * price.flops, hours, price.memory_bytes, _layout(price)
    return dict(zip(PRICE_COLUMNS, figures, strict=True))


def _way_to_fit(price: Price) -> str:
    placement = price.placement
    ways = {
        "drop `train.micro_batch`": placement.micro_batch_of(price.job) > 1,
        "drop `resources.recompute: false`": not placement.recompute,
        "drop `resources.shard: false`": placement.ranks > 1 and not placement.shard,
        "give each job more of the device": price.available_bytes < price.hardware.memory,
        "shard it over more GPUs with `resources.gpus`": placement.device == "cuda",
        "use a device with more memory": True,
    }
    return ", or ".join(way for way, helps in ways.items() if helps)


def _unfit_jobs(prices: Prices) -> Iterator[str]:
    for training, price in prices.items():
        if price and not price.fits:
            yield (
                f"warning: {training.entry.label}: a rank needs about "
                f"{_gigabytes(price.memory_bytes)} ({_layout(price)}), and can count on "
                f"{_gigabytes(USABLE * price.available_bytes)} of {price.hardware.name}; "
                f"{_way_to_fit(price)}"
            )


def _cell_bytes(job: TimingJob, context: int, batch: int, entry: Entry) -> int:
    return decoding_bytes(entry.model, context, batch, job.hardware.device, job.dtype)


def _unfit_cells(timing: PlannedTiming) -> Iterator[str]:
    job, hardware = timing.job, timing.job.hardware
    if job.memory:
        if hardware.memory and job.memory > USABLE * hardware.memory:
            yield (
                f"warning: at scale {timing.entries[0].setting.scale}, decode.memory is "
                f"{_gigabytes(job.memory)}, and only {_gigabytes(USABLE * hardware.memory)} of "
                f"{hardware.name} can be used; lower it"
            )
        return
    for context, batch in product(job.contexts, job.batches) if hardware.memory else ():
        needs = partial(_cell_bytes, job, context)
        if unfit := [e.variant for e in timing.entries if needs(batch, e) > hardware.memory]:
            largest = max(timing.entries, key=partial(needs, batch))
            halves = (batch >> halvings for halvings in range(1, batch.bit_length()))
            most = next((size for size in halves if needs(size, largest) <= hardware.memory), None)
            yield (
                f"warning: at scale {largest.setting.scale}, context {context:,} and batch "
                f"{batch}, {listed(unfit)} cannot be timed: that needs up to "
                f"{_gigabytes(needs(batch, largest))}, "
                f"and {hardware.name} has {_gigabytes(hardware.memory)}; "
                + (f"a batch of {most} fits" if most else "shorten the context")
            )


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
        span = _duration(self.least) + f" to {_duration(self.most)}" * is_open
        unit = f"one {device.name}" if device.device == "cuda" else "this machine"
        text = f"The whole suite takes about {span} of {unit}"
        if self.flops:
            text += f", for {'at least ' * is_open}{self.flops:.2g} FLOPs of training"
        if 0 < self.done < self.least:
            left = _duration(self.least - self.done)
            text += f"; {'at least' if is_open else 'about'} {left} of that are left"
        return f"{text}."


def _totals(plan: Plan, pricer: Pricer, prices: Prices, left: set[str]) -> list[str]:
    """Variants that need the same weights, as those of a cache format do, train them once."""
    totals, counted = defaultdict[Hardware, _Total](_Total), set()
    for training in sorted(prices, key=lambda each: bool(each.entry.model.cache)):
        if not (price := prices[training]) or price.hours is None:
            continue
        search, known = plan.searches[training], bool(training.hardware)
        weights = training.comparison, known or training.entry.setting.task, price.job.model
        if weights not in counted:
            counted.add(weights)
            done = sum(known and training.run(*each).job.id not in left for each in search.trials)
            totals[price.hardware].add(
                price.hours, search.least_jobs, search.most_jobs, done, price.flops
            )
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
        "the preparation of data": any(not each.hardware for each in prices),
    }
    if total and (missing := [what for what, applies in omitted.items() if applies]):
        total.append(f"That leaves out {listed(missing)}.")
    sources = (training.entry.setting.source for training, price in prices.items() if price)
    if any(source and source.unknown == "sizes" for source in sources):
        total.append(
            "Until a tokenizer has been fetched, the scale's `vocab` stands in for its own."
        )
    cells = [warning for timing in plan.timings for warning in _unfit_cells(timing)]
    return [*_unfit_jobs(prices), *cells, *total, *_assumptions(pricer, known)]

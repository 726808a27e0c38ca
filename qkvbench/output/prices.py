"""The columns and the remarks in which `plan` says what a suite will cost."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from orchestrator.analysis.display import listed
from orchestrator.analysis.number_format import counted
from orchestrator.plan.jobs import Plan
from orchestrator.pricing.devices import known_gpu
from orchestrator.pricing.duration import GPU_UTILISATION, training_flops
from orchestrator.pricing.fit import layout_in_words
from orchestrator.pricing.memory import training_bytes
from orchestrator.pricing.prices import Price, Pricer
from orchestrator.pricing.totals import Prices, Work, work_by_device
from workers.errors import InputError
from workers.spec.jobs import Hardware
from workers.spec.plugin import PluginSpec

UNKNOWN = "unknown"
PRICE_COLUMNS = "train_flops", "train_hours", "train_memory_bytes", "train_layout", "job_hours"


def _rounded(amount: float) -> str:
    return f"{float(f'{amount:.2g}'):,g}" if amount < 100 else f"{amount:,.0f}"


def _span(least: str, most: str) -> str:
    return least if least == most else f"{least} to {most}"


def duration(least: float, most: float | None = None) -> str:
    """Say some hours, or a range of them, in one unit."""
    factor, unit = (1, "hours") if least >= 1.5 else (60, "minutes")
    if least < 1.5 / 60:
        factor, unit = 3600, "seconds"
    return f"{_span(_rounded(factor * least), _rounded(factor * (most or least)))} {unit}"


def price_columns(price: Price | None, jobs: int) -> dict[str, object]:
    if price is None:
        return dict.fromkeys(PRICE_COLUMNS, UNKNOWN)
    job, placement = price.job, price.placement
    hours, each = (
        UNKNOWN if price.hours is None else float(f"{times * price.hours:.3g}")
        for times in (jobs * price.devices, 1)
    )
    memory, layout = training_bytes(job, placement), layout_in_words(job, placement)
    figures = jobs * training_flops(job), hours, memory, layout, each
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


@dataclass(frozen=True)
class Total:
    """A suite's price on one kind of device. A search may end with the least or the most work."""

    device: Hardware
    least: Work
    most: Work
    devices: int
    rate: float | None

    def record(self) -> dict[str, object]:
        """The elapsed time and the cost are those of the jobs that are left."""
        record: dict[str, object] = {"device": self.device.name, "devices": self.devices}
        for end, work in (("least", self.least), ("most", self.most)):
            elapsed = work.elapsed_hours(self.devices)
            record[f"device_hours_{end}"] = work.hours_left
            record[f"elapsed_hours_{end}"] = elapsed
            record[f"cost_{end}"] = self.rate and self.rate * self.devices * elapsed
        return record

    def work_in_words(self) -> str:
        least, most = self.least, self.most
        unit = f"one {self.device.name}" if self.device.device == "cuda" else "this machine"
        text = f"The whole suite takes about {duration(least.hours, most.hours)} of {unit}"
        if least.flops:
            at_least = "at least " if most.flops > least.flops else ""
            text += f", for {at_least}{least.flops:.2g} FLOPs of training"
        if least.done_hours and least.hours_left:
            text += f"; about {duration(least.hours_left, most.hours_left)} of that are left"
        return f"{text}."

    def schedule_in_words(self) -> Iterator[str]:
        ends, count = (self.least, self.most), self.devices
        elapsed = sorted(work.elapsed_hours(count) for work in ends)
        on_gpus = self.device.device == "cuda"
        where = counted(count, self.device.name if on_gpus else "such machine")
        shortest = duration(*(work.elapsed_hours(math.inf) for work in ends))
        yield (
            f"On {where}, what is left takes about {duration(*elapsed)}. "
            f"No number of them takes less than {shortest}."
        )
        if self.rate:
            rented, busy = (
                _span(*(_rounded(self.rate * each) for each in hours))
                for hours in ([count * each for each in elapsed], [e.hours_left for e in ends])
            )
            idle = "" if busy == rented else f", or {busy} if you do not pay for idle ones"
            yield f"At {self.rate:g} an hour for each, that costs about {rented}{idle}."


def totals(
    plan: Plan,
    pricer: Pricer,
    prices: Prices,
    done: Collection[str],
    devices: int | None,
    rate: float | None,
) -> list[Total]:
    """`devices` and `rate` are those of the GPUs, unless the suite needs none."""
    least, most = (work_by_device(plan, pricer, prices, done, end) for end in (False, True))
    found, needs_gpus = [], any(device.device == "cuda" for device in most)
    for device, work in most.items():
        count, own_rate = (None, None) if needs_gpus and device.device == "cpu" else (devices, rate)
        if count and count < work.fewest_devices:
            raise InputError(
                f"devices: a job takes {work.fewest_devices} GPUs, so {count} cannot run it; "
                "give more, or lower `resources.gpus`"
            )
        found.append(Total(device, least[device], work, count or work.fewest_devices, own_rate))
    return found


def price_remarks(
    plan: Plan, pricer: Pricer, prices: Prices, found: list[Total], is_asked: bool
) -> list[str]:
    """`is_asked` says whether the user gave a number of devices or a rate."""
    known, total = list(filter(None, prices.values())), []
    for each in found:
        total.append(each.work_in_words())
        if each.least.hours_left and (is_asked or each.devices > 1):
            total += each.schedule_in_words()
    omitted = {
        "rows whose size depends on data that is not prepared yet": len(known) < len(prices),
        "the scoring and conversion of released models": any(
            entry.setting.released and entry.setting.tests for entry in plan.entries
        ),
        "further test sets": any(e.setting.tests and not e.setting.released for e in plan.entries),
        "scoring in cache formats": any(each.entry.model.cache for each in prices),
        "the preparation of data": not all(run.is_known for run in plan.expected_runs),
    }
    missing = listed([what for what, applies in omitted.items() if applies])
    if missing and (total or is_asked):
        total.append(f"{'That leaves out' if total else 'There is no price for'} {missing}.")
    on_gpus = (each.entry.setting.resources for each in prices if each.hardware.device == "cuda")
    if found and any(0 < (each.gpus or 1) < 1 for each in on_gpus):
        total.append(
            "Jobs that share a GPU are priced as if they ran on it one after another, so they may "
            "end sooner and cost less."
        )
    counted_by_plugin = dict.fromkeys(
        entry.variant
        for entry in plan.entries
        if any(isinstance(mixer, PluginSpec) for mixer in entry.model.pattern)
    )
    if counted_by_plugin:
        total.append(
            f"The operations and the time of {listed([*counted_by_plugin])} rest on a plug-in's "
            "own `mixing_macs`, which nothing checks."
        )
    sources = (training.entry.setting.source for training, price in prices.items() if price)
    if any(source and source.unknown == "sizes" for source in sources):
        total.append(
            "Until a tokenizer has been fetched, the scale's `vocab` stands in for its own."
        )
    return [*total, *_assumptions(pricer, known)]

"""The costs that quality is traded against (cache, speed, parameters, MACs), and their budgets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fractions import Fraction
from typing import Self

from orchestrator.analysis.budgets import more_digits, printed_as
from orchestrator.analysis.comparison import (
    Comparison,
    VariantResult,
)
from orchestrator.analysis.display import (
    cache_columns,
    cache_notes,
    cell_row,
    format_bytes,
    format_count,
    format_speed,
    grouped_notes,
    listed,
)
from orchestrator.analysis.speed_ratio import format_ratio, speed_ratio, speed_verdict
from orchestrator.analysis.statistics import Estimate
from orchestrator.analysis.timed_cells import decode_conditions, speed_notes
from orchestrator.sizing.budget import CACHE_ELEMENT_BYTES, CacheDtype
from orchestrator.store.details import cache_layouts
from orchestrator.store.reader import DecodeResult, Reader, Run, ServingResult
from orchestrator.units import BYTE_UNITS, COUNT_UNITS, METRIC_PREFIXES, Units, read_amount
from workers.cache.formats import FORMATS
from workers.errors import InputError
from workers.spec.cache import CacheLayout
from workers.spec.method import in_formats


class Cost(StrEnum):
    CACHE = "cache"
    SPEED = "decode speed"
    SERVING = "speed at equal memory"
    PARAMETERS = "parameters"
    MACS = "MACs"

    @property
    def is_speed(self) -> bool:
        return self in (Cost.SPEED, Cost.SERVING)


_SPEED_UNITS = {
    prefix + unit: size
    for prefix, size in METRIC_PREFIXES.items()
    for unit in ("", "tok/s", "tokens/s")
}
_UNITS: dict[Cost, Units] = {
    Cost.CACHE: BYTE_UNITS,
    Cost.SPEED: _SPEED_UNITS,
    Cost.SERVING: _SPEED_UNITS,
    Cost.PARAMETERS: COUNT_UNITS,
    Cost.MACS: COUNT_UNITS,
}
EXAMPLE_BUDGETS = {
    Cost.CACHE: "2 GiB or 50%",
    Cost.SPEED: "500 or 150%",
    Cost.SERVING: "2,000 or 300%",
    Cost.PARAMETERS: "300M or 90%",
    Cost.MACS: "750G or 90%",
}


@dataclass(frozen=True)
class CostAxis:
    """One cost of every variant, with the conditions under which it was computed or measured."""

    cost: Cost
    values: Mapping[str, float]
    """Each variant's cost. A variant without one, as after running out of memory, is left out."""
    title: str
    conditions: str
    context: int
    notes: Sequence[str] = field(default_factory=list)
    ratios: Mapping[str, Estimate] = field(default_factory=dict)
    """For a measured cost, each variant's ratio to the baseline."""
    details: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """More columns for the table, each with a text for every variant."""
    more_digits: int = 0

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that turns a value into one where lower is better."""
        return -1 if self.cost.is_speed else 1

    def _write(self, value: float, more: int) -> str:
        if self.cost is Cost.CACHE:
            return format_bytes(value, more)
        if self.cost.is_speed:
            return f"{format_speed(value, more)} tok/s"
        return format_count(value, more) if value >= 1e6 else f"{value:,.{more}f}"

    def amount(self, value: float) -> str:
        """Return the value as text, with its unit."""
        noun = f" {self.cost}" if self.cost in (Cost.PARAMETERS, Cost.MACS) else ""
        return self._write(value, self.more_digits) + noun

    def budget(self, text: str, baseline: str) -> float | None:
        """Read an amount, or a percentage of the baseline's cost. Blank text means no budget.

        A variant's cost, typed as it is printed, admits that variant however it was rounded.
        """
        if not (text := text.strip()):
            return None
        whole, amount = self.values.get(baseline, 0), text.removesuffix(self.cost)
        units = {**_UNITS[self.cost], "%": Fraction(whole) / 100}
        if (budget := read_amount(amount, units)) is None:
            raise InputError(
                f"cannot read {text!r:.40} as a budget for {self.cost}; write an amount or a "
                f"share of the baseline's, such as {EXAMPLE_BUDGETS[self.cost]}"
            )
        if text.endswith("%") and baseline not in self.values:
            raise InputError(
                f"{baseline} has no {self.cost} here to take a share of; give an amount, or "
                "choose another baseline"
            )
        copied = printed_as(amount, self.values.values(), self._write, units, whole)
        return max([float(budget), *copied], key=lambda limit: self.sign * limit)

    def beside(self, budget: float) -> Self:
        """Return the axis with enough digits that no cost outside the budget reads as equal."""
        outside = [cost for cost in self.values.values() if self.sign * (cost - budget) > 0]
        more = more_digits(budget, outside, self._write, _UNITS[self.cost])
        return replace(self, more_digits=more)


def _measured_twins(
    runs: Sequence[Run], layouts: Mapping[str, CacheLayout], dtype: CacheDtype
) -> dict[str, str]:
    """Map each variant to any other that is the same model with its cache in `dtype`."""
    return {
        run.variant: twin.variant
        for twin in runs
        if twin.cache_format == dtype
        for run in runs
        if not run.cache_format and run.weights_id == twin.weights_id
        if in_formats(layouts[run.run_id].slots, dtype) == tuple(layouts[twin.run_id].slots)
    }


def decode_in_words(result: VariantResult, layout: CacheLayout, context: int) -> str:
    """Return a variant's measured speed, or else the bytes of cache that a decode step reads.

    Our timing of an engine's format says nothing about that engine, so it is never given.
    """
    cell, formats = result.speed, (FORMATS[e.format] for e in layout.slots if e.format in FORMATS)
    if not (cell and cell.tokens_per_second) or any(each.engine for each in formats):
        return f"a step reads {format_bytes(layout.read_bytes(context))} of cache (no timing)"
    figures = [f"{cell.tokens_per_second:,.1f} tok/s on our kernels at context {cell.context:,}"]
    figures += [f"{format_ratio(r)} that of {cell.baseline}" for r in [speed_ratio(cell)] if r]
    return "; ".join([", ".join(figures), *speed_notes(cell)])


def cache_axis(
    reader: Reader, comparison: Comparison, context: int | None, dtype: CacheDtype
) -> CostAxis:
    """Compute each variant's cache from its layout, by default at the context of training."""
    runs, element = [each.run for each in comparison.results], CACHE_ELEMENT_BYTES[dtype]
    context, layouts = context or comparison.setting.context, cache_layouts(reader, runs)
    twins = _measured_twins(runs, layouts, dtype)
    # Where the 8-bit cache was measured, that variant stands for it, and its twin stays at 16 bits.
    own = {r.variant: (layouts[r.run_id], 2 if r.variant in twins else element) for r in runs}
    values = {name: layout.stored_bytes(context, size) for name, (layout, size) in own.items()}
    compressed = {run.variant for run in runs if run.kept_cache_bytes < run.cache_bytes}
    kept = {n: e.kept_bytes(context, size) for n, (e, size) in own.items() if n in compressed}
    others = {
        name: cache_columns(values[name], kept.get(name, values[name]), layout.shared_bytes())
        for name, (layout, _) in own.items()
    }
    details = {c: {name: row[c] for name, row in others.items()} for c in others[runs[0].variant]}
    source = " and a source as long" if comparison.setting.source_cache_bytes else ""
    state = ", with recurrent matrices in float32" if any(run.state_bytes for run in runs) else ""
    packed = " A cache format counts its real bytes." if any(r.cache_format for r in runs) else ""
    notes = [
        f"{name} was measured in {dtype} as {twin}, so it is shown at 16 bits."
        for name, twin in twins.items()
    ]
    unmeasured = [run.variant for run in runs if not run.cache_format and run.variant not in twins]
    if element == 1 and unmeasured:
        which = f" of {listed(unmeasured)}" if len(unmeasured) < len(runs) else ""
        notes.append(
            f"Quality{which} was not measured with an 8-bit cache, and its scales are not counted. "
            f"To measure it, add a variant with `cache: {dtype}`."
        )
    speeds = {
        each.run.variant: decode_in_words(each, layouts[each.run.run_id], context)
        for each in comparison.results
        if each.run.model or any(other.speed for other in comparison.results)
    }
    return CostAxis(
        Cost.CACHE,
        values,
        f"Cache of one sequence at context {context:,} in {dtype}",
        f"Cache is computed for one sequence at context {context:,}{source}, in {dtype}{state}."
        + " ".join([packed, *cache_notes(others.values())]).rstrip(),
        context,
        notes,
        details=details | {"speed": speeds},
    )


def speed_axis(cells: Sequence[DecodeResult]) -> CostAxis:
    """Return the measured decode speeds. `cells` must share a timing round and a size."""
    first = next((cell for cell in cells if cell.device_name), cells[0])
    ratios = {cell.variant: ratio for cell in cells if (ratio := speed_ratio(cell))}
    notes = {cell.variant: speed_notes(cell) for cell in cells}
    for name, ratio in ratios.items():
        if speed_verdict(ratio) == "not distinguishable":
            notes[name].append(f"speed is not distinguishable from that of {first.baseline}")
    axis = CostAxis(
        Cost.SPEED,
        {cell.variant: cell.tokens_per_second for cell in cells if cell.tokens_per_second},
        f"Decode speed at context {first.context:,}, batch {first.batch} (tokens/s)",
        decode_conditions(first),
        first.context,
        grouped_notes(notes),
        ratios,
    )
    if not isinstance(first, ServingResult):
        return axis
    memory, shown = format_bytes(first.memory), ("sequences", "ms between tokens")
    return replace(
        axis,
        cost=Cost.SERVING,
        title=f"Total decode speed at context {first.context:,} in {memory} (tokens/s)",
        conditions=f"Each variant decodes as many sequences of {first.context:,} tokens as fit in "
        f"{memory} beside its weights, in {first.dtype} on {first.hardware}.",
        details={name: {cell.variant: cell_row(cell)[name] for cell in cells} for name in shown},
    )


def model_axis(comparison: Comparison, cost: Cost) -> CostAxis:
    """Return each variant's parameters or its MACs (multiply-adds)."""
    runs, context = [each.run for each in comparison.results], comparison.setting.context
    if cost is Cost.PARAMETERS:
        values = {run.variant: run.parameters for run in runs}
        return CostAxis(
            cost, values, "Parameters (count)", "The count includes the embeddings.", context
        )
    return CostAxis(
        cost,
        {run.variant: run.macs for run in runs},
        f"Multiply-adds of one forward pass over {context:,} tokens (MACs)",
        "MACs include the scores that a causal mask hides.",
        context,
    )

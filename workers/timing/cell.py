"""Collects the measurements of a cell, which is one model at one context and batch size."""

import statistics
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from workers.devices.hardware import is_out_of_memory
from workers.model.checks import require_passed_checks
from workers.model.costs import costs
from workers.spec.base import digest
from workers.spec.events import Ceilings, TimedCell, Timing
from workers.spec.jobs import TimingJob
from workers.spec.model import ModelSpec
from workers.timing.bench import DecodeBenchmark
from workers.timing.roofline import roofline

BURST_SECONDS, BURST_STEPS = 0.01, 20  # A burst ends at the first of these limits.
PREFILL_TURNS = 3


@dataclass
class CellTimer:
    """Each turn allocates afresh. A failure is kept as the result, and stops no other cell."""

    job: TimingJob
    spec: ModelSpec
    context: int
    batch: int
    steps: list[list[float]] = field(default_factory=list)
    prefills: list[list[float]] = field(default_factory=list)
    bursts: list[tuple[Ceilings, float]] = field(default_factory=list)
    """The ceilings that were measured beside each burst, and its median step's seconds."""
    failure: TimedCell | None = None
    prefill_error: str | None = None
    bench: DecodeBenchmark | None = None
    """The model and its cache, during a turn."""

    def begin_turn(self, turn: int) -> None:
        """Turn 0 is not timed: it compiles and measures memory."""
        with self._recording_failure():
            job = self.job
            if not self.batch:
                raise MemoryError(f"the weights and one sequence need over {job.memory:,} bytes")
            require_passed_checks(self.spec, job.hardware.device)
            self.bench = DecodeBenchmark(
                self.spec, self.context, self.batch, job.hardware.device, job.dtype
            )
            if turn == 0:
                self._measure_memory(self.bench)
            else:
                self.bench.prepare_decoding(job.plain_kernels)
                self.steps.append([])

    def time_burst(self, ceilings: Ceilings) -> None:
        if self.bench:
            with self._recording_failure():
                seconds = self._burst(self.bench)
                self.steps[-1] += seconds
                self.bursts.append((ceilings, statistics.median(seconds)))

    def end_turn(self, turn: int) -> None:
        wanted = self.job.prefill and turn <= min(self.job.turns, PREFILL_TURNS)
        if self.bench and wanted and not self.prefill_error:
            with self._recording_failure():
                self._time_prefill(self.bench, keep=turn > 0)
        self.bench = None

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.bench, key = None, (digest(self.spec), self.context, self.batch)
            if is_out_of_memory(error):
                self.failure = TimedCell(*key, "out_of_memory", error=str(error))
            else:
                self.failure = TimedCell(*key, "failed", error=traceback.format_exc())

    def _measure_memory(self, bench: DecodeBenchmark) -> None:
        extra = bench.decoding_bytes(self.job.plain_kernels)
        self.kernel, self.read_bytes = bench.decoding.kernel, bench.read_bytes
        self.weight_bytes, self.cache_bytes = bench.weight_bytes, bench.cache.measured_bytes()
        self.peak_bytes = self.weight_bytes + self.cache_bytes + extra

    def _burst(self, bench: DecodeBenchmark) -> list[float]:
        """A short first step is dropped: another model has just used the processor's cache."""
        if (first := bench.time_step()) >= BURST_SECONDS:
            return [first]
        seconds = [bench.time_step()]
        while sum(seconds) < BURST_SECONDS and len(seconds) < BURST_STEPS:
            seconds.append(bench.time_step())
        return seconds

    def _time_prefill(self, bench: DecodeBenchmark, keep: bool) -> None:
        try:
            seconds = bench.time_prefill()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.prefill_error, self.prefills = f"the prefill does not fit: {error}", []
        else:
            self.prefills += [[seconds]] if keep else []

    def result(self) -> TimedCell:
        if self.failure:
            return self.failure
        low, median, high, tail = np.percentile(list(chain(*self.steps)), [25, 50, 75, 95]).tolist()
        first_token = float(np.median(self.prefills)) if self.prefills else None
        macs = self.batch * costs(self.spec).decode_macs(self.context)
        # A fast burst has more steps, so the median of all steps would not match the ceilings'.
        fraction, bound = statistics.median_low(
            roofline(ceilings, self.read_bytes, macs, seconds) for ceilings, seconds in self.bursts
        )
        timing = Timing(
            kernel=self.kernel,
            tokens_per_second=self.batch / median,
            spread=(high - low) / median,
            step_seconds_p50=median,
            step_seconds_p95=tail,
            prefill_tokens_per_second=first_token and self.batch * self.context / first_token,
            first_token_seconds=first_token,
            cache_bytes=self.cache_bytes,
            weight_bytes=self.weight_bytes,
            peak_bytes=self.peak_bytes,
            read_bytes=self.read_bytes,
            roofline_fraction=fraction,
            bound=bound,
            samples={"step": self.steps, "prefill": self.prefills},
        )
        key = digest(self.spec), self.context, self.batch
        return TimedCell(*key, "done", timing, self.prefill_error)

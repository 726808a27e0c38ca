"""The timing jobs of a suite."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.plan.hardware import HardwareProbe, choose_dtype
from orchestrator.resolution.entries import Entry
from orchestrator.suite.settings import DecodeSettings, Suite
from workers.errors import located
from workers.spec.base import digest
from workers.spec.jobs import TimingJob
from workers.spec.resources import Resources


@dataclass(frozen=True)
class PlannedTiming:
    """One timing job, in which the entries' models take turns."""

    entries: list[Entry]
    job: TimingJob
    resources: Resources


def plan_timings(
    entries: list[Entry], suite: Suite, probe_hardware: HardwareProbe
) -> Iterator[PlannedTiming]:
    """Yield the timings of our own decoders. Those of one scale and one vocabulary take turns."""
    decoders: dict[tuple[str, int], dict[str, Entry]] = {}
    for entry in entries:
        setting = entry.setting
        is_unknown = setting.source and setting.source.unknown == "sizes"
        if not (entry.model.ends or entry.model.hosted or is_unknown):
            decoders.setdefault((setting.scale, setting.shape.vocab), {})[entry.variant] = entry
    for (scale, _), same in decoders.items():
        if decode := suite.decode_settings(scale):
            yield from _rounds(list(same.values()), decode, suite, probe_hardware)


def _rounds(
    entries: list[Entry], decode: DecodeSettings, suite: Suite, probe_hardware: HardwareProbe
) -> list[PlannedTiming]:
    """Return the round at the suite's batch sizes, and one for each amount of memory."""
    scale = entries[0].setting.scale
    with located(f"scales.{scale}: resources"):
        asked = suite.resources_of(scale)
        one_device = {"cpus": None, "gpus": asked.gpus and 1, "ranks": None}
        hardware = probe_hardware(resources := asked.replace(**one_device))
    # Sorted, so that reordering a suite's lists gives the same job.
    job = TimingJob(
        models=tuple(sorted({entry.model for entry in entries}, key=digest)),
        contexts=tuple(sorted(decode.contexts)),
        batches=tuple(sorted(decode.batches)),
        hardware=hardware,
        dtype=choose_dtype(decode.precision, hardware.device),
        turns=decode.turns,
        within=decode.within,
        max_turns=decode.max_turns or 3 * decode.turns,
        prefill=decode.prefill,
        plain_kernels=decode.kernels == "plain",
    )
    serving = (
        job.replace(memory=memory, batches=(decode.max_batch,), prefill=False)
        for memory in decode.memory_bytes
    )
    return [PlannedTiming(entries, each, resources) for each in (job, *serving)]

"""Builds the models, trainers and timing jobs of the benchmarks, in the same way as a suite."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from statistics import median
from typing import Any, TypeVar

import torch

from orchestrator.suite.settings import Scale
from qkvbench.output.formats import Format, print_records
from workers.data.corpus import language_source
from workers.data.files import BUILTIN
from workers.data.inputs import Inputs
from workers.data.source import Request, Source
from workers.devices.hardware import clock, probe
from workers.run import run_job
from workers.spec.base import DeviceKind, Dtype, digest
from workers.spec.data import BYTES_VOCAB, LanguageData
from workers.spec.events import Ceilings, Finished, TimedCell, Timing
from workers.spec.jobs import Holdout, Placement, TimingJob, TrainJob
from workers.spec.model import ModelSpec
from workers.spec.recipe import Recipe
from workers.spec.settings import LanguageSettings
from workers.spec.variants import Catalogue
from workers.training.trainer import Trainer

MEDIUM = Scale(layers=8, width=512, heads=8, ffn=1408, vocab=8192, context=2048)
SMOLLM2 = Scale(layers=30, width=576, heads=9, ffn=1536, vocab=49152, context=2048)
TINY = Scale(layers=2, width=64, heads=4, context=128)
PAPER = Scale.parse("paper-300m")
DTYPES: dict[DeviceKind, Dtype] = {"cpu": "float32", "cuda": "bfloat16"}

Key = TypeVar("Key")


def model(variant: object, scale: Scale) -> ModelSpec:
    """Return the model of a variant, which is a name or a mapping that needs no `name`."""
    entry = {"name": "variant"} | variant if isinstance(variant, dict) else variant
    return Catalogue().resolve(entry, scale.shape(BYTES_VOCAB)).model


@cache
def corpus() -> Source:
    return language_source(
        LanguageSettings(corpus=BUILTIN, holdout=Holdout(max_bytes=131_072)), Request()
    )


def train_job(
    spec: ModelSpec, batch: int, steps: int = 400, lr: float = 1e-3, device: DeviceKind = "cpu"
) -> TrainJob:
    recipe = Recipe(steps=steps, batch=batch, warmup=steps // 20, dtype=DTYPES[device])
    data = corpus().data
    assert isinstance(data, LanguageData)
    return TrainJob(model=spec, data=data, recipe=recipe, lr=lr, seed=0)


def trainer(job: TrainJob) -> Trainer:
    return Trainer(job, Placement(threads=torch.get_num_threads()), corpus().arrays)


def interleaved(contenders: Mapping[Key, Callable[[], object]], turns: int) -> dict[Key, float]:
    """Return each contender's median seconds. They take turns, and the first is a warm-up."""
    seconds = defaultdict(list)
    for _ in range(turns + 1):
        for key, work in contenders.items():
            start = clock("cpu")
            work()
            seconds[key].append(clock("cpu") - start)
    return {key: median(values[1:]) for key, values in seconds.items()}


def timing_round(
    models: Mapping[str, ModelSpec],
    contexts: Sequence[int],
    batches: Sequence[int],
    device: DeviceKind = "cpu",
    turns: int = 5,
    dtype: Dtype | None = None,
    **settings: Any,
) -> dict[tuple[str, int, int], Timing]:
    """Run a timing job with any further settings. Return timings by name, context and batch."""
    hardware = probe(device, torch.get_num_threads())
    job = TimingJob(
        models=tuple(models.values()),
        contexts=tuple(contexts),
        batches=tuple(batches),
        hardware=hardware,
        turns=turns,
        prefill=False,
        dtype=dtype or DTYPES[device],
        **settings,
    )
    names, timings = {digest(spec): name for name, spec in models.items()}, {}
    for event in run_job(job, Placement(device=device, threads=hardware.threads), Inputs()):
        if isinstance(event, Ceilings):
            show_ceilings(hardware.name, event)
        elif isinstance(event, TimedCell) and event.timing:
            timings[names[event.model_id], event.context, event.batch] = event.timing
        elif isinstance(event, TimedCell | Finished) and event.status != "done":
            raise RuntimeError(event.error)
    return timings


def show_ceilings(name: str, ceilings: Ceilings) -> None:
    bandwidth, flops = ceilings.bytes_per_second / 1e9, ceilings.flops_per_second / 1e9
    print(f"{name}: {bandwidth:,.1f} GB/s, {flops:,.0f} GFLOP/s", file=sys.stderr)


def show(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    print(f"\n{title}\n")
    print_records(rows, Format.MARKDOWN)
    print(flush=True)

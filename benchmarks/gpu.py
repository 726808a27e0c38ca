"""`make gpu-check`: runs the GPU's tests, and measures it at the shape of `paper-300m`.

Each check has a process and a time limit of its own, so that one which fails or hangs costs no
other. With --rehearse, the measurements run on the CPU at a tiny shape, to test this script.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil
import torch

from benchmarks.setups import PAPER, TINY, corpus, model, show, timing_round, train_job
from orchestrator.pricing.devices import Speed, known_gpu
from orchestrator.pricing.duration import step_seconds
from orchestrator.pricing.memory import PROCESS_BYTES, fitted, training_bytes
from orchestrator.suite.settings import Scale
from workers.data.inputs import Inputs
from workers.devices.hardware import probe
from workers.run import run_job
from workers.spec.base import DeviceKind
from workers.spec.events import Finished
from workers.spec.jobs import Placement
from workers.spec.resources import Resources

Row = dict[str, str]
SECONDS = {
    "tests": 260,
    "decoding": 110,
    "caches": 60,
    "training": 160,
}  # under ten minutes together
REHEARSAL_SECONDS = 600  # A CPU first compiles its kernels for each format.
ROOFLINE_TARGET, UTILISATION_TARGET = 0.8, 0.5
REHEARSED = TINY.replace(heads=2)  # llama.cpp's formats need heads of 32
DECODED = "mha q-k=v gqa-2 mqa q-mqa mla swa dsa gated-deltanet hybrid-kda".split()
METHODS = {
    **{name: {"cache": name} for name in ("int8", "int4", "int2", "q4_0", "fp8", "fit3")},
    "int3 with 16 recent tokens": {"cache": "int3", "recent": 16, "sinks": 4},
    "eviction by h2o": {"keep": 64, "evict": "h2o"},
}
TESTS = "tests/workers", *(f"tests/orchestrator/{name}" for name in ("driver", "plan", "shrink"))


def _row(what: str, value: str, met: bool | None = None, target: str = "") -> Row:
    verdict = {None: "measured", True: "target met", False: "target missed"}[met]
    return {"check": what, "result": verdict, "figure": value, "target": target}


def decoding(device: DeviceKind, scale: Scale) -> Iterator[Row]:
    on_gpu = device == "cuda"
    context, batch, names = (8192, 4, DECODED) if on_gpu else (128, 1, DECODED[:2])
    yield from _timed({name: name for name in names}, device, scale, context, batch)


def caches(device: DeviceKind, scale: Scale) -> Iterator[Row]:
    context, batch = (8192, 4) if device == "cuda" else (128, 1)
    yield from _timed({"mha": "mha", **METHODS}, device, scale, context, batch)


def _timed(
    variants: Mapping[str, object], device: DeviceKind, scale: Scale, context: int, batch: int
) -> Iterator[Row]:
    models = {name: model(variant, scale) for name, variant in variants.items()}
    timings = timing_round(models, [context], [batch], device, turns=3)
    for (name, _, _), timing in timings.items():
        ratio = timing.tokens_per_second / timings["mha", context, batch].tokens_per_second
        yield _row(
            f"decoding {name}, context {context}, batch {batch}",
            f"{timing.roofline_fraction:.2f} of the roofline, "
            f"{timing.tokens_per_second:,.0f} tokens/s, {ratio:.2f}× MHA, {timing.kernel}",
            timing.roofline_fraction >= ROOFLINE_TARGET,
            f"{ROOFLINE_TARGET} of the roofline",
        )


def training(device: DeviceKind, scale: Scale) -> Iterator[Row]:
    job = train_job(model("mha", scale), batch=16, steps=14, lr=2e-4, device=device)
    job = job.replace(recipe=job.recipe.replace(dropout=0.1))
    hardware, on_gpu = probe(device, torch.get_num_threads()), device == "cuda"
    asked = Placement(device=device, threads=hardware.threads, compile=on_gpu)
    placement = fitted(job, asked, Resources(), hardware.memory)
    *_, finished = run_job(job, placement, Inputs(corpus().arrays))
    assert isinstance(finished, Finished)
    if not (result := finished.result):
        raise RuntimeError(finished.error)
    speed, share = result.train_tokens_per_second, result.train_utilisation
    assert speed
    assert share
    yield _row(
        f"training mha, micro-batch {placement.micro_batch_of(job)}",
        f"{share:.0%} of the measured FLOP/s, {speed:,.0f} tokens/s",
        share >= UTILISATION_TARGET,
        f"{UTILISATION_TARGET:.0%}",
    )
    gpu = known_gpu(hardware.name)
    ceilings = gpu.speed(job.dtype) if gpu else Speed.measured(hardware, job.dtype)
    ratio = step_seconds(job, placement, ceilings) * speed * job.recipe.steps / job.tokens
    yield _row("`plan`'s time over the measured one", f"{ratio:.2f}")
    if on_gpu:
        estimate = training_bytes(job, placement) - PROCESS_BYTES[device]
        ratio = estimate / torch.cuda.max_memory_allocated()
        yield _row("`plan`'s memory over the measured peak", f"{ratio:.2f}")


MEASURES = {"decoding": decoding, "caches": caches, "training": training}


def _within(seconds: float, command: list[str], log: Path, **env: str) -> str:
    """Run a command, and return whether it passed, failed or ran out of time."""
    with log.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=file, env=os.environ | env)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except psutil.TimeoutExpired:
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        return "out of time"


def _check(name: str, rehearse: bool, folder: Path) -> list[Row]:
    log, rows, start = folder / f"{name}.log", folder / f"{name}.jsonl", monotonic()
    rows.touch()
    if name == "tests":
        flags = "-q -n logical --maxprocesses 12 -m gpu".split()
        command = [sys.executable, "-m", "pytest", *flags, *TESTS]
        result = _within(SECONDS[name], command, log, OMP_NUM_THREADS="1")
    else:
        command = [sys.executable, "-m", "benchmarks.gpu", "--only", name, "--rows", str(rows)]
        seconds = REHEARSAL_SECONDS if rehearse else SECONDS[name]
        result = _within(seconds, command + ["--rehearse"] * rehearse, log)
    counts = re.findall(r"\d+ (?:passed|failed|skipped|errors?)", log.read_text()[-200:])
    figure = ", ".join([*counts, f"{monotonic() - start:.0f} s"])
    print(f"{name}: {result}{f'; see {log}' * (result != 'passed')}", file=sys.stderr)
    measured = map(json.loads, rows.read_text().splitlines())
    return [{"check": name, "result": result, "figure": figure, "target": ""}, *measured]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", choices=MEASURES, help=argparse.SUPPRESS)
    parser.add_argument("--rows", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    device: DeviceKind = "cpu" if options.rehearse else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU; name another Python with GPU_PYTHON")
    if options.only:
        for row in MEASURES[options.only](device, REHEARSED if options.rehearse else PAPER):
            with options.rows.open("a") as file:
                print(json.dumps(row), file=file)
        return 0
    folder = Path(tempfile.mkdtemp(prefix="qkvbench-gpu-check-"))
    names = [name for name in SECONDS if name != "tests" or not options.rehearse]
    rows = [row for name in names for row in _check(name, options.rehearse, folder)]
    show(f"{probe(device, 1).name}, with torch {torch.__version__}", rows)
    return any(row["result"] in ("failed", "out of time") for row in rows)


if __name__ == "__main__":
    sys.exit(main())

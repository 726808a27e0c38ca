"""Measures whether a smaller cache shows as speed on a CPU, for every family and cache format."""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from statistics import median

from benchmarks.setups import MEDIUM, SMOLLM2, model, show, timing_round
from orchestrator.suite.settings import Scale
from workers.spec.base import Dtype
from workers.spec.events import Timing
from workers.spec.model import ModelSpec
from workers.spec.turns import log_speed_ratio, turn_seconds

BATCHES = (1, 8)
PACKED: dict[str, dict[str, object]] = {name: {"cache": name} for name in ("q8_0", "q4_0")}
EXACT: dict[str, object] = {"recent": 16, "sinks": 4}
OWN: dict[str, dict[str, object]] = {
    "int8": {"cache": "int8"},
    "int4": {"cache": "int4"},
    "int4, exact": {"cache": "int4"} | EXACT,
    "fit4, exact": {"cache": "fit4"} | EXACT,
    "int4, exact, a quarter kept": {"cache": "int4"} | EXACT | {"keep": 1024},
}
FAMILIES: dict[str, object] = {
    **{name: name for name in ("mha", "gqa-2", "mqa", "q-k=v", "q=k=v", "gated", "swa")},
    "swa with sinks": {"kind": "swa", "sinks": 4},
    "unrotated K=V": {"kind": "q-k=v", "unrotated_value": True},
    **{name: name for name in ("local-global", "cla-2", "gta", "low-rank", "mla", "dsa")},
    **{name: name for name in ("gated-deltanet", "kda", "lightning", "mamba2", "linear")},
    "hybrid-deltanet": "hybrid-deltanet",
}


def _models(*names: str) -> dict[str, ModelSpec]:
    return {name: model(FAMILIES[name], MEDIUM) for name in names}


def _ratio(own: Timing, other: Timing, batches: tuple[int, int] = (1, 1)) -> tuple[float, float]:
    """Return a speed ratio that is paired by turn, and its interval's half-width as a share."""
    turns = (turn_seconds(t.samples["step"], n) for t, n in zip((own, other), batches, strict=True))
    log, width = log_speed_ratio(*turns)
    assert width is not None
    return math.exp(log), math.expm1(width)


def _in_words(ratio: float, width: float) -> str:
    return f"{ratio:.2f}× ± {width:.1%}"


def families() -> None:
    fractions = defaultdict(list)
    for _, name in product(range(3), FAMILIES):
        for key, cell in timing_round(_models(name), [8192], BATCHES, turns=1).items():
            fractions[key].append(cell.roofline_fraction)
    rows = [
        {"variant": name}
        | {f"batch {batch}": f"{median(fractions[name, 8192, batch]):.2f}" for batch in BATCHES}
        for name in FAMILIES
    ]
    show("The roofline fraction at context 8192, as the median of three rounds", rows)


def heads() -> None:
    """Two rounds show how well a fraction repeats."""
    models = _models("mha", "gqa-2", "mqa")
    rounds = [timing_round(models, [2048], BATCHES, turns=3) for _ in range(2)]
    rows = [
        {"variant": key[0], "batch": key[2]}
        | {f"round {n}": f"{cells[key].roofline_fraction:.2f}" for n, cells in enumerate(rounds, 1)}
        for key in rounds[0]
    ]
    show("The roofline fraction at context 2048", rows)


def _formats(
    title: str,
    scale: Scale,
    variant: str,
    context: int,
    dtype: Dtype,
    methods: dict[str, dict[str, object]],
) -> None:
    models: dict[str, ModelSpec] = {dtype: model(variant, scale)}
    models |= {name: model({"kind": variant} | keys, scale) for name, keys in methods.items()}
    timings = timing_round(models, [context], [8], dtype=dtype)
    cells = {name: cell for (name, *_), cell in timings.items()}
    rows = [
        {
            "cache": name,
            f"over {dtype}": _in_words(*_ratio(cell, cells[dtype])),
            "over q8_0": _in_words(*_ratio(cell, cells["q8_0"])),
            "ratio of bytes read": f"{cells[dtype].read_bytes / cell.read_bytes:.2f}×",
            "roofline": f"{cell.roofline_fraction:.2f}",
        }
        for name, cell in cells.items()
    ]
    show(f"{title} with {dtype} weights, at context {context} and batch 8", rows)


def formats() -> None:
    _formats("The medium shape", MEDIUM, "mha", 4096, "float32", PACKED | OWN)
    _formats("SmolLM2-135M's shape", SMOLLM2, "gqa-3", 8192, "bfloat16", PACKED)


def repeats() -> None:
    models = _models("mha", "q-k=v", "gqa-2", "mqa")
    rounds = [timing_round(models, [2048], BATCHES, within=2, max_turns=30) for _ in range(2)]
    rows = []
    for name, context, batch in rounds[0]:
        if name != "mha":
            first, second = (
                _ratio(cells[name, context, batch], cells["mha", context, batch])
                for cells in rounds
            )
            turns = (len(cells[name, context, batch].samples["step"]) for cells in rounds)
            rows.append(
                {
                    "variant": name,
                    "batch": batch,
                    "first round": _in_words(*first),
                    "second round": _in_words(*second),
                    "change": f"{second[0] / first[0] - 1:+.1%}",
                    "turns": " and ".join(map(str, turns)),
                }
            )
    show("Speed over MHA at context 2048, in two rounds", rows)


def equal_memory() -> None:
    models = _models("mha", "q-k=v", "gqa-2", "mqa", "mla", "swa", "hybrid-deltanet")
    models |= {form: model({"cache": form}, MEDIUM) for form in ("int8", "int4")}
    timings = timing_round(models, [4096], [512], memory=2**30)
    cells = {name: (cell, batch) for (name, _, batch), cell in timings.items()}
    mha, mha_batch = cells["mha"]
    rows = [
        {
            "variant": name,
            "sequences": batch,
            "tokens/s": f"{cell.tokens_per_second:.0f}",
            "over MHA": _in_words(*_ratio(cell, mha, (batch, mha_batch))),
            "ms between tokens": f"{1e3 * cell.step_seconds_p50:.0f}",
        }
        for name, (cell, batch) in cells.items()
    ]
    show("Weights and caches in 1 GiB, at context 4096", rows)


PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part for part in (families, heads, formats, repeats, equal_memory)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    for name in parser.parse_args().parts:
        PARTS[name]()

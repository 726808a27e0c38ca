"""Compares decode speed on a CPU with `transformers`, and with llama.cpp from the PATH.

The programs take turns in one run. Each of the other two is reported with its faster setting.
"""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import peers
from benchmarks.setups import MEDIUM, SMOLLM2, model, show, timing_round
from workers.spec.base import Dtype
from workers.spec.events import Timing

SHAPES, BATCHES = {"medium": MEDIUM, "SmolLM2": SMOLLM2}, (1, 8)
MODELS = ("medium", "mha"), ("SmolLM2", "gqa-3")
# Each case is a shape, a variant and a cache format.
CASES: dict[str, list[tuple[str, str, str | None]]] = {
    "transformers": [(*each, None) for each in (("medium", "mqa"), ("medium", "gqa-2"), *MODELS)],
    "llama.cpp": [(*each, form) for each in MODELS for form in ("f16", "q8_0", "q4_0")],
}

Setting = Callable[[], float]


def settings(shape: str, variant: str, form: str | None, batch: int, folder: Path) -> list[Setting]:
    spec = model(variant, SHAPES[shape])
    if form is None:
        return [partial(peers.transformers_step_seconds, spec, batch, e) for e in (False, True)]
    if not (program := shutil.which("llama-batched-bench")):
        raise SystemExit("llama-batched-bench is not on the PATH; or pass --peers transformers")
    if not (weights := folder / f"{shape}-{variant}.gguf").exists():
        peers.write_gguf(spec, weights)
        peers.require_native_build(weights)
    run = partial(peers.llama_cpp_step_seconds, program, weights, spec.shape.context, batch, form)
    # It refuses quantised values without flash attention.
    return [partial(run, flash) for flash in ([False, True] if form == "f16" else [True])]


def cell_row(
    shape: str, variant: str, form: str | None, batch: int, folder: Path, turns: int
) -> dict[str, object]:
    spec = model({"kind": variant, "cache": form}, SHAPES[shape])
    dtype: Dtype = "bfloat16" if form else "float32"
    ours: list[Timing] = []
    theirs = {each: list[float]() for each in settings(shape, variant, form, batch, folder)}
    for _ in range(turns):
        ours += timing_round(
            {"": spec}, [spec.shape.context], [batch], turns=1, dtype=dtype
        ).values()
        for setting, seconds in theirs.items():
            seconds.append(setting())
        best = min(map(min, theirs.values()))  # A much slower setting is not tried again.
        theirs = {setting: s for setting, s in theirs.items() if min(s) < 1.3 * best}
    step = median(timing.step_seconds_p50 for timing in ours)
    return {
        "shape": shape,
        "variant": variant,
        "cache": form or dtype,
        "batch": batch,
        "tokens/s": f"{batch / step:.0f}",
        "roofline": f"{median(timing.roofline_fraction for timing in ours):.2f}",
        "over theirs": f"{min(map(median, theirs.values())) / step:.2f}×",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    for peer in arguments.peers:
        with TemporaryDirectory() as folder:
            cells = product(CASES[peer], BATCHES)
            rows = [cell_row(*case, batch, Path(folder), arguments.turns) for case, batch in cells]
        show(f"Decoding at context {MEDIUM.context}, beside {peer}", rows)


if __name__ == "__main__":
    main()

"""Decode speed on a CPU, beside `transformers` and, if it is on the PATH, llama.cpp.

All take turns in one run, and each peer is credited with its faster setting.
"""

import shutil
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import peers
from benchmarks.setups import MEDIUM, model, show, timing_round

VARIANTS, BATCHES, TURNS = ("mha", "gqa-2", "mqa"), (1, 8), 3


def cell_row(variant: str, batch: int, llama_cpp: str | None, folder: Path) -> dict[str, object]:
    spec, context, weights = model(variant, MEDIUM), MEDIUM.context, folder / f"{variant}.gguf"
    if llama_cpp and not weights.exists():
        peers.write_gguf(spec, weights)
    ours, theirs = [], defaultdict(list)
    for _ in range(TURNS):
        ours.append(
            timing_round({variant: spec}, [context], [batch], turns=2)[variant, context, batch]
        )
        for setting in (False, True):
            theirs["transformers", setting].append(
                peers.transformers_step_seconds(spec, batch, setting)
            )
            if llama_cpp:
                seconds = peers.llama_cpp_step_seconds(llama_cpp, weights, context, batch, setting)
                theirs["llama.cpp", setting].append(seconds)
    step = median(timing.step_seconds_p50 for timing in ours)
    row: dict[str, object] = {"batch": batch, "variant": variant, "tokens/s": f"{batch / step:.0f}"}
    row["roofline"] = f"{median(timing.roofline_fraction for timing in ours):.2f}"
    for peer in dict.fromkeys(name for name, _ in theirs):
        best = min(median(theirs[peer, setting]) for setting in (False, True))
        row[f"against {peer}"] = f"{best / step:.2f}×"
    return row


def main() -> None:
    llama_cpp = shutil.which("llama-batched-bench")
    if not llama_cpp:
        print("llama-batched-bench is not on the PATH, so llama.cpp is left out.")
    with TemporaryDirectory() as folder:
        rows = [
            cell_row(name, batch, llama_cpp, Path(folder))
            for batch, name in product(BATCHES, VARIANTS)
        ]
    show(f"Decoding in float32 at context {MEDIUM.context}", rows)


if __name__ == "__main__":
    main()

"""Compares the KL of llama.cpp's cache types in qkvbench with that in `llama-perplexity`.

Both score the second halves of the same windows, against the released model with a float32 cache.
It needs `llama-perplexity` on the PATH, and llama.cpp's own `convert_hf_to_gguf.py`.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor

import qkvbench
from benchmarks.setups import show

CONTEXT, WINDOWS, CALIBRATION = 512, 4, 2048
PAIRS = "q8_0", "q8_0/q4_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"
HEADER_BYTES = 20  # Its file of log-probabilities has a tag and three sizes, and then the tokens.


def output_of(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def convert(converter: str, model: Path, file: Path) -> Path:
    output_of(*shlex.split(converter), model, "--outtype", "f32", "--outfile", file)
    return file


def perplexity(weights: Path, base: Path, *flags: object) -> str:
    sizes = "-c", CONTEXT, "-b", CONTEXT, "--chunks", WINDOWS, "-t", torch.get_num_threads()
    return output_of(
        "llama-perplexity", "-m", weights, "--kl-divergence-base", base, *sizes, *flags
    )


def their_kl(weights: Path, base: Path, keys: str, values: str) -> float:
    output = perplexity(weights, base, "--kl-divergence", "-fa", "on", "-ctk", keys, "-ctv", values)
    (mean,) = re.findall(r"Mean\s+KLD:\s+(\S+)", output)
    return float(mean)


def their_windows(base: Path, model: Path) -> Tensor:
    """Return the tokens that llama.cpp has scored. A start token replaces each window's first."""
    tokens = np.fromfile(base, np.int32, WINDOWS * CONTEXT, offset=HEADER_BYTES)
    windows = torch.from_numpy(tokens).long().view(WINDOWS, CONTEXT)
    if start := transformers.AutoTokenizer.from_pretrained(model)("").input_ids:
        windows[:, 0] = start[0]
    return windows


@torch.no_grad()
def log_probabilities(run_id: str, db: Path, windows: Tensor) -> Tensor:
    backend = qkvbench.load(run_id, db=db, device="cpu").backend
    halves = (backend.read(window[None])[0, CONTEXT // 2 : -1] for window in windows)
    return torch.cat([backend.logits(half).log_softmax(-1) for half in halves])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, such as HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as WikiText-2's test split")
    parser.add_argument("converter", help='a command, such as "python convert_hf_to_gguf.py"')
    parser.add_argument("--pairs", nargs="+", default=PAIRS, help="types, as KEYS/VALUES or one")
    parser.add_argument("--balance", type=Path, help="also balance the model, on this other text")
    arguments = parser.parse_args()
    pairs = {pair: (pair.split("/") * 2)[:2] for pair in arguments.pairs}
    weights: dict[str, dict[str, bool]] = {"released": {}}
    if arguments.balance:
        weights["balanced"] = {"balance": True}
    variants: list[object] = [{"name": name, **keys} for name, keys in weights.items()]
    variants += [
        {"name": f"{name} {pair}", "cache": {"keys": keys, "values": values}, **own}
        for name, own in weights.items()
        for pair, (keys, values) in pairs.items()
    ]
    with TemporaryDirectory() as scratch:
        folder, text = Path(scratch), arguments.text.read_text("utf-8")
        db, base = folder / "r.db", folder / "base.kld"
        (folder / "long.txt").write_text(text[: 10 * WINDOWS * CONTEXT], "utf-8")
        (folder / "short.txt").write_text(text[:CONTEXT], "utf-8")  # The runs only make the models.
        scale = {"model": arguments.model, "context": CONTEXT, "calibration_tokens": CALIBRATION}
        task = {"test": "short.txt"}
        task |= {"corpus": str(arguments.balance.resolve())} if arguments.balance else {}
        suite = {"variants": variants, "scales": {"s": scale}, "tasks": {"t": task}}
        suite |= {"train": "none", "resources": {"cpus": torch.get_num_threads()}}
        (folder / "suite.yaml").write_text(json.dumps(suite))
        runs = qkvbench.run(folder / "suite.yaml", db=db, in_process=True).set_index("variant")

        source = Path(hf_hub_download(arguments.model, "config.json")).parent
        files = {"released": convert(arguments.converter, source, folder / "released.gguf")}
        if arguments.balance:
            saved = folder / "balanced"
            output_of(
                sys.executable, "-m", "qkvbench", "save", runs.run_id["balanced"], saved, "--db", db
            )
            files["balanced"] = convert(arguments.converter, saved, folder / "balanced.gguf")
        exact = "-fa", "off", "-ctk", "f32", "-ctv", "f32"
        perplexity(files["released"], base, "-f", folder / "long.txt", *exact)
        windows, rows = their_windows(base, source), []
        expected = log_probabilities(runs.run_id["released"], db, windows)
        for name, file in files.items():
            for pair, (keys, values) in pairs.items():
                found = log_probabilities(runs.run_id[f"{name} {pair}"], db, windows)
                ours = float(F.kl_div(found, expected, reduction="batchmean", log_target=True))
                theirs = their_kl(file, base, keys, values)
                rows.append(
                    {"weights": name, "keys": keys, "values": values}
                    | {"qkvbench": f"{ours:.4g}", "llama.cpp": f"{theirs:.4g}"}
                    | {"difference": f"{ours / theirs - 1:+.1%}"}
                )
                print(*rows[-1].values(), file=sys.stderr)
    show(f"KL of {arguments.model} on {len(expected):,} tokens of {arguments.text.name}", rows)


if __name__ == "__main__":
    main()

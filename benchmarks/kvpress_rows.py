"""Tests that our rules keep the rows that kvpress keeps, on one prompt of SmolLM2-135M.

kvpress needs an older `transformers`. Install both in a folder, which only its own process sees:

    pip install --target FOLDER transformers==5.2.0 cachetools fire
    pip install --target FOLDER --no-deps kvpress==0.5.5
    python benchmarks/kvpress_rows.py FOLDER
"""

import json
import os
import subprocess
import sys
import textwrap
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, TOKENS, KEEP = "HuggingFaceTB/SmolLM2-135M", 128, 48
# Each rule's press, and how many of the newest tokens that press always keeps.
PRESSES = {"keydiff": ("KeyDiffPress", 0), "snapkv": ("SnapKVPress", 0), "tova": ("TOVAPress", 1)}
Kept = dict[str, list[list[list[int]]]]
"""The positions, by rule, layer and key head."""


def model_and_prompt() -> tuple[Any, torch.Tensor]:
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(str(textwrap.TextWrapper.__doc__))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model.requires_grad_(False), torch.tensor([tokens[:TOKENS]])


def theirs() -> Kept:
    """A press stores no positions, so each key that it keeps is looked up among all the keys."""
    sys.modules["kernels"] = None  # type: ignore[assignment]  # Ours is too new for it.
    import kvpress

    model, prompt = model_and_prompt()
    whole, kept = model(prompt, logits_to_keep=1).past_key_values, {}
    for rule, (press, _) in PRESSES.items():
        settings = {"window_size": 32} if rule == "snapkv" else {}
        with getattr(kvpress, press)(compression_ratio=1 - KEEP / TOKENS, **settings)(model):
            pressed = model(prompt, logits_to_keep=1).past_key_values
        layers = zip(pressed.layers, whole.layers, strict=True)
        kept[rule] = [torch.cdist(a.keys[0], b.keys[0]).argmin(-1).tolist() for a, b in layers]
    return kept


def ours() -> Kept:
    import qkvbench

    (model, prompt), kept = model_and_prompt(), {}
    for rule, (_, recent) in PRESSES.items():
        budget = {"keep": KEEP, "every": TOKENS, "sinks": 0, "recent": recent}
        cache = qkvbench.Cache(model, {"name": rule, "evict": rule} | budget)
        model.generate(prompt, past_key_values=cache, max_new_tokens=1)
        ((_, packed),) = cache._groups
        kept[rule] = [held.positions()[0].tolist() for _, held in sorted(packed.rows.items())]
    return kept


def main(folder: str) -> int:
    path = os.environ | {"PYTHONPATH": folder}
    expected = json.loads(subprocess.check_output([sys.executable, __file__], env=path))
    differing = 0
    for rule, layers in ours().items():
        same = [
            sorted(own) == sorted(other)
            for heads, others in zip(layers, expected[rule], strict=True)
            for own, other in zip(heads, others, strict=True)
        ]
        print(f"{rule}: {sum(same)} of {len(same)} heads keep the same {KEEP} of {TOKENS} rows")
        differing += same.count(False)
    return 1 if differing else 0


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.exit(main(sys.argv[1]))
    print(json.dumps(theirs()))

"""The Triton kernels compile for each kind of GPU, and ask for no more memory than it has."""

import json
import os
import subprocess
import sys

import pytest

# What a block may use: 163, 99 and 227 KiB on an A100, an L4 or RTX 4090, and an H100.
SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448}
KERNELS = "attend_split merge_splits rotate append append_packed unpack swiglu recur".split()
LLAMA = {"layers": 1, "width": 4096, "heads": 32, "head_dim": 128, "ffn": 11_008}
QWEN = {"layers": 1, "width": 3584, "heads": 28, "head_dim": 128, "ffn": 18_944}
SMOLLM2 = {"layers": 1, "width": 576, "heads": 9, "head_dim": 64, "ffn": 1536}
KEYS_AS_VALUES = {"share": "kv", "unrotated_value": True}
MLA = {"kind": "mla", "latent": 512, "rope_dim": 64}  # as in DeepSeek-V2
RANK_4096 = {"kind": "low-rank", "rank": 4096}
MODELS = {
    "Llama-2-7B": ("mha", LLAMA, "bfloat16"),
    "Llama-3-8B": ("gqa-8", LLAMA, "bfloat16"),
    "Llama-3-8B in float32": ("gqa-8", LLAMA, "float32"),
    "Llama-3-8B in int8": ({"kv_heads": 8, "cache": "int8"}, LLAMA, "bfloat16"),
    "Qwen2-7B": ("gqa-4", QWEN, "bfloat16"),
    "Qwen2-7B in int4": ({"kv_heads": 4, "cache": "int4"}, QWEN, "bfloat16"),
    "MLA": (MLA, LLAMA, "bfloat16"),
    "MLA in float8": (MLA | {"cache": "float8"}, LLAMA, "bfloat16"),
    "Llama-2-7B as K=V": (KEYS_AS_VALUES, LLAMA, "bfloat16"),
    "Llama-2-7B at rank 4096": (RANK_4096, LLAMA, "bfloat16"),
    "Llama-2-7B at rank 4096 in int4": (RANK_4096 | {"cache": "int4"}, LLAMA, "bfloat16"),
    "SmolLM2-135M as K=V": (KEYS_AS_VALUES | {"kv_heads": 3}, SMOLLM2, "bfloat16"),
    "KDA": ("kda", LLAMA, "bfloat16"),
}


@pytest.fixture
def decode(tmp_path):
    """Return what each model's second step launched, or None if it is left to plain torch."""
    pytest.importorskip("triton")

    def run(arch, shared_bytes, *cases):
        environment = {"TRITON_CACHE_DIR": str(tmp_path), **os.environ, "TRITON_INTERPRET": "0"}
        given = json.dumps([arch, shared_bytes, cases])
        command = [sys.executable, "-m", "tests.workers.kernels.without_a_gpu", given]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def assert_fits(step, shared_bytes):
    """A graph's capture must neither compile a kernel nor try one that fails."""
    assert 0 < max(size for _, size in step["launched"]) <= shared_bytes
    assert (step["built"], step["tried"]) == (0, len(step["launched"]))


def test_attention_takes_smaller_tiles_where_the_preferred_ones_do_not_fit(decode):
    (step,) = decode(89, SHARED_BYTES[89], MODELS["SmolLM2-135M as K=V"])
    assert_fits(step, SHARED_BYTES[89])
    assert "attend_split" in dict(step["launched"])


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_the_kernels_of_real_models_fit_the_shared_memory(decode, arch):
    steps = dict(zip(MODELS, decode(arch, SHARED_BYTES[arch], *MODELS.values()), strict=True))
    assert [name for name, step in steps.items() if not step] == []
    for name, step in steps.items():
        print(f"sm_{arch}, {name}: {max(size for _, size in step['launched']):,} bytes")
        assert_fits(step, SHARED_BYTES[arch])
    assert {name for step in steps.values() for name, _ in step["launched"]} == {*KERNELS}


@pytest.mark.slow
def test_a_step_is_left_to_plain_torch_where_no_tiling_fits(decode):
    assert decode(89, 1024, MODELS["Llama-3-8B"]) == [None]

"""Runs our model shapes in `transformers` with float32 weights, and in llama.cpp with 16 bits."""

import json
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import numpy as np
import torch
import transformers

from workers.devices.hardware import clock
from workers.spec.model import ModelSpec
from workers.training.trainer import Trainer

STEPS = 16  # This many steps are timed, at the end of the context.


def _kv_heads(spec: ModelSpec) -> int:
    return spec.cache_layout().slots[0].heads


def llama(spec: ModelSpec) -> Any:
    shape = spec.shape
    settings = {
        "vocab_size": shape.vocab,
        "hidden_size": shape.width,
        "intermediate_size": shape.ffn,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": _kv_heads(spec),
        "tie_word_embeddings": True,
    }
    config = transformers.AutoConfig.for_model("llama", **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


@torch.inference_mode()
def transformers_step_seconds(spec: ModelSpec, batch: int, static: bool) -> float:
    model, shape = llama(spec).eval(), spec.shape
    cache: Any = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(config=model.config, max_cache_len=shape.context)
    past = torch.randn(2, batch, _kv_heads(spec), shape.context - STEPS, shape.head_dim)
    for layer in range(shape.layers):
        cache.update(past[0].clone(), past[1].clone(), layer)
    tokens, seconds = torch.zeros(batch, 1, dtype=torch.int64), []
    for _ in range(STEPS):
        start = clock("cpu")
        tokens = model(tokens, cache=cache).logits.argmax(-1)
        seconds.append(clock("cpu") - start)
    assert cache.get_seq_length() == shape.context
    return median(seconds[2:])


def transformers_training(ours: Trainer) -> Callable[[], None]:
    """Return a training step with the same batch, clipping and fused optimiser as ours."""
    model = llama(ours.job.model).train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        tokens = ours.task.batch(0, ours.job.recipe.batch)[0]
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimiser.step()
        optimiser.zero_grad()

    return step


def write_gguf(spec: ModelSpec, path: Path) -> None:
    shape, writer = spec.shape, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(_kv_heads(spec))
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(shape.vocab)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, weight in llama(spec).named_parameters():
        known = names.get_name(name, try_suffixes=(".weight",))
        assert known
        stored = weight.detach().half() if weight.dim() > 1 else weight.detach()
        writer.add_tensor(known, np.asarray(stored))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def require_native_build(path: Path) -> None:
    """A build for any x86 processor, such as conda-forge's, is several times slower."""
    said = subprocess.run(["llama-perplexity", "-m", path], capture_output=True, text=True).stderr
    widest = torch.backends.cpu.get_cpu_capability()
    if widest.startswith("AVX") and f"{widest} = 1" not in said:
        raise SystemExit(f"this llama.cpp does not use {widest}; build it from its source")


def llama_cpp_step_seconds(
    program: str, path: Path, context: int, batch: int, cache: str, flash: bool
) -> float:
    """Return the seconds of one decode step. All sequences start from copies of one prompt."""
    options = {
        "-m": path,
        "-c": context * batch,
        "-npp": context - 2 * STEPS,
        "-ntg": 2 * STEPS,
        "-npl": batch,
        "-t": torch.get_num_threads(),
        "-fa": "on" if flash else "off",
        "-ctk": cache,
        "-ctv": cache,
        "--output-format": "jsonl",
    }
    command = [program, "-pps", *(str(word) for option in options.items() for word in option)]
    for _ in range(3):  # It sometimes exits before its logging thread has printed the result.
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if lines := [line for line in output.splitlines() if line.startswith("{")]:
            return batch / float(json.loads(lines[0])["speed_tg"])
    raise RuntimeError(f"{shlex.join(command)} printed no result")

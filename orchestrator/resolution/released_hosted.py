"""Describes a model that `transformers` runs, from its layer plans and its weights' shapes."""

import re
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch

from orchestrator.sizing.architecture import Architecture, Dimensions, from_layers
from workers.errors import InputError, located
from workers.released.pretrained import quietly, without_weights
from workers.spec.base import digest
from workers.spec.hosted import Hosted
from workers.spec.model import ModelSpec
from workers.spec.shape import Shape

NO_REMOTE_CODE = "the remote code that `auto_map` names is never run"
NO_LIMIT = 2**24


def _matrix_entries(model: Any, config: Any) -> int:
    """Count the weights that a token is multiplied by. It reads one row of each table."""
    chosen, entries = getattr(config, "num_experts_per_tok", None), 0
    for name, weight in model.get_decoder().named_parameters():
        if weight.ndim == 3 and isinstance(chosen, int) and re.search("expert|moe", name):
            entries += chosen * weight[0].numel()
        elif weight.ndim > 1 and not re.search("embed|wte|wpe|lm_head", name):
            entries += weight.numel()
    return entries + int(model.get_output_embeddings().weight.numel())


def _has_position_table(model: Any, rows: int) -> bool:
    decoder = model.get_decoder()
    return any(
        re.search("wpe|pos", name) and each.ndim == 2 and rows <= len(each) <= rows + 2
        for name, each in chain(decoder.named_parameters(), decoder.named_buffers())
    )


def _code_notes(model: Any, auto_map: object) -> list[str]:
    """Many releases still name the code that `transformers` has since taken in, under its name."""
    if not auto_map:
        return []
    own = type(model).__name__
    if not re.search(rf"\.{own}\b", str(auto_map), re.IGNORECASE):
        raise InputError(f"{NO_REMOTE_CODE}, and it is not {own}; name another model")
    return [f"{NO_REMOTE_CODE}, so this is {own} as transformers defines it"]


def _traced(model: Any, config: Any) -> Architecture:
    """Describe a family that sizing does not know, from what it caches of a few tokens."""
    from workers.backends.tracing import find_layers

    # numpy's zeros take no memory until they are written to.
    zeros = {
        name: torch.from_numpy(np.zeros(weight.shape, np.float32))
        for name, weight in model.named_parameters(remove_duplicate=False)
    }
    with quietly():
        model.load_state_dict(zeros, strict=False, assign=True)
        model.tie_weights()
        layers = find_layers(model)
    head_dim = next((layer.head_dim for layer in layers if layer.head_dim), None)
    heads = getattr(config, "num_attention_heads", 1)
    sizes = Dimensions(len(layers), config.hidden_size, heads, head_dim or 1)
    return from_layers(model.config.model_type, layers, None, sizes)


def hosted_spec(
    sized: Architecture | None, text: str, auto_map: object, context: int
) -> tuple[ModelSpec, int, list[str]]:
    """Return the spec of the model whose config.json is `text`, its longest context, and notes."""
    with located(NO_REMOTE_CODE) if auto_map else nullcontext():
        model: Any = without_weights(text)
    config, notes = model.config.get_text_config(decoder=True), _code_notes(model, auto_map)
    sized = sized or _traced(model, config)
    sizes = sized.dimensions
    vocab = min(len(model.get_input_embeddings().weight), len(model.get_output_embeddings().weight))
    own_context = sized.stated_context or getattr(config, "max_position_embeddings", 0) or NO_LIMIT
    ffn = vars(config).get("intermediate_size")
    shape = Shape(
        layers=len(sized.layers),
        width=config.hidden_size,
        heads=sizes.heads if sizes else 1,
        head_dim=sizes.head_dim if sizes else 1,
        ffn=ffn if ffn and isinstance(ffn, int) else 4 * config.hidden_size,
        context=context,
        vocab=vocab,
        style="llama",
    )
    if _has_position_table(model, own_context):
        shape = shape.replace(positions="learned", table_rows=own_context)
    hosted = Hosted(
        model_type=sized.name,
        config=digest(text),
        parameters=model.num_parameters(),
        matrix_entries=_matrix_entries(model, config),
    )
    return ModelSpec.of_plans(shape, sized.layers, hosted), own_context, notes

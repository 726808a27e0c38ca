"""Describes a model that `transformers` runs, from its layer plans and its weights' shapes."""

import re
from itertools import chain
from typing import Any

from orchestrator.sizing.architecture import Architecture
from workers.errors import InputError
from workers.released.pretrained import without_weights
from workers.spec.base import digest
from workers.spec.hosted import Hosted
from workers.spec.model import ModelSpec
from workers.spec.shape import Shape

NO_REMOTE_CODE = "The remote code that `auto_map` names is never run"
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


def hosted_spec(
    sized: Architecture, text: str, auto_map: object, context: int
) -> tuple[ModelSpec, int, list[str]]:
    """Return the spec of the model whose config.json is `text`, its longest context, and notes."""
    model: Any = without_weights(text)
    config, sizes = model.config.get_text_config(), sized.dimensions
    vocab = min(len(model.get_input_embeddings().weight), len(model.get_output_embeddings().weight))
    own_context = sized.stated_context or NO_LIMIT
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
    spec = ModelSpec.of_plans(shape, sized.layers, hosted)
    return spec, own_context, _code_notes(model, auto_map)

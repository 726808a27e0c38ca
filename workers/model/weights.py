"""Builds a spec's model, with initial weights that make comparisons paired.

Each matrix is drawn from a random stream of its own, which depends on the seed and on the matrix's
name. So for one seed, the weights that two variants have in common start equal.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from workers.mixers.base import Mixer
from workers.mixers.layers import Projections
from workers.model.blocks import FeedForward, InputConvolution, Stack
from workers.model.decoder import Decoder, Translator
from workers.model.encoders import SetEncoder, TokenEncoder, VisionTransformer
from workers.spec.base import digest
from workers.spec.jobs import TrainJob
from workers.spec.method import Method
from workers.spec.model import ModelSpec
from workers.spec.recipe import RecipeName, width_factor
from workers.spec.shape import Shape

CLASSIC_STD = 0.02
MODERN_EMBEDDING_STD = 0.1  # at the width that the recipe was tuned at
_MODELS = {
    "tokens": TokenEncoder,
    "patches": VisionTransformer,
    "set": SetEncoder,
    "pair": Translator,
}


def derive_seed(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)


def _reseed(*parts: object) -> None:
    torch.default_generator.manual_seed(derive_seed(*parts))


def _matrices(name: str, module: nn.Linear | nn.Embedding) -> dict[str, Tensor]:
    if isinstance(module, Projections):
        return {f"{name}.{part}": rows for part, rows in module.named(module.weight).items()}
    return {name: module.weight}


def build_model(
    spec: ModelSpec,
    dropout: float = 0.0,
    mixers: Sequence[Mixer] = (),
    positions: int | None = None,
) -> Stack:
    if spec.ends is None:
        return Decoder(spec, dropout, mixers, positions)
    model: Stack = _MODELS[spec.ends.kind](spec, dropout, mixers)
    return model


def _std(shape: Shape, recipe: RecipeName, name: str, module: nn.Linear | nn.Embedding) -> float:
    scale = float(module.weight.shape[1] ** -0.5)
    if recipe == "modern":
        is_table = isinstance(module, nn.Embedding)
        return MODERN_EMBEDDING_STD * width_factor(shape.width) if is_table else scale
    if shape.style == "original":  # with its norms and its large sinusoids, 0.02 learns too slowly
        return scale * (1 if name == "embedding" else 3**-0.5)
    return CLASSIC_STD


def _draw_weights(model: Stack, seed: int, recipe: RecipeName) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            for key, matrix in _matrices(name, module).items():
                _reseed(seed, key)
                matrix.normal_(0, _std(model.spec.shape, recipe, name, module))
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.zero_()
        if isinstance(module, InputConvolution):
            _reseed(seed, name)
            bound = len(module.weight) ** -0.5
            module.weight.uniform_(-bound, bound)


def _pair_feed_forward(model: Stack, seed: int, recipe: RecipeName, ffn: int) -> None:
    """Give each FFN unit the weights that it has in a model whose FFN is `ffn` units wide."""
    shape = model.spec.shape.replace(ffn=ffn)
    common = min(ffn, model.spec.shape.ffn)
    for name, module in model.named_modules():
        if not isinstance(module, FeedForward):
            continue
        other = FeedForward(shape)
        for part, axis in (("project", 0), ("down", 1)):
            path, theirs = f"{name}.{part}", getattr(other, part)
            ours, std = _matrices(path, getattr(module, part)), _std(shape, recipe, path, theirs)
            for key, matrix in _matrices(path, theirs).items():
                _reseed(seed, key)
                matrix.normal_(0, std)
                ours[key].normal_(0, std)  # the stream goes on, for the units that are ours alone
                ours[key].narrow(axis, 0, common).copy_(matrix.narrow(axis, 0, common))


def _zero_branches(model: Stack) -> None:
    """Zero the last matrix of every residual branch, so that each block starts as the identity."""
    for module in model.modules():
        if isinstance(module, FeedForward):
            module.down.weight.zero_()
        if isinstance(module, Mixer) and isinstance(out := getattr(module, "out", None), nn.Linear):
            out.weight.zero_()


@torch.no_grad()
def initial_model(
    spec: ModelSpec,
    seed: int,
    dropout: float = 0.0,
    positions: int | None = None,
    recipe: RecipeName = "classic",
    paired_ffn: int | None = None,
) -> Stack:
    """Build a model with its initial weights, on the CPU and in float32."""
    with torch.random.fork_rng(devices=[]):
        mixers = []
        for layer, settings in enumerate(spec.mixers):
            _reseed(seed, "mixer", layer)  # for what a constructor draws, such as decay rates
            mixers.append(settings.build(spec.shape, layer))
        model = build_model(spec, dropout, mixers, positions)
        _draw_weights(model, seed, recipe)
        if paired_ffn:
            _pair_feed_forward(model, seed, recipe, paired_ffn)
        if recipe == "modern":
            _zero_branches(model)
        for layer, mixer in enumerate(model.mixers):
            _reseed(seed, "initialise", layer)
            mixer.initialise()
    return model


def job_model(job: TrainJob, positions: int | None = None, cache: Method | None = None) -> Stack:
    """Build the model that a job starts from. A fixed table gets `positions` rows."""
    recipe = job.recipe
    assert recipe.name != "recovery"
    return initial_model(
        job.model.replace(cache=cache),
        job.seed,
        recipe.dropout,
        positions,
        recipe.name,
        job.paired_ffn,
    )


def restore_trained(model: Stack, job: TrainJob, weights: Mapping[str, Tensor]) -> Stack:
    """Put a `job_model` into the state in which its training ended."""
    model.load_state_dict(weights)
    for mixer in model.mixers:
        mixer.begin_step((job.recipe.steps - 1) / job.recipe.steps)
    return model

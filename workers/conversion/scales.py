"""Finds the factors that balance a model's keys and values, and checks that its logits stay.

Rounding errs in proportion to the size of a channel z, and costs in proportion to its gradient g.
So each channel is multiplied by (E[g²] / E[z²])^¼, and the queries or the output projection are
divided by the same. The factors are powers of two, which change no digit of a weight. Softmax
ignores the mean of a key's unrotated channels, so that is removed where a bias can take it.
"""

from collections.abc import Generator, Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from workers.backends.tracing import Trace, sample_tokens
from workers.backends.wrapping import Forward, wrapped
from workers.cache.formats.base import FLOAT16_MAX
from workers.conversion.calibration import Place, Watch, sampled_loss, summed_moments
from workers.conversion.factors import Factors, folded
from workers.conversion.wiring import Source, Wiring, find_wiring, output_axis, run_watched
from workers.errors import InputError
from workers.kernels.torch_internals import tree_map_only
from workers.released.layout import short_name
from workers.spec.events import Event, Notice

LARGEST_EXPONENT = 8  # of a factor, since a channel that is always zero would ask for infinity
CHECKED_TOKENS = 256
TOLERANCE = 1e-4  # of the logits' spread. The saved dtype may add its own precision to that.


def _moments(rows: Tensor, gradient: Tensor) -> list[Tensor]:
    """Return Σz, Σz² and Σg² as [3, kv_heads, head_dim]."""
    z, g = rows.double(), gradient.double()
    return [torch.stack((z, z * z, g * g)).sum(2).cpu()]


def _scales_and_means(
    moments: Tensor, own: list[Source], readers: list[Source], centre: bool
) -> tuple[Tensor, Tensor]:
    """Return each channel's factor, and the mean that it loses first, as [kv_heads, head_dim]."""
    mean, square, fisher = moments
    # Channels that one weight feeds share a factor: a rotated pair, or all heads behind a norm.
    heads, channels = torch.eye(len(mean)).double(), torch.eye(mean.shape[1]).double()
    for each in (*own, *readers):
        heads = (heads + each.heads @ each.heads.T).sign()
        channels = (channels + each.channels @ each.channels.T).sign()
    has_bias = len(own) == 1 and getattr(own[0].module, "bias", None) is not None
    removed = heads @ mean / heads.sum(1, True) * (channels.sum(1) == 1) * (centre and has_bias)
    square = (square - 2 * removed * mean + removed**2).clamp(min=0)
    # A head adds Σz² × Σg² to the KL, which weighs it among those that share its factors.
    fisher, square = fisher * square.sum(1, True), square * fisher.sum(1, True)
    ratio = (heads @ fisher @ channels + 1e-60) / (heads @ square @ channels + 1e-60)
    exponent = ratio.log2() / 4
    exponent = (exponent - exponent.quantile(0.5, 1, keepdim=True)).round()
    return 2 ** exponent.clamp(-LARGEST_EXPONENT, LARGEST_EXPONENT), removed


def _factors(
    model: nn.Module,
    layers: Mapping[int, Wiring],
    moments: Mapping[Place, Tensor],
    centre: bool,
    with_values: bool,
) -> Factors:
    names = {parameter: short_name(name) for name, parameter in model.named_parameters()}
    factors: dict[str, Tensor] = {}

    def change(parameter: nn.Parameter, scale: Tensor, shift: Tensor | None = None) -> None:
        name = names[parameter]  # A fused projection is changed for each of its parts.
        factors[f"{name}.scale"] = factors.get(f"{name}.scale", 1) * scale.float()
        if shift is not None and shift.any():
            factors[f"{name}.shift"] = factors.get(f"{name}.shift", 0) + shift.float()

    def rescale(sources: list[Source], scales: Tensor, means: Tensor) -> None:
        for each in sources:
            scale, weight = each.spread(scales, 1), each.module.weight
            shape = {0: (-1, 1), 1: (1, -1), None: weight.shape}[output_axis(each.module)]
            change(weight, scale.view(shape), each.offset * (scale.view(shape) - 1))
            if (bias := getattr(each.module, "bias", None)) is not None:
                change(bias, scale.view_as(bias), -(scale * each.spread(means, 0)).view_as(bias))

    for layer, wiring in layers.items():
        keys, values = moments[layer, "key"], moments[layer, "value"]
        scales, means = _scales_and_means(keys, wiring.keys, wiring.queries, centre)
        rescale(wiring.keys, scales, means)
        rescale(wiring.queries, 1 / scales, 0 * means)
        scales, means = _scales_and_means(values, wiring.values, [], centre=False)
        inputs = scales.repeat_interleave(wiring.group, 0).view(1, -1)
        weight, axis = wiring.output.weight, output_axis(wiring.output)
        if with_values and weight.shape[0 if axis else 1] == inputs.numel():
            rescale(wiring.values, scales, means)
            change(weight, 1 / (inputs.T if axis else inputs))
    return factors


class _InFloat32(TorchFunctionMode):
    """Runs a model in float32 with the factors folded in, without holding a copy of its weights."""

    def __init__(self, model: nn.Module, factors: Factors, dtype: torch.dtype) -> None:
        super().__init__()
        names = {parameter: short_name(name) for name, parameter in model.named_parameters()}
        self._read = lambda each: folded(each.float(), names.get(each), factors, dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, self._read, (args, kwargs or {}))
        return func(*args, **kwargs)


def _tracked(_: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs).requires_grad_().clone()


def _within_float16(_: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
    output: Tensor = forward(*args, **kwargs)
    return output.where(output.abs() <= FLOAT16_MAX, torch.nan)


def find_factors(
    model: PreTrainedModel, windows: list[Tensor], saved: torch.dtype
) -> Generator[Event, None, Factors]:
    """Return factors that leave the logits as they are, also when the weights are in `saved`."""
    if getattr(model.config.get_text_config(), "kv_lora_rank", None):
        raise InputError("it caches a latent, and only keys and values are balanced")
    trace = Trace(model, sample_tokens(model))
    layers, windows = find_wiring(model, trace), [e.to(trace.tokens.device) for e in windows]

    def loss(number: int, draws: Tensor, watch: Watch) -> Tensor:
        with wrapped([model.get_input_embeddings()], _tracked):
            return sampled_loss(run_watched(model, trace, windows[number], watch)[0].float(), draws)

    sums = yield from summed_moments(windows, loss, _moments)
    moments = {place: each / sum(map(torch.numel, windows)) for place, (each,) in sums.items()}
    sources = {e.module for w in layers.values() for e in (*w.queries, *w.keys, *w.values)}

    def logits(factors: Factors, dtype: torch.dtype = torch.float32) -> Tensor:
        with _InFloat32(model, factors, dtype), torch.no_grad():
            found: Tensor = model(input_ids=windows[0][:, :CHECKED_TOKENS], use_cache=False).logits
        return found - found.mean(-1, keepdim=True)

    def movement(found: Tensor) -> Tensor:
        shares: Tensor = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        return shares

    expected = logits({})
    # Learned sinks notice a key's mean, and some models do more with a value than to weigh it.
    for with_values, centre in product((True, False), repeat=2):
        factors = _factors(model, layers, moments, centre, with_values)
        if (moved := movement(logits(factors)).mean()) <= TOLERANCE:
            break
    else:
        raise InputError(
            f"scaling its keys against its queries moved its logits by {moved:.2%}, as happens "
            "where keys are clipped, or shared between layers"
        )
    with wrapped(sources, _within_float16):
        # This takes a typical token, since rounding may send a single one to other experts.
        moved = movement(logits(factors, saved)).median()
    if not moved.isfinite():
        raise InputError("its weights, queries, keys or values would overflow float16")
    if moved > TOLERANCE + torch.finfo(saved).eps:
        name = str(saved).removeprefix("torch.")
        raise InputError(f"rounding the new weights to {name} moved its logits by {moved:.2%}")
    if not with_values:
        yield Notice("only the keys are balanced, since scaling the values moved the logits")
    return factors

"""Checks that a model is causal and decodes correctly, before compute is spent on it.

The checks run in float32 on a copy of the model with few layers. Its weights are large and random,
since at their usual size a wrong attention pattern moves the logits too little to be seen.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.cache.formats import PLACEHOLDERS, format_named
from workers.model.cache import Cache
from workers.model.decoder import Decoder
from workers.model.decoding import Decoding
from workers.model.weights import initial_model
from workers.spec.base import DeviceKind
from workers.spec.model import ModelSpec
from workers.spec.plugin import describe_fault
from workers.spec.plugin_trials import Trial, shortened, trials

BATCH, VOCAB = 2, 61
MIN_REACH = 66  # past one chunk of a recurrence
METHOD_REACH = 20  # past the budget of a trial
TOLERANCE = 2e-4  # of the largest logit
PACKED_TOLERANCE = 0.2  # of the mean change that packing makes to the logits


class CheckError(Exception):
    """A check failed. The message says what the plug-in does wrong."""


class NotApplicableError(Exception):
    """A check has nothing to test in this model. The message says why."""


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool | None
    """None if the check does not apply."""
    detail: str


class ModelUnderTest:
    """A small model, with a text more than twice as long as its windows and selections."""

    def __init__(
        self, spec: ModelSpec, device: DeviceKind, seed: int, reach: int = MIN_REACH
    ) -> None:
        slots = spec.cache_layout().slots
        windows = [slot.limit for slot in slots if slot.growth == "window"]
        self.reach = max(n or 0 for n in (reach, *windows, *(slot.reads for slot in slots)))
        self.length = 2 * self.reach + 17
        layers = max(2, len(spec.pattern))
        small = spec.reshaped(layers=layers, vocab=VOCAB, ffn=spec.shape.width)
        random = torch.Generator().manual_seed(seed)
        model = initial_model(small, seed, positions=self.length)
        assert isinstance(model, Decoder)
        self.model, model.matrices = model.eval(), PLACEHOLDERS
        with torch.no_grad():
            for weight in self.model.parameters():
                size = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1
                weight.add_(torch.randn(weight.shape, generator=random), alpha=min(size, 0.15))
        self.model.to(device)
        self.tokens, self.other = torch.randint(
            VOCAB, (2, BATCH, self.length), generator=random
        ).to(device)

    def new_cache(self) -> Cache:
        return self.model.new_cache(BATCH, self.length)

    def schedule(self) -> list[Tensor]:
        """Split the text into chunks and single tokens, before and after a window fills up."""
        sizes = [5, 2, 1, 1, self.reach - 12, *[1] * 7, 3, self.reach + 2, *[1] * 8]
        return list(self.tokens.split_with_sizes(sizes, dim=1))


def _first_difference(found: Tensor, expected: Tensor) -> int | None:
    """Return the first position at which logits are NaN or differ by more than rounding."""
    close = (found - expected).abs() <= TOLERANCE * expected.abs().max()
    wrong = (~close).any(0).any(-1).nonzero()
    return int(wrong[0]) if len(wrong) else None


@torch.no_grad()
def _causality(tested: ModelUnderTest) -> str:
    for training in (False, True):
        model = tested.model.train(training)
        torch.manual_seed(0)  # for a mixer with dropout of its own
        expected = model(tested.tokens)
        if not expected.isfinite().all():
            raise CheckError("its logits are not finite")
        for cut in (1, 6, tested.reach - 1, tested.reach + 5, tested.length - 1):
            changed = torch.cat((tested.tokens[:, :cut], tested.other[:, cut:]), dim=1)
            changed[:, cut] = (tested.tokens[:, cut] + 1) % VOCAB
            torch.manual_seed(0)
            if (at := _first_difference(model(changed)[:, :cut], expected[:, :cut])) is not None:
                raise CheckError(
                    f"it leaks the future{' in training' if training else ''}: changing the "
                    f"tokens from position {cut} on moves the logits at position {at}"
                )
        torch.manual_seed(0)
        beside_another = model(torch.cat((tested.tokens[:1], tested.other[1:])))
        if _first_difference(beside_another[:1], expected[:1]) is not None:
            raise CheckError("it leaks between the sequences of a batch")
    return "no token moves an earlier logit, or another sequence's"


def _decoder(tested: ModelUnderTest, cache: Cache, plain: bool) -> Decoding:
    decoding = Decoding(tested.model, cache, plain)
    if decoding.kernel == "plain" and not plain:
        raise NotApplicableError(
            "there is no fast path: a mixer is not `replayable`, a slot has a dtype of its own, or "
            "this device lacks a kernel for it, so it is timed in plain torch"
        )
    return decoding


@torch.no_grad()
def _decoding(tested: ModelUnderTest, plain: bool) -> str:
    model, cache = tested.model, tested.new_cache()
    expected, decoding = model(tested.tokens), _decoder(tested, cache, plain)
    for tokens in tested.schedule():
        start, single = cache.length, tokens.shape[1] == 1
        found = decoding.step(tokens) if single else model(tokens, cache)
        if (at := _first_difference(found, expected[:, start : cache.length])) is not None:
            how = f"a {decoding.kernel} step" if single else f"a chunk of {tokens.shape[1]} tokens"
            hint = "" if plain else "; if plain decoding passes, set `replayable = False`"
            raise CheckError(
                f"it decodes wrongly: at position {start + at}, in {how}, the cached logits "
                f"differ from those of the full pass{hint}"
            )
    return f"{tested.length} tokens in chunks and {decoding.kernel} steps equal the full pass"


@torch.no_grad()
def _cache_size(tested: ModelUnderTest) -> str:
    model, cache = tested.model, tested.new_cache()
    try:
        for tokens in tested.schedule():
            model(tokens, cache)
    except (KeyError, IndexError, RuntimeError) as error:
        raise CheckError(
            f"it misdeclares its cache, or cannot use it: {describe_fault(error)}"
        ) from error
    declared = BATCH * model.spec.cache_layout().stored_bytes(tested.length, element_bytes=4)
    if cache.measured_bytes() != declared:
        raise CheckError(
            f"it misdeclares its cache: {declared:,} bytes are declared, "
            f"but its tensors hold {cache.measured_bytes():,}"
        )
    for layer in cache.layers:
        for name, tensor in layer.items():
            written = (tensor != 0).any(0)  # [heads, rows, width]
            if not all(written.any(others).all() for others in ((0, 1), (0, 2), (1, 2))):
                raise CheckError(f'it misdeclares its cache: part of "{name}" is never written')
    return f"{declared:,} bytes declared, allocated and used"


@torch.no_grad()
def _hidden_state(tested: ModelUnderTest) -> str:
    """Copy the cache to a model that has read another text, and continue decoding there."""
    model, fresh, cut = tested.model, copy.deepcopy(tested.model), tested.reach + 3
    cache, moved = tested.new_cache(), tested.new_cache()

    def begin(model: Decoder, tokens: Tensor, cache: Cache) -> None:
        model(tokens[:, : cut - 1], cache)
        model(tokens[:, cut - 1 : cut], cache)

    begin(model, tested.tokens, cache)
    saved = [tensor.clone() for tensor in cache.tensors]
    following = tested.tokens[:, cut : cut + 4].split_with_sizes([1, 3], dim=1)
    expected = torch.cat([model(tokens, cache) for tokens in following], dim=1)
    begin(fresh, tested.other, moved)
    for target, source in zip(moved.tensors, saved, strict=True):
        target.copy_(source)
    found = torch.cat([fresh(tokens, moved) for tokens in following], dim=1)
    if _first_difference(found, expected) is not None:
        raise CheckError("it hides state outside its cache: declare all that it keeps")
    return "the cache alone carries a sequence to another copy of the model"


def _gradients(tested: ModelUnderTest) -> str:
    model, tokens = tested.model.train(), tested.tokens
    unreached = dict(model.named_parameters())
    for progress in (0.0, 0.99):
        for mixer in model.mixers:
            mixer.begin_step(progress)
        with model.auxiliary_losses() as auxiliary:
            logits = model(tokens)
        loss = F.cross_entropy(logits.flatten(0, 1), tested.other.flatten())
        model.zero_grad()
        torch.autograd.backward(sum(auxiliary, loss))
        for name, weight in model.named_parameters():
            if weight.grad is not None and not weight.grad.isfinite().all():
                raise CheckError(f"the gradient of {name} is not finite")
            if weight.grad is not None and weight.grad.any():
                unreached.pop(name, None)
    if unreached:
        raise CheckError(f"no gradient reaches {', '.join(unreached)}")
    return "they reach every parameter"


@torch.no_grad()
def _packed_decoding(tested: ModelUnderTest, plain: bool) -> str:
    """Compare decoding with the full pass, where rounding can move a number to the next code."""
    model, cache = tested.model, tested.new_cache()
    unpacked, decoding = copy.deepcopy(model), _decoder(tested, cache, plain)
    unpacked.spec = model.spec.replace(cache=None)
    passes = [
        decoding.step(each).clone() if each.shape[1] == 1 else model(each, cache)
        for each in tested.schedule()
    ]
    expected, wholes = model(tested.tokens), unpacked(tested.tokens)
    sizes = [each.shape[1] for each in passes]
    errors = ((each - expected).abs().mean((0, 2)) for each in (torch.cat(passes, 1), wholes))
    # Each chunk and each single step counts once, or the long chunks would hide the steps.
    error, effect = (sum(part.mean() for part in each.split(sizes)) for each in errors)
    if not (share := error / (effect + TOLERANCE * expected.abs().mean())) < PACKED_TOLERANCE:
        raise CheckError(
            f"its full pass does not see the {model.spec.cache} rows that decoding sees"
        )
    return (
        f"{decoding.kernel} steps differ from the full pass by {share:.2%} of what "
        f"{model.spec.cache} changes"
    )


CHECKS: dict[str, Callable[[ModelUnderTest], str]] = {
    "causality": _causality,
    "cache size": _cache_size,
    "cached decoding": lambda tested: _decoding(tested, plain=True),
    "fast decoding": lambda tested: _decoding(tested, plain=False),
    "hidden state": _hidden_state,
    "gradients": _gradients,
}
# With a cache format, these run on the packed model, and all other checks on the unpacked one.
PACKED_CHECKS: dict[str, Callable[[ModelUnderTest], str]] = {
    "cache size": _cache_size,
    "fast decoding": lambda tested: _packed_decoding(tested, plain=False),
    "packed decoding": lambda tested: _packed_decoding(tested, plain=True),
}


def _attempt(name: str, spec: ModelSpec, device: DeviceKind, seed: int) -> Finding:
    packed = spec.cache and name in PACKED_CHECKS
    check, method = (PACKED_CHECKS[name], shortened(spec.cache)) if packed else (CHECKS[name], None)
    return _finding(name, lambda: check(ModelUnderTest(spec.replace(cache=method), device, seed)))


def _finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except NotApplicableError as error:
        return Finding(name, None, str(error))
    except CheckError as error:
        return Finding(name, False, str(error))
    except Exception as error:
        return Finding(name, False, f"it raised an error: {describe_fault(error)}")


@cache
def check_model(spec: ModelSpec, device: DeviceKind = "cpu") -> tuple[Finding, ...]:
    """Run every check.

    Rounding can change a top-k selection. So if a model that selects rows fails a check, it is
    tried with two other seeds, and must pass with both.
    """
    selects = any(slot.reads for slot in spec.cache_layout().slots)
    findings = []
    with torch.random.fork_rng(devices=[]):
        for name in CHECKS | (PACKED_CHECKS if spec.cache else {}):
            finding = _attempt(name, spec, device, seed=0)
            if selects and finding.passed is False:
                again = [_attempt(name, spec, device, seed) for seed in (1, 2)]
                finding = again[0] if all(each.passed for each in again) else finding
            findings.append(finding)
    return tuple(findings)


def _check_trial(trial: Trial, name: str, device: DeviceKind) -> str:
    for width in trial.widths if name == "cache size" else ():
        rows, form = torch.randn(2, 3, 5, width, device=device), format_named(trial.name)
        rows[0, 0, 0] = 0
        packed, declared = form.pack(rows), [*rows.shape[:-1], form.row_bytes(width)]
        if packed.dtype != torch.uint8 or list(packed.shape) != declared:
            raise CheckError(
                f"`row_bytes({width})` declares uint8 {declared}, but `encode` returns "
                f"{packed.dtype} {list(packed.shape)}; count the scales too"
            )
        found = form.unpack(packed, width)
        if found.shape != rows.shape or not found.isfinite().all():
            raise CheckError("`decode` must return finite rows of their own shape, also for zeros")
    try:
        return (PACKED_CHECKS | CHECKS)[name](ModelUnderTest(trial.model, device, 0, METHOD_REACH))
    except CheckError as error:
        raise CheckError("; ".join(filter(None, (str(error), trial.advice.get(name))))) from None


@cache
def check_methods(spec: ModelSpec, device: DeviceKind = "cpu") -> tuple[Finding, ...]:
    """Check each format and rule that the model takes from a plug-in, for either backend."""
    with torch.random.fork_rng(devices=[]):
        return tuple(
            _finding(f"{trial.name}: {name}", partial(_check_trial, trial, name, device))
            for trial in trials(spec)
            for name in ("cache size", *trial.advice)
        )


def failed(findings: Iterable[Finding]) -> list[Finding]:
    return [each for each in findings if each.passed is False]


def require_passed_checks(spec: ModelSpec, device: DeviceKind) -> None:
    """Raise `CheckError` if a plug-in fails a check. The tests cover all that is built in."""
    findings = check_methods(spec, device)
    if spec.has_plugin and not any(mixer.unsuited(encoder=False) for mixer in spec.pattern):
        findings += check_model(spec.replace(ends=None), device)
    if failures := failed(findings):
        raise CheckError("; ".join(f"{each.check}: {each.detail}" for each in failures))

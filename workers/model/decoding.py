"""Generation with a cache: the prefill, and a decode step that is recorded and replayed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from workers.cache.stepping import Stepping
from workers.kernels.static import StaticStep
from workers.kernels.step import Step
from workers.kernels.stored import NoKernelError, StaticPositions
from workers.kernels.torch_internals import drop_cublas_workspaces
from workers.model.cache import Cache
from workers.model.decoder import Decoder

PREFILL_TOKENS = {"cpu": 16_384, "cuda": 262_144}  # in one pass, to bound the activations


@torch.inference_mode()
def prefill(model: Decoder, cache: Cache, prompts: Tensor) -> Tensor:
    """Fill the cache, and return the last position's logits: [batch, vocab].

    A large batch is split by sequence. Only a sequence that is too long alone is split in time,
    since its later parts need a mask, which is slower and costs most with few key heads.
    """
    limit, logits = PREFILL_TOKENS[prompts.device.type], []
    size = max(1, limit // prompts.shape[1])
    for sequences, own in zip(prompts.split(size), cache.split(size), strict=True):
        for chunk in sequences.split(limit, dim=1):
            hidden = model.hidden(chunk, model.steps(chunk, own))
        logits.append(model.logits(hidden[:, -1]))
    cache.advance(prompts.shape[1])
    return torch.cat(logits)


@cache
def _side_stream() -> torch.cuda.Stream:
    """Return the stream that graphs are captured on, which cannot be the default one."""
    return torch.cuda.Stream()


class Decoding:
    """Greedy decoding. The cache must be empty at first, since recording a step clears it.

    `kernel` names what runs. It is "numba" or "triton", with "+plain" if a mixer or an eviction
    rule reads every row in torch. It is "plain", for eager torch, if that was asked for, if a mixer
    is not replayable, or if it or its cache needs a kernel that the device lacks. A fast kernel
    that fails raises an error.
    """

    @torch.inference_mode()
    def __init__(self, model: Decoder, cache: Cache, plain: bool = False) -> None:
        assert cache.length == 0
        self.model, self.cache = model, cache
        weight = model.embedding.weight
        self.tokens = torch.zeros(cache.batch, 1, dtype=torch.int64, device=weight.device)
        self._position = self.tokens.new_zeros(1)
        self._move_to: Callable[[int], object] = self._position.fill_
        self._replay: Callable[[], None] | None = None
        self._steppings: dict[int, Stepping] = {}
        self.kernel = "plain"
        self.workspace_bytes = 0
        """What cuBLAS holds inside the CUDA graph, whatever the model."""
        self._layers = list(zip(cache.layers, model.slot_rules, strict=True))
        typed = any(slot.dtype for slot in cache.layout.slots)
        has_kernels = not (typed or (cache.tiers and weight.is_cuda))
        if has_kernels and not plain and all(mixer.replayable for mixer in model.mixers):
            with suppress(NoKernelError):
                steps = self._capture_graph() if weight.is_cuda else self._record_tape()
                suffix = "" if all(step.mixed for step in steps) else "+plain"
                self.kernel = steps[0].kernels + suffix
            self.tokens.zero_()
            cache.clear()

    @torch.inference_mode()
    def step(self, tokens: Tensor | None = None) -> Tensor:
        """Feed `tokens` [batch, 1], or else the last step's choice, and return the logits.

        The next step overwrites them.
        """
        if tokens is not None:
            self.tokens.copy_(tokens)
        if self._replay is None:
            self._run(self.model.steps(self.tokens, self.cache))
        else:
            self._move_to(self.cache.advance(1))
            for each in self._steppings.values():
                each.begin()
            self._replay()
            for each in self._steppings.values():  # Later layers may have read the same rows.
                each.end()
        return self._logits

    def _run(self, steps: Sequence[Step]) -> None:
        self._logits = self.model.logits(self.model.hidden(self.tokens, steps))
        self.tokens.copy_(self._logits.argmax(-1))

    def _record_tape(self) -> Sequence[StaticStep]:
        from workers.kernels.cpu.step import NumbaPositions, NumbaStep
        from workers.kernels.cpu.tape import Tape
        from workers.kernels.cpu.tiered_step import TieredNumbaStep

        tape = Tape([*self.model.parameters(), *self.model.buffers()])
        positions = NumbaPositions(
            self._position, tape, self.model.spec.shape.rope, self.cache.capacity
        )
        steps: list[StaticStep] = []
        for number, (slots, rules) in enumerate(self._layers):
            if held := self.cache.tiers.get(number):
                held.length = 0
                self._steppings[number] = Stepping(held, rules.forms)
                self._steppings[number].begin()
            own = positions, slots, tape, rules
            if stepping := self._steppings.get(rules.source):
                steps.append(TieredNumbaStep(*own, stepping, borrows=rules.source != number))
            else:
                steps.append(NumbaStep(*own))
        with tape:
            self._run(steps)
        self._replay, self._move_to = tape.replay, self._position.numpy().fill
        return steps

    def _capture_graph(self) -> Sequence[StaticStep]:
        from workers.kernels.cuda.step import TritonStep

        def run(positions: StaticPositions) -> Sequence[StaticStep]:
            steps = [TritonStep(positions, slots, rules) for slots, rules in self._layers]
            self._run(steps)
            return steps

        # The graph reads the constants that these positions hold, so they must outlive it.
        self._common = StaticPositions(
            self._position, self.model.spec.shape.rope, self.cache.capacity
        )
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(_side_stream()):
                run(self._common)  # compiles, which a capture does not allow
        finally:
            torch.cuda.synchronize()
        # The graph gets a workspace in its own memory. If graphs shared their stream's, destroying
        # one of them would free it under the others.
        graph = torch.cuda.CUDAGraph()
        drop_cublas_workspaces()
        with torch.cuda.graph(graph, stream=_side_stream()):
            steps = run(self._common.again())
        self.workspace_bytes = drop_cublas_workspaces()
        self._replay = graph.replay
        return steps

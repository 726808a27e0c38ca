"""The CPU's counterpart of a CUDA graph: run a step once, and keep its calls with their buffers.

A replay skips the modules' Python, every view and all argument checking. While recording, torch's
linear layers and norms are swapped for the Numba kernels, so that any mixer gets them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workers.kernels.cpu import products, rowwise
from workers.kernels.cpu.jit import use_torch_threads
from workers.kernels.layout import as_matrix

aten = torch.ops.aten
NOTHING = torch.empty(0)
ONE_THREAD_ELEMENTS = 16_384  # below this, waking a thread takes longer than the work
UFUNCS = {aten.add.Tensor: np.add, aten.mul.Tensor: np.multiply}


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _sized_by_values(op: Any, args: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


class Tape(TorchDispatchMode):
    """Record under `torch.inference_mode`, where composite operations arrive whole."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._threads = use_torch_threads()
        self._calls: list[Callable[[], object]] = []

    def replay(self) -> None:
        for call in self._calls:
            call()

    @contextmanager
    def constants(self) -> Iterator[None]:
        """What is computed inside keeps its value, and is not computed again."""
        recorded = len(self._calls)
        yield
        del self._calls[recorded:]

    def threads_for(self, elements: int) -> int:
        return self._threads if elements > ONE_THREAD_ELEMENTS else 1

    def launch(self, kernel: Callable[..., object], *args: object) -> None:
        """Call a kernel on tensors, now and in every replay."""
        arrays = [arg.detach().numpy() if isinstance(arg, Tensor) else arg for arg in args]
        self._calls.append(partial(kernel, *arrays))
        self._calls[-1]()

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (lowered := self._lower(op, args, kwargs)) is not None:
            return lowered
        result = op(*args, **kwargs)
        outputs = _tensors(result)
        if not outputs or _sized_by_values(op, args):
            raise RuntimeError(f"{op} depends on a tensor's values, so it cannot be replayed")
        inputs = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        call = partial(op, *args, **kwargs)
        if op._schema.is_mutable:
            self._calls.append(call)
        elif op is aten.lift_fresh.default:  # a literal, which a later call may write to
            self._calls.append(partial(result.copy_, result.clone()))
        elif all(out.untyped_storage().data_ptr() in inputs for out in outputs):
            pass  # a view follows its base
        elif op.overloadpacket in (aten.empty, aten.new_empty):
            pass  # a kernel's output
        elif isinstance(result, Tensor):
            self._calls.append(lambda: result.copy_(call()))
        else:
            self._calls.append(lambda: torch._foreach_copy_(outputs, _tensors(call())))
        return result

    def _lower(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        if kwargs or any(tensor.dtype != torch.float32 for tensor in _tensors(args)):
            return None
        if op is aten.linear.default and args[1].shape[1:] == args[0].shape[-1:]:
            return self._linear(*args) if args[1].is_contiguous() else None
        if op is aten.rms_norm.default and len(args[1]) == 1 and len(args) == 4:
            return self._normalise(args[0], args[2], None, args[3], centre=False)
        if op is aten.layer_norm.default and len(args[1]) == 1:
            defaults: list[Any] = [None, None, 1e-5]  # arguments that equal these are left off
            gain, bias, epsilon, *_ = *args[2:], *defaults[len(args) - 2 :]
            return self._normalise(args[0], gain, bias, epsilon, centre=True)
        if op in UFUNCS and len(_tensors(args)) == 2:
            out = torch.empty(torch.broadcast_shapes(args[0].shape, args[1].shape))
            self.launch(UFUNCS[op], *args, out)
            return out
        if op is aten.argmax.default and tuple(args[1:]) == (-1,):
            out = torch.empty(args[0].shape[:-1], dtype=torch.int64)
            self.launch(np.argmax, args[0], -1, out)
            return out
        return None

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = torch.empty(*x.shape[:-1], len(weight))
        with self:  # so that a copy which `as_matrix` makes is recorded
            rows = as_matrix(x)
        threads = self.threads_for(weight.numel() * len(rows))
        bias = NOTHING if bias is None else bias
        self.launch(products.linear, rows, weight, bias, as_matrix(out), threads)
        return out

    def _normalise(
        self, x: Tensor, gain: Tensor | None, bias: Tensor | None, epsilon: float, centre: bool
    ) -> Tensor:
        out = torch.empty(x.shape)
        with self:
            rows = as_matrix(x)
        gain, bias = (NOTHING if each is None else each for each in (gain, bias))
        self.launch(rowwise.normalise, rows, gain, bias, epsilon, centre, as_matrix(out))
        return out

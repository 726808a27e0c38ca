"""The CPU's counterpart of a CUDA graph: it records the calls of one step and replays them.

A replay skips the Python code of the modules, every view and all argument checks. During recording,
torch's linear layers and norms are replaced by the Numba kernels, so every mixer benefits.

A step computes in float32. Linear layers and embeddings read bfloat16 weights as they are stored,
and any other use of such a weight gets a copy in float32.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from workers.kernels.cpu import elementwise, products, rowwise
from workers.kernels.cpu.elementwise import Operation
from workers.kernels.cpu.jit import Array, Indices, use_torch_threads
from workers.kernels.cpu.simd import AVX512
from workers.kernels.cpu.small_operations import replacement
from workers.kernels.layout import as_matrix, memory_of
from workers.kernels.stored import NoKernelError
from workers.kernels.torch_internals import TorchDispatchMode, tree_map_only, writes_to_its_input

aten = torch.ops.aten
Call = Callable[[], object]
NOTHING = torch.empty(0)
ONE_THREAD_ELEMENTS = 16_384  # Below this, waking a thread takes longer than the work.
REUSED_ROWS = 16  # So many more rows take about as long as fetching a small matrix.
# From this batch on, BLAS gains more by packing a matrix than that costs, as measured on Ice Lake.
BLAS_ROWS = 96 if AVX512 else 48


def _tensors(value: object) -> list[Tensor]:
    """Return the tensors in an operation's arguments or results, which may be nested."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _as_arrays(value: object) -> Any:
    return value.detach().numpy() if isinstance(value, Tensor) else value


def _in_float32(values: object) -> bool:
    return all(tensor.dtype == torch.float32 for tensor in _tensors(values))


def _fits_linear(x: Tensor, weight: Tensor, *_: object) -> bool:
    return weight.shape[1:] == x.shape[-1:] and weight.is_contiguous()


def _call_into(outputs: Sequence[Tensor], call: Call) -> None:
    for output, result in zip(outputs, _tensors(call()), strict=True):
        output.copy_(result)


def _look_up(table: Array, ids: Indices, out: Array) -> None:
    if min(ids.flat, default=0) < 0:
        raise IndexError("an embedding's index is negative")
    table.take(ids, 0, out)


def _joined(calls: Sequence[Call | Operation]) -> Iterator[Call]:
    """Yield the calls, with one for each run of elementwise operations."""
    for _, group in groupby(calls, lambda each: isinstance(each, Operation)):
        run = list(group)
        yield from (each for each in run if not isinstance(each, Operation))
        if rows := [each.row for each in run if isinstance(each, Operation)]:
            yield partial(elementwise.run, np.array(rows))


def _sized_by_values(op: Any, args: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


class Tape(TorchDispatchMode):
    """Records the operations that run inside a `with` block, together with their buffers.

    Use it under `torch.inference_mode`, where operations such as `linear` are not decomposed.
    """

    def __init__(self, weights: Iterable[Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._narrow = {memory_of(each) for each in weights if each.dtype == torch.bfloat16}
        self._threads = use_torch_threads()
        self._calls: list[Call | Operation] = []
        self._joined: list[Call] = []
        self._records = True

    def replay(self) -> None:
        """Run the recorded calls again. The recording must be over."""
        self._joined = self._joined or list(_joined(self._calls))
        for call in self._joined:
            call()

    @contextmanager
    def constants(self) -> Iterator[None]:
        """Leave the operations in this block out of the replay, so that their results stay."""
        recorded = len(self._calls)
        yield
        del self._calls[recorded:]

    def threads_for(self, elements: int) -> int:
        return self._threads if elements > ONE_THREAD_ELEMENTS else 1

    def launch(self, kernel: Callable[..., object], *args: object) -> None:
        """Call a kernel on tensors, now and in every replay."""
        args = tree_map_only(Tensor, self._widened, args)
        self._calls.append(call := partial(kernel, *map(_as_arrays, args)))
        call()

    def call(self, function: Call) -> None:
        """Call a function now and in every replay, without recording what it does."""
        self._records = False
        try:
            function()
        finally:
            self._records = True
        self._calls.append(function)

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._records:
            return op(*args, **kwargs)
        if (lowered := self._lower_weight(op, args, kwargs)) is not None:
            return lowered
        if self._narrow and not (op.is_view and op.overloadpacket is not aten.to):
            args = tree_map_only(Tensor, self._widened, args)
        if (lowered := self._lower(op, args, kwargs)) is not None:
            return lowered
        try:
            result = op(*args, **kwargs)
        except RuntimeError:
            if any(each.dtype == torch.bfloat16 for each in _tensors(args)):
                raise NoKernelError from None  # A mixer multiplies with its own 16-bit state.
            raise
        outputs = _tensors(result)
        if not outputs or _sized_by_values(op, args):
            raise RuntimeError(f"{op} depends on a tensor's values, so it cannot be replayed")
        inputs = {memory_of(tensor) for tensor in _tensors([args, *kwargs.values()])}
        call = partial(op, *args, **kwargs)
        is_small = isinstance(result, Tensor) and _in_float32([args, result])
        cheaper = partial(replacement, op, args, kwargs, result) if is_small else list
        if writes_to_its_input(op):
            self._calls += cheaper() or [call]
        elif op is aten.lift_fresh.default:  # This is a literal, and a later call may change it.
            self._calls.append(partial(result.copy_, result.clone()))
        elif all(memory_of(out) in inputs for out in outputs):
            pass  # A view needs no replay, because it shares the memory of its base.
        elif op.overloadpacket in (aten.empty, aten.new_empty):
            pass  # A kernel fills this buffer.
        else:
            self._calls += cheaper() or [partial(_call_into, outputs, call)]
        return result

    def _widened(self, x: Tensor) -> Tensor:
        if x.dtype != torch.bfloat16 or memory_of(x) not in self._narrow:
            return x
        with self.constants():
            return torch.empty(x.shape).copy_(x)

    def _lower_weight(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Run an operation that reads a bfloat16 weight as it is, or return None for any other."""
        is_narrow = [isinstance(x, Tensor) and memory_of(x) in self._narrow for x in args[:2]]
        if kwargs or not any(is_narrow):
            return None
        if op is aten.to.dtype and args[1] == torch.float32:
            return cast(Tensor, args[0])  # The operation that uses it decides.
        if op is aten.embedding.default:
            out = torch.empty(*args[1].shape, args[0].shape[1])
            self.launch(partial(_call_into, [out], partial(op, *args)))
            return out
        if op is aten.linear.default and _fits_linear(*args) and _in_float32(args[0]):
            return self._linear(*args)
        return None

    def _lower(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Run the operation with a faster kernel, or return None if it has none."""
        if kwargs:
            return None
        # Between large matrices, a call to torch takes several times as long as one to NumPy.
        if op is aten.embedding.default and _in_float32(args[0]):
            out = torch.empty(*args[1].shape, args[0].shape[1])
            self.launch(_look_up, *args[:2], out)
            return out
        if op is aten.copy_.default and [x.dtype for x in _tensors(args)] == [torch.int64] * 2:
            self.launch(np.copyto, *args[:2])
            return cast(Tensor, args[0])
        if not _in_float32(args):
            return None
        if op is aten.linear.default and _fits_linear(*args):
            return self._linear(*args)
        if op is aten.rms_norm.default and len(args[1]) == 1 and len(args) == 4:
            return self._normalise(args[0], args[2], None, args[3], centre=False)
        if op is aten.layer_norm.default and len(args[1]) == 1:
            defaults: list[Any] = [None, None, 1e-5]  # Torch omits arguments that equal these.
            gain, bias, epsilon, *_ = *args[2:], *defaults[len(args) - 2 :]
            return self._normalise(args[0], gain, bias, epsilon, centre=True)
        if op is aten.bmm.default:
            return self._by_head(*args)
        if op is aten.argmax.default and tuple(args[1:]) == (-1,):
            out = torch.empty(args[0].shape[:-1], dtype=torch.int64)
            self.launch(np.ndarray.argmax, args[0], -1, out)
            return out
        return None

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = torch.empty(*x.shape[:-1], len(weight))
        with self:  # If `as_matrix` makes a copy, that must be recorded too.
            rows = as_matrix(x)
        if len(rows) >= BLAS_ROWS and weight.numel() > ONE_THREAD_ELEMENTS and _in_float32(weight):
            multiply = torch.mm if bias is None else partial(torch.addmm, bias)
            self.launch(partial(multiply, rows, weight.T, out=as_matrix(out)))
            return out
        threads = self.threads_for(weight.numel() * -(-len(rows) // REUSED_ROWS))
        bias = NOTHING if bias is None else bias
        kind, stored = ("f4", weight) if _in_float32(weight) else ("i2", weight.view(torch.int16))
        self.launch(products.linear_for(kind), rows, stored, bias, as_matrix(out), threads)
        return out

    def _by_head(self, x: Tensor, matrices: Tensor) -> Tensor | None:
        from workers.kernels.cpu.by_head import multiply

        transposed = not matrices.is_contiguous()
        stored = matrices.mT if transposed else matrices
        fits = x.dim() == 3 and x.shape[::2] == matrices.shape[:-1]
        if not fits or x.stride(-1) != 1 or not stored.is_contiguous():
            return None
        out = torch.empty(*x.shape[:2], matrices.shape[2])
        self.launch(multiply, x, stored, transposed, out)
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

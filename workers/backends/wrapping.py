"""Changes what parts of a `transformers` model compute, for the length of one pass."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import RLock, get_ident
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

Forward = Callable[..., Any]
_WRAPPING = RLock()


@contextmanager
def wrapped(modules: Iterable[nn.Module], wrapper: Forward) -> Iterator[None]:
    """Have each module call `wrapper(module, forward, *args, **kwargs)` in place of `forward`.

    Other threads may go on using the model as it is, and wait if they wrap something themselves.
    """
    thread = get_ident()

    def call(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        chosen = partial(wrapper, module, forward) if get_ident() == thread else forward
        return chosen(*args, **kwargs)

    with _WRAPPING:
        before = {module: vars(module).get("forward") for module in modules}  # accelerate sets one
        for module in before:
            module.forward = partial(call, module, module.forward)
        try:
            yield
        finally:
            for module, forward in before.items():
                if forward:
                    module.forward = forward
                else:
                    del module.forward


class Intercepted(TorchFunctionMode):
    """Calls `wrapper(function, *args, **kwargs)` in place of torch's functions of these names."""

    def __init__(self, names: Collection[str], wrapper: Forward) -> None:
        super().__init__()
        self._names, self._wrapper = names, wrapper

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(self._wrapper, func) if func.__name__ in self._names else func
        return call(*args, **(kwargs or {}))

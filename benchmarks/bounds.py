"""Shows whether memory or arithmetic bounds a CPU's attention, in each of a few cache formats.

The kernel reads the medium shape's cache from memory. In turns with that, it does the same work on
one head's rows over and over, which then stay in the processor's cache.
"""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.setups import MEDIUM, interleaved, show
from workers.cache.formats import FORMATS
from workers.kernels.cpu import attention, products, stored_attention
from workers.kernels.cpu.jit import use_torch_threads
from workers.kernels.pages import zeros_on_huge_pages

SEQUENCES, WIDTH = 8 * MEDIUM.layers, 64  # Batch 8 in every layer is as much work.
# Each case has a format or None for float32, key heads, queries for each of them, and a context.
CASES = ("q8_0", 8, 1, 4096), ("q4_0", 8, 1, 4096), ("int4", 8, 1, 4096), (None, 1, 8, 2048)


def attend(name: str | None, query: torch.Tensor, cache: torch.Tensor) -> Callable[[], object]:
    scratch = torch.empty(*query.shape[:2], 1, query.shape[2], WIDTH + attention.EXTRA)
    last = torch.tensor([cache.shape[3] - 1]), 0.05, scratch, torch.empty(query.shape)
    if name is None:
        kernel, arguments = attention.attender("f4"), [query, *cache, False, *last]
    else:
        form, no_bits = FORMATS[name], torch.empty(query.shape[1], 0, dtype=torch.int32)
        unused = no_bits, no_bits, False, torch.empty(0, 0), 0, query[..., :0]
        kernel = stored_attention.attender(form, form)
        arguments = [form.round_query(query), *cache, *unused, *last]
    arrays = (x.numpy() if isinstance(x, torch.Tensor) else x for x in arguments)
    return partial(kernel, *arrays, use_torch_threads())


def row(name: str | None, heads: int, group: int, context: int) -> dict[str, object]:
    query, rows = torch.randn(SEQUENCES, heads, group, WIDTH), torch.randn(2, 1, 1, context, WIDTH)
    rows = FORMATS[name].encode(rows) if name else rows
    repeated = rows.expand(-1, SEQUENCES, heads, -1, -1)
    cache, threads = zeros_on_huge_pages(repeated.shape, rows.dtype), use_torch_threads()
    floats = cache.copy_(repeated).flatten().view(torch.float32).numpy()
    parts = floats[: len(floats) // threads * threads].reshape(threads, -1)
    contenders: dict[str, Callable[[], object]] = {
        "from memory": attend(name, query, cache),
        "from the processor's cache": attend(name, query, repeated),
        "reading its bytes": partial(products.stream, parts, torch.empty(threads).numpy()),
    }
    times = {key: f"{1e3 * seconds:.1f}" for key, seconds in interleaved(contenders, 25).items()}
    return {"cache": name or "float32", "key heads": heads, "context": context, **times}


if __name__ == "__main__":
    show("Milliseconds of attention in a step at batch 8", [row(*case) for case in CASES])

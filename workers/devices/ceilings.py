"""Measures a device's ceilings: its peak memory bandwidth and its peak FLOP/s.

A GPU is steady, and is measured once. A shared CPU's ceilings take turns with the timed steps.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch

from workers.devices.hardware import TORCH_DTYPES, clock, free_memory_bytes
from workers.kernels.pages import zeros_on_huge_pages
from workers.spec.base import DeviceKind, Dtype
from workers.spec.events import Ceilings

STREAM_BYTES = 2**30  # This is far more than any processor's cache holds.
PARTS = 8  # of those bytes, which a CPU reads in turn
REPEATS = 500_000  # of a multiply-add in registers
MEASURE_SECONDS = {"cpu": 0.05, "cuda": 0.25}


def _seconds(work: Callable[[], object], device: DeviceKind) -> float:
    start = clock(device)
    work()
    return clock(device) - start


def _best_seconds(work: Callable[[], object], device: DeviceKind) -> float:
    """Noise can only make a try slower."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < MEASURE_SECONDS[device]:
        times.append(_seconds(work, device))
    return min(times)


def bandwidth() -> float:
    """Return the bytes that the GPU reads in a second."""
    size = min(8 * STREAM_BYTES, torch.cuda.mem_get_info()[0] // 2)
    data = torch.rand(size // 4, device="cuda")
    return data.nbytes / _best_seconds(data.sum, "cuda")


def matrix_rate(device: DeviceKind, dtype: Dtype) -> float:
    """Return the FLOP/s of a large matrix product, with the number of threads that torch has now.

    A CPU without bfloat16 instructions can convert to float32, so it reaches float32's FLOP/s.
    """
    flops = _product_flops(device, dtype)
    if (device, dtype) == ("cpu", "bfloat16"):
        return max(flops, _product_flops(device, "float32"))
    return flops


def core_matrix_rate(dtype: Dtype) -> float:
    """Return the FLOP/s of one core in this very dtype, however slow that is."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _product_flops("cpu", dtype)
    finally:
        torch.set_num_threads(threads)


def _product_flops(device: DeviceKind, dtype: Dtype) -> float:
    threads = torch.get_num_threads()
    size = 8192 if device == "cuda" else 256 * round(2 * threads ** (1 / 3))
    left, right, out = torch.randn(3, size, size, device=device).to(TORCH_DTYPES[dtype])
    return 2 * size**3 / _best_seconds(lambda: torch.mm(left, right, out=out), device)


def gauge(device: DeviceKind, dtype: Dtype) -> Callable[[], Ceilings]:
    """Return a function that gives the ceilings of this moment, within a few milliseconds."""
    if device == "cuda":
        steady = Ceilings(bandwidth(), matrix_rate(device, dtype))
        return lambda: steady

    from workers.kernels.cpu.jit import use_torch_threads
    from workers.kernels.cpu.products import multiply_add, stream

    threads, size = use_torch_threads(), min(STREAM_BYTES, free_memory_bytes() // 4)
    shape = PARTS, threads, size // PARTS // 4096 // threads * 1024
    data, sums = zeros_on_huge_pages(shape, torch.float32), torch.empty(threads).numpy()
    data.view(-1, 1024).copy_(torch.rand(1024))
    parts, registers = cycle(data), torch.full((threads, 96), 0.5).numpy()
    readers = lambda: stream(next(parts).numpy(), sums), lambda: next(parts).sum()
    read = min(readers, key=lambda each: _best_seconds(each, device))
    compute = partial(multiply_add, registers, REPEATS)
    # BLAS can be far below the registers' rate, or above it with instructions for matrices.
    best = _best_seconds(compute, device)
    flops = max(2 * registers.size * REPEATS, matrix_rate(device, dtype) * best)
    return lambda: Ceilings(
        data[0].nbytes / _seconds(read, device), flops / _seconds(compute, device)
    )

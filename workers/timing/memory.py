"""Peak memory, from the allocator's own record, which also sees temporaries inside kernels."""

import gc
import os
from collections.abc import Callable
from itertools import accumulate

import torch

from workers.spec.base import DeviceKind


def peak_allocated_bytes(work: Callable[[], object], device: DeviceKind) -> int:
    """The most that `work` held at once, beyond what was allocated before it."""
    gc.collect()  # older garbage that was freed meanwhile would hide part of the peak
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))

"""Every private or undocumented name of torch that we use, each with the reason.

pyproject.toml allows only the versions of torch up to the newest that we tested. Before you raise
that bound, run tests/workers/kernels/test_internals.py.
"""

from typing import Any

import torch
from torch.autograd.profiler import profile

# This is the only way to see every operation that runs, which recording a decode step needs.
# Torch's notes on extending it describe the class, but no public module exports it.
from torch.utils._python_dispatch import TorchDispatchMode

# This maps the tensors within nested arguments, as torch's own modes do. It has no public name.
from torch.utils._pytree import tree_map_only

__all__ = [
    "TorchDispatchMode",
    "allocation_sizes",
    "drop_cublas_workspaces",
    "tree_map_only",
    "writes_to_its_input",
]


def writes_to_its_input(op: Any) -> bool:
    """Return whether an ATen operation works in place. Only its private schema says so."""
    return bool(op._schema.is_mutable)


def allocation_sizes(finished: profile) -> list[int]:
    """Return the bytes of each allocation (positive) and release (negative), in order of time.

    The profiler's documented results add these up for each operation, which hides the peak.
    """
    results: Any = finished.kineto_results
    events = [event for event in results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def drop_cublas_workspaces() -> int:
    """Free the workspace that cuBLAS keeps for each stream, and return its bytes.

    Torch's own compiler does this around each capture of a CUDA graph, with the same private call.
    """
    before = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    return before - torch.cuda.memory_allocated()

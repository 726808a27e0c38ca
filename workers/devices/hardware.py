"""Describes the machine that a job runs on: its cores, memory, devices and library versions."""

import ctypes
import os
import platform
import re
import shutil
import sysconfig
from functools import cache
from importlib import metadata
from pathlib import Path
from time import perf_counter

import psutil
import torch

from workers.errors import InputError
from workers.spec.base import DeviceKind, Dtype
from workers.spec.jobs import Hardware

TORCH_DTYPES: dict[Dtype, torch.dtype] = {"float32": torch.float32, "bfloat16": torch.bfloat16}
CGROUP = Path("/sys/fs/cgroup")
# Outside torch's own allocator, the CPU, CUDA, NCCL, cuBLAS and cuDNN say so only in words.
REFUSED_ALLOCATION = re.compile(r"can't allocate memory|out of memory|STATUS_\w*ALLOC\w*_FAILED")


class UnfitMachineError(InputError):
    """A machine lacks something that a job needs."""


def _cgroup(name: str) -> list[int]:
    """Return the numbers in one of a container's limits, or an empty list if it is not set."""
    words = (CGROUP / name).read_text().split() if (CGROUP / name).exists() else []
    return [] if "max" in words else [int(word) for word in words]


def cpu_count() -> int:
    """Return the physical cores that this process may use. Hyperthreads only add noise."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup("cpu.max")
    share = max(1, quota[0] // quota[1]) if quota else None
    limits = [allowed, psutil.cpu_count(logical=False), share]
    return min(limit for limit in limits if limit)


def free_memory_bytes() -> int:
    """Return the host's free memory. A process that takes more is killed without an error."""
    limits = [limit - psutil.Process().memory_info().rss for limit in _cgroup("memory.max")]
    return min([psutil.virtual_memory().available, *limits])


def total_memory_bytes(device: DeviceKind) -> int:
    """Return all of a device's memory. Asking about a GPU does not start to use it."""
    if device == "cuda":
        return int(torch.cuda.get_device_properties().total_memory)
    return min([psutil.virtual_memory().total, *_cgroup("memory.max")])


def usable_memory_bytes(device: DeviceKind) -> int:
    """Return the memory that a model may take now."""
    return total_memory_bytes(device) if device == "cuda" else free_memory_bytes()


@cache
def keep_freed_memory() -> None:
    """Stop glibc from giving back the memory of each pass, which the next would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # as `malloc.h` numbers them
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def gpu_count() -> int:
    return torch.cuda.device_count()


@cache
def device_name(device: DeviceKind) -> str:
    if device == "cuda":
        if not torch.cuda.is_available():
            advice = "install a CUDA build of torch there"
            if cuda := torch.version.cuda:
                advice = (
                    f"it needs NVIDIA's driver for CUDA {cuda} (580 or later for CUDA 13) on the "
                    "library path; update the driver, install torch's build for an older CUDA"
                )
            raise InputError(
                f"torch {torch.__version__} on {platform.node()} sees no CUDA device; "
                f"{advice}, or set `resources.device: cpu`"
            )
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def probe(device: DeviceKind, threads: int) -> Hardware:
    """Describe a device of this machine. `threads` applies to a CPU; one thread drives a GPU."""
    threads = threads if device == "cpu" else 1
    name, version = device_name(device), str(torch.__version__)
    memory = total_memory_bytes(device)
    return Hardware(device=device, name=name, threads=threads, torch=version, memory=memory)


@cache
def versions() -> dict[str, str]:
    found = {
        name: distribution.version
        for name in ("qkvbench", "numpy", "numba", "triton", "transformers", "peft")
        for distribution in metadata.distributions(name=name)
    }
    cuda = {"cuda": torch.version.cuda} if torch.version.cuda else {}
    return {"python": platform.python_version(), "torch": str(torch.__version__), **cuda, **found}


def clock(device: DeviceKind) -> float:
    """Wait until the device has finished its work, and return the time in seconds."""
    if device == "cuda":
        torch.cuda.synchronize()
    return perf_counter()


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether an error, or one that it wraps, means that an allocation was refused."""
    if error is None:
        return False
    said = isinstance(error, RuntimeError) and bool(REFUSED_ALLOCATION.search(str(error)))
    # The compiler's errors keep their cause in `inner_exception`.
    inner = error.__cause__ or getattr(error, "inner_exception", None)
    return (
        said or isinstance(error, MemoryError | torch.OutOfMemoryError) or is_out_of_memory(inner)
    )


def require_c_compiler() -> None:
    """Triton builds a small C module when it first runs a kernel, which a slim image cannot do."""
    missing = []
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        missing.append("a C compiler (gcc)")
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        missing.append("Python's headers (python3-dev)")
    if missing:
        raise UnfitMachineError(
            f"Triton needs {' and '.join(missing)} on {platform.node()}; install that, or set "
            "`train.compile: false` and `decode.kernels: plain`"
        )


def local_hardware(device: str) -> Hardware:
    """Describe the "cpu" or "cuda" device. "auto" chooses a GPU if there is one."""
    wants_gpu = device == "cuda" or (device == "auto" and gpu_count() > 0)
    return probe("cuda" if wants_gpu else "cpu", cpu_count())

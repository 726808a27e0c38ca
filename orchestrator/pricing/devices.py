"""The devices that `plan` can price a suite for."""

import re
from dataclasses import dataclass
from typing import Self

from workers.devices.ceilings import bandwidth, core_matrix_rate, matrix_rate
from workers.errors import InputError, suggest
from workers.spec.base import Dtype
from workers.spec.jobs import Hardware

GIB = 2**30
CPU_BYTES_PER_SECOND = 20e9  # only the short timing jobs depend on this guess


@dataclass(frozen=True)
class Speed:
    """A device's ceilings. For a CPU, the FLOP/s are those of one core."""

    flops_per_second: float
    bytes_per_second: float

    @classmethod
    def measured(cls, hardware: Hardware, dtype: Dtype) -> Self:
        """Measure a device of this machine."""
        if hardware.device == "cuda":
            return cls(matrix_rate("cuda", dtype), bandwidth())
        return cls(core_matrix_rate(dtype), CPU_BYTES_PER_SECOND)


@dataclass(frozen=True)
class Gpu:
    """A GPU as its data sheet describes it, without sparsity. `gib` is what a program can use."""

    name: str
    gib: float
    bfloat16_teraflops: float
    float32_teraflops: float
    terabytes_per_second: float
    reported_as: str
    """A pattern for the name that torch reports."""

    @property
    def hardware(self) -> Hardware:
        memory = round(self.gib * GIB)
        return Hardware(device="cuda", name=self.name, threads=1, torch="", memory=memory)

    def speed(self, dtype: Dtype) -> Speed:
        teraflops = self.bfloat16_teraflops if dtype == "bfloat16" else self.float32_teraflops
        return Speed(teraflops * 1e12, self.terabytes_per_second * 1e12)


GPUS = (
    Gpu("H100", 79, 989, 67, 3.35, r"H100 80GB HBM3"),
    Gpu("H100-PCIe", 79, 756, 51, 2.0, r"H100 PCIe"),
    Gpu("H200", 139, 989, 67, 4.8, r"H200$"),
    Gpu("B200", 178, 2250, 75, 7.7, r"\bB200"),
    Gpu("A100", 79, 312, 19.5, 2.04, r"A100.*80GB"),
    Gpu("A100-40G", 39, 312, 19.5, 1.55, r"A100.*40GB"),
    Gpu("L40S", 44, 362, 91.6, 0.864, r"L40S"),
    Gpu("L4", 22, 121, 30.3, 0.3, r"L4$"),
    Gpu("A10G", 22, 70, 31.2, 0.6, r"A10G"),
    Gpu("RTX-4090", 23.5, 165, 82.6, 1.008, r"RTX 4090$"),
)
ALIASES = {"h100sxm": "h100", "h10080gb": "h100", "a10080g": "a100", "a10080gb": "a100"}
ALIASES |= {"a10040gb": "a10040g", "4090": "rtx4090"}


def _bare(name: str) -> str:
    bare = re.sub(r"nvidia|geforce|[\W_]", "", name.lower())
    return ALIASES.get(bare, bare)


def known_gpu(name: str) -> Gpu | None:
    """Return the GPU that a user, Ray or torch calls by this name."""
    same = (g for g in GPUS if _bare(g.name) == _bare(name) or re.search(g.reported_as, name))
    return next(same, None)


def named_gpu(name: str) -> Gpu:
    if gpu := known_gpu(name):
        return gpu
    way_out = suggest(name, ["cpu", *(gpu.name for gpu in GPUS)])
    raise InputError(f"--device: there are no figures for {name!r:.40}; {way_out}")

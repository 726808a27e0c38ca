"""The roofline model: how close a decode step comes to the least time that the device allows."""

from collections.abc import Sequence
from statistics import median

from workers.spec.events import Bound, Ceilings

OVERHEAD_BELOW = 0.5  # Below this fraction, most of a step is neither reading nor computing.


def typical(measured: Sequence[Ceilings]) -> Ceilings:
    """Return the median of each ceiling."""
    bandwidth = median(each.bytes_per_second for each in measured)
    return Ceilings(bandwidth, median(each.flops_per_second for each in measured))


def roofline(ceilings: Ceilings, read_bytes: int, macs: int, seconds: float) -> tuple[float, Bound]:
    """Return the least possible time as a fraction of `seconds`, and what limits the step."""
    memory, compute = read_bytes / ceilings.bytes_per_second, 2 * macs / ceilings.flops_per_second
    fraction = max(memory, compute) / seconds
    if fraction < OVERHEAD_BELOW:
        return fraction, "overhead"
    return fraction, "memory" if memory >= compute else "compute"

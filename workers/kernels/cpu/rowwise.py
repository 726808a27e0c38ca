"""The small operations between a step's matrix products. Each replaces several calls to torch."""

import math

import numpy as np

from workers.kernels.cpu.jit import Array, Indices, kernel, routine
from workers.kernels.cpu.simd import address, load, sigmoid, splat, store, total


@routine
def mean_product(left: Array, right: Array) -> np.float32:
    width, sums = len(left), splat(0, 16)
    for i in range(0, width - 15, 16):
        sums = sums + load(address(left) + i, 16) * load(address(right) + i, 16)
    summed: np.float32 = total(sums)
    for i in range(width - width % 16, width):
        summed += left[i] * right[i]
    return summed / np.float32(width)


@kernel("f4[:, :], f4[::1], f4[::1], f4, b1, f4[:, ::1]")
def normalise(x: Array, gain: Array, bias: Array, epsilon: float, centre: bool, out: Array) -> None:
    """Apply LayerNorm if `centre`, or else RMSNorm. An empty gain or bias is not applied."""
    width = x.shape[1]
    for r in range(len(x)):
        row, result, mean = address(x[r]), address(out[r]), np.float32(0)
        if centre:
            out[r] = 1
            mean = mean_product(x[r], out[r])
        for i in range(width):
            result[i] = row[i] - mean
        factor = np.float32(1 / math.sqrt(mean_product(out[r], out[r]) + epsilon))
        for i in range(width):
            result[i] *= factor
        for i in range(len(gain)):
            result[i] *= gain[i]
        for i in range(len(bias)):
            result[i] += bias[i]


@kernel("i8[::1], f4[::1], f4[:, ::1]")
def cos_sin(position: Indices, frequencies: Array, out: Array) -> None:
    for n in range(len(frequencies)):
        angle = np.float32(position[0]) * frequencies[n]
        out[n, 0], out[n, 1] = math.cos(angle), math.sin(angle)


@kernel("f4[:, :, :], f4[:, ::1], f4, f4[:, :, ::1]")
def rotate(x: Array, angles: Array, direction: float, out: Array) -> None:
    for b in range(x.shape[0]):
        for h in range(x.shape[1]):
            row, result, pair = address(x[b, h]), address(out[b, h]), address(angles)
            for n in range(len(angles)):
                cos, sin = pair[2 * n], direction * pair[2 * n + 1]
                even, odd = row[2 * n], row[2 * n + 1]
                result[2 * n], result[2 * n + 1] = even * cos - odd * sin, even * sin + odd * cos
            for i in range(2 * len(angles), x.shape[2]):
                result[i] = row[i]


@kernel("f4[:, :, :], i8[::1], f4[:, :, :, ::1]")
def append(rows: Array, position: Indices, slot: Array) -> None:
    place = position[0] % slot.shape[2]
    for b in range(rows.shape[0]):
        for h in range(rows.shape[1]):
            source, target = address(rows[b, h]), address(slot[b, h, place])
            for i in range(rows.shape[2]):
                target[i] = source[i]


@kernel("f4[:, :], f4[:, :], f4[:, ::1]")
def swiglu(gate: Array, x: Array, out: Array) -> None:
    width = x.shape[1]
    for r in range(len(x)):
        gates, row, result = address(gate[r]), address(x[r]), address(out[r])
        for i in range(0, width - 15, 16):
            store(
                result + i, sigmoid(load(gates + i, 16)) * load(gates + i, 16) * load(row + i, 16)
            )
        for i in range(width & -16, width):
            result[i] = gates[i] * row[i] / (1 + math.exp(-gates[i]))

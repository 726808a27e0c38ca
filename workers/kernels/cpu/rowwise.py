"""The small operations between a step's products. Each replaces several calls into torch."""

import math

import numpy as np

from workers.kernels.cpu.jit import Array, Indices, kernel, routine
from workers.kernels.cpu.simd import Pointer, address, exp, load, splat, store


@kernel("f4[:, :], f4[::1], f4[::1], f4, b1, f4[:, ::1]")
def normalise(x: Array, gain: Array, bias: Array, epsilon: float, centre: bool, out: Array) -> None:
    """LayerNorm, or without `centre` RMSNorm. An empty gain or bias is none."""
    width = x.shape[1]
    for r in range(len(x)):
        row, result = address(x[r]), address(out[r])
        mean = squares = np.float32(0)
        for i in range(width if centre else 0):
            mean += row[i]
        mean /= np.float32(width)
        for i in range(width):
            squares += (row[i] - mean) * (row[i] - mean)
        factor = np.float32(1 / math.sqrt(squares / width + epsilon))
        for i in range(width):
            result[i] = (row[i] - mean) * factor
        for i in range(len(gain)):
            result[i] *= gain[i]
        for i in range(len(bias)):
            result[i] += bias[i]


@kernel("f4[:, :, :], f4[:, ::1], f4, f4[:, :, ::1]")
def rotate(x: Array, turn: Array, direction: float, out: Array) -> None:
    for b in range(x.shape[0]):
        for h in range(x.shape[1]):
            row, result, pair = address(x[b, h]), address(out[b, h]), address(turn)
            for n in range(len(turn)):
                cos, sin = pair[2 * n], direction * pair[2 * n + 1]
                even, odd = row[2 * n], row[2 * n + 1]
                result[2 * n], result[2 * n + 1] = even * cos - odd * sin, even * sin + odd * cos
            for i in range(2 * len(turn), x.shape[2]):
                result[i] = row[i]


@kernel("f4[:, :, :], i8[::1], f4[:, :, :, ::1]")
def append(rows: Array, position: Indices, slot: Array) -> None:
    place = position[0] % slot.shape[2]
    for b in range(rows.shape[0]):
        for h in range(rows.shape[1]):
            source, target = address(rows[b, h]), address(slot[b, h, place])
            for i in range(rows.shape[2]):
                target[i] = source[i]


@routine
def sigmoid(x: Pointer, width: int, out: Pointer) -> None:
    for i in range(0, width - 31, 32):
        store(out + i, splat(1, 32) / (splat(1, 32) + exp(splat(0, 32) - load(x + i, 32))))
    for i in range(width - width % 32, width):
        out[i] = 1 / (1 + math.exp(-x[i]))


@kernel("f4[:, :], f4[:, :], f4[:, ::1]")
def swiglu(gate: Array, x: Array, out: Array) -> None:
    for r in range(len(x)):
        gates, row, result = address(gate[r]), address(x[r]), address(out[r])
        sigmoid(gates, x.shape[1], result)
        for i in range(x.shape[1]):
            result[i] *= gates[i] * row[i]

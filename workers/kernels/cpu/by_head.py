"""Multiplies each head's few rows by that head's small matrix, as latent attention does."""

from numba import prange

from workers.kernels.cpu.jit import Array, kernel, routine, signed
from workers.kernels.cpu.products import linear_part
from workers.kernels.cpu.simd import address, load, prefetch, splat, store


@routine
def _times_matrix(x: Array, matrix: Array, out: Array) -> None:
    (count, width), row = matrix.shape, address(x)
    for j in range(0, width - 63, 64):
        sums = splat(0, 64)
        for i in range(count):
            sums = sums + splat(row[i], 64) * load(address(matrix) + (i * width + j), 64)
        store(address(out) + j, sums)
    for j in range(width & -64, width):
        out[j] = 0
    for i in range(count):
        for j in range(width & -64, width):
            out[j] += row[i] * matrix[i, j]


@kernel("f4[:, :, :], f4[:, :, ::1], b1, f4[:, :, ::1]", parallel=True)
def multiply(x: Array, matrices: Array, transposed: bool, out: Array) -> None:
    for h in prange(len(x)):
        if transposed:
            linear_part(x[h], matrices[h], matrices[h, 0, :0], out[h], signed(0), signed(1))
        else:
            for i in range(0, matrices[h].size, 16):
                prefetch(address(matrices[h]) + i)
            for r in range(x.shape[1]):
                _times_matrix(x[h, r], matrices[h], out[h, r])

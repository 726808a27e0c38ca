"""Float32 decode kernels for CPUs, in Numba: they need no compiler on the machine."""

"""Decode kernels for NVIDIA GPUs, in Triton."""

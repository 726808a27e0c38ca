"""The memory layouts that the fast kernels need."""

from torch import Tensor


def dense_rows(x: Tensor) -> Tensor:
    """Make the last dimension contiguous. The kernels accept any stride in the others."""
    return x if x.stride(-1) == 1 else x.contiguous()


def as_matrix(x: Tensor) -> Tensor:
    return dense_rows(x.reshape(-1, x.shape[-1]))


def memory_of(x: Tensor) -> int:
    """Return a number that is equal for a tensor and all its views."""
    return x.untyped_storage().data_ptr()


def shares_rows(keys: Tensor, values: Tensor) -> bool:
    """Return whether the values are the same memory as the keys, or as their leading columns."""
    return values.data_ptr() == keys.data_ptr() and values.stride() == keys.stride()

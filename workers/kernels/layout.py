"""What the fast kernels ask of a tensor's memory."""

from torch import Tensor


def dense_rows(x: Tensor) -> Tensor:
    """Kernels take any strides but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


def as_matrix(x: Tensor) -> Tensor:
    return dense_rows(x.reshape(-1, x.shape[-1]))


def shares_rows(keys: Tensor, values: Tensor) -> bool:
    """Whether the values are the keys, or their leading columns."""
    return values.data_ptr() == keys.data_ptr() and values.stride() == keys.stride()

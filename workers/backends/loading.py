"""Loads a released model on the backend that its spec names."""

from workers.backends.native import NativeBackend
from workers.backends.protocol import Backend
from workers.cache.formats.base import Matrices
from workers.data.arrays import Prepared
from workers.released.loading import load_pretrained, load_released
from workers.spec.base import DeviceKind, Dtype
from workers.spec.model import ModelSpec


def released_backend(
    spec: ModelSpec,
    files: Prepared,
    device: DeviceKind,
    dtype: Dtype,
    matrices: Matrices | None = None,
) -> Backend:
    """Return a variant that needs no weights but the released ones."""
    if not spec.hosted:
        model = load_released(spec, files, device, dtype)
        if matrices is not None:
            model.matrices = matrices
        return NativeBackend(model, dtype)
    from workers.backends.transformers import TransformersBackend  # which is slow to import

    pretrained = load_pretrained(spec, files, device, dtype)
    return TransformersBackend(pretrained, spec.cache_layout(), matrices)

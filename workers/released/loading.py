"""Builds our model with a released model's weights, holding one tensor beside it at a time."""

import torch

from workers.data.arrays import Prepared
from workers.devices.hardware import (
    TORCH_DTYPES,
    UnfitMachineError,
    device_name,
    usable_memory_bytes,
)
from workers.model.costs import costs
from workers.model.decoder import Decoder
from workers.released.files import stored_tensors
from workers.released.layout import links
from workers.spec.base import ELEMENT_BYTES, DeviceKind, Dtype
from workers.spec.model import ModelSpec


def require_fit(spec: ModelSpec, device: DeviceKind, dtype: Dtype) -> None:
    needed, usable = costs(spec).parameters * ELEMENT_BYTES[dtype], usable_memory_bytes(device)
    if needed > usable:
        fits_halved = dtype == "float32" and needed < 2 * usable
        halved = ", or set `train.precision: bfloat16`" if fits_halved else ""
        raise UnfitMachineError(
            f"the model is too large: its weights need {needed / 1e9:,.1f} GB in {dtype}, but "
            f"{device_name(device)} has {usable / 1e9:,.1f} GB free; use a larger device{halved}"
        )


def held_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """Return the type of a parameter in a model of `dtype`.

    A QK-norm stores its gain minus one, which bfloat16 could not hold exactly. A last norm in
    float32 makes `Decoder` compute its logits in float32.
    """
    return torch.float32 if ".norms." in name or name.startswith("norm.") else dtype


@torch.no_grad()
def load_released(spec: ModelSpec, files: Prepared, device: DeviceKind, dtype: Dtype) -> Decoder:
    require_fit(spec, device, dtype)
    with torch.device("meta"):
        model = Decoder(spec)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.to(held_dtype(name, TORCH_DTYPES[dtype]))
    parameters = dict(model.to_empty(device=device).named_parameters())
    tensors = stored_tensors(files.folder / name for name in files if name.endswith(".safetensors"))
    # The largest come first, while most of the model's memory is still untouched.
    for link in sorted(links(spec), key=lambda link: -torch.Size(link.shape).numel()):
        link.rows(parameters[link.ours]).copy_(link.to_ours(tensors[link.theirs].read()))
    return model.eval().requires_grad_(False)

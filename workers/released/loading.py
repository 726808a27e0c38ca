"""Loads a released model from the data cache, as `transformers` has it or as our `Decoder`."""

from typing import TYPE_CHECKING, Any

import torch

from workers.data.arrays import Prepared
from workers.devices.hardware import (
    TORCH_DTYPES,
    UnfitMachineError,
    device_name,
    gpu_count,
    usable_memory_bytes,
)
from workers.model.costs import costs
from workers.model.decoder import Decoder
from workers.released.layout import links, short_name
from workers.released.pretrained import read_pretrained
from workers.spec.base import ELEMENT_BYTES, DeviceKind, Dtype
from workers.spec.model import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedModel

WEIGHTS_SHARE = 0.8  # of a GPU's memory, above which a model is spread over the job's GPUs


def require_fit(spec: ModelSpec, device: DeviceKind, dtype: Dtype, gpus: int = 1) -> None:
    """Refuse a model whose weights exceed the device, or the job's GPUs if it can be spread."""
    count = gpus if spec.hosted and device == "cuda" else 1
    needed = costs(spec).parameters * ELEMENT_BYTES[dtype]
    if needed > (usable := count * usable_memory_bytes(device)):
        ways = ["use a larger device"]
        if dtype == "float32" and needed < 2 * usable:
            ways.append("set `train.precision: bfloat16`")
        if device == "cuda":
            ways.append("spread it with `backend: transformers` and more `resources.gpus`")
        raise UnfitMachineError(
            f"the model is too large: its weights need {needed / 1e9:,.1f} GB in {dtype}, but the "
            f"job has {usable / 1e9:,.1f} GB on {device_name(device)}; {', or '.join(ways)}"
        )


def _placing(spec: ModelSpec, device: DeviceKind, dtype: Dtype) -> dict[str, Any]:
    """Return where the layers go. Ray shows a job only its own GPUs."""
    room, needed = usable_memory_bytes(device), costs(spec).parameters * ELEMENT_BYTES[dtype]
    if device == "cpu" or gpu_count() == 1 or needed <= WEIGHTS_SHARE * room:
        return {"device_map": device}
    return {"device_map": "balanced", "max_memory": dict.fromkeys(range(gpu_count()), room)}


def load_pretrained(
    spec: ModelSpec, files: Prepared, device: DeviceKind, dtype: Dtype
) -> "PreTrainedModel":
    """Return the model of either backend's spec as it was released, with its adapter merged."""
    require_fit(spec, device, dtype, gpu_count())
    return read_pretrained(files.folder, TORCH_DTYPES[dtype], **_placing(spec, device, dtype))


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
    # In the type that they are stored in, these are only views of the files.
    theirs = read_pretrained(files.folder, getattr(torch, files.facts["dtype"])).state_dict()
    tensors = {short_name(name): tensor for name, tensor in theirs.items()}
    # The largest come first, while most of the model's memory is still untouched.
    for link in sorted(links(spec), key=lambda link: -torch.Size(link.shape).numel()):
        link.rows(parameters[link.ours]).copy_(link.to_ours(tensors[link.theirs]))
    return model.eval().requires_grad_(False)

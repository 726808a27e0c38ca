"""Computes the features of a set of images with a frozen vision model of `transformers`."""

import json
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F

from workers.data.arrays import Draft, Facts, Prepared
from workers.data.files import content_key
from workers.data.hub import model_file
from workers.data.images import prepare_images
from workers.data.source import SPLITS, NotHereError, Request, Source
from workers.errors import InputError, located
from workers.spec.base import digest
from workers.spec.data import SetData
from workers.spec.settings import SetSettings

FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
BATCH_PIXELS = 2**20


def _pretrained(folder: Path, name: str) -> torch.nn.Module:
    """Load the model, and refuse missing weights, which `transformers` would set at random."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModel.from_pretrained(
        folder, trust_remote_code=False, output_loading_info=True
    )
    # A classifier's checkpoint has no pooler, whose output is not used here.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise InputError(
            f"features: {name} lacks weights that its config.json needs, such as {missing[0]}; "
            "name a complete checkpoint"
        )
    return cast(torch.nn.Module, model)


@torch.inference_mode()
def _write(images: Prepared, folder: Path, settings: SetSettings, draft: Draft) -> Facts:
    device, side = "cuda" if torch.cuda.is_available() else "cpu", settings.feature_size
    try:
        model = _pretrained(folder, settings.features).float().eval().to(device)
        preprocessing = json.loads((folder / FILES[1]).read_text("utf-8"))
        mean, std = (
            torch.tensor(preprocessing[key], device=device)[:, None, None]
            for key in ("image_mean", "image_std")
        )
        model(pixel_values=torch.zeros(1, 3, side, side, device=device))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, RuntimeError, ImportError) as error:
        raise InputError(
            f"features: {settings.features} rejects an image of {side} pixels ({error!r:.200}); "
            "name a ResNet or a ViT, and set `feature_size` to its input size"
        ) from None
    for split in SPLITS:
        rows = np.random.RandomState(0).permutation(images[split])[: settings.max_images]
        for part in np.array_split(rows, -(-len(rows) // max(1, BATCH_PIXELS // side**2))):
            pixels = torch.from_numpy(images["images"][part]).to(device).permute(0, 3, 1, 2) / 255
            pixels = F.interpolate(pixels, (side, side), mode="bilinear", antialias=True)
            pixels = pixels.expand(-1, 3, -1, -1)
            out = model(pixel_values=(pixels - mean) / std).last_hidden_state
            # Average a ResNet's feature map, or take a ViT's class token.
            pooled = out.mean((2, 3)) if out.ndim == 4 else out[:, 0]
            draft.append(f"{split}_features", pooled.cpu().numpy(), np.float32)
        draft.append(f"{split}_labels", images["labels"][rows], np.int64)
    sample = draft.read("train_features")[:10_000]
    draft.append("mean", sample.mean(0), np.float32)
    draft.append("spread", [max(1e-6, (sample - sample.mean(0)).std())], np.float32)
    return {"features": sample.shape[1]}


def set_source(settings: SetSettings, request: Request) -> Source:
    data = SetData(fingerprint="", features=1, set_size=settings.set_size)
    try:
        images, notes = prepare_images(settings, request)
        with located("features"):
            files = [model_file(settings.features, name, request) for name in FILES]
        # The features' last bits depend on the device, so the fingerprint is of their inputs.
        options = settings.feature_size, settings.max_images
        key = digest(images.facts["fingerprint"], content_key(files), *options)
        arrays = request.prepare(key, partial(_write, images, files[0].parent, settings), True)
    except NotHereError:
        return Source(data, unknown="sizes")
    return Source(data.replace(fingerprint=key, **arrays.facts), arrays, notes)
